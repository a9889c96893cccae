"""Each operator's own error, from one run of the ONNX graph.

An anchor is a value that both graphs have. The ONNX graph is cut at every anchor: the value
becomes an output, and its readers get eager's value in its place. So nothing is inherited.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir
import torch
from torch.fx import Node

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.capture.inputs import Call, to_array
from onnxscript_nanfix.capture.programs import is_promotion, onnx_dtype, user_outputs
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.capturing import Unplaceable
from onnxscript_nanfix.checking.program import Run, is_tensor
from onnxscript_nanfix.comparing import searching


def _dtype(node: Node) -> ir.DataType:
    return onnx_dtype(node.meta["val"].dtype)


def _anchors(model: ir.Model, program: torch.export.ExportedProgram) -> dict[str, Node]:
    computed = {value.name: value for node in model.graph for value in node.outputs}
    outputs = dict(zip(user_outputs(program), model.graph.outputs, strict=False))
    anchors = {}
    for node in program.graph.nodes:
        if node.op != "call_function" or not is_tensor(node):
            continue
        value = None if is_promotion(node) else computed.get(node.name)
        if node in outputs:
            anchors[str(outputs[node].name)] = node
        elif value and not value.is_graph_output() and value.dtype in (None, _dtype(node)):
            anchors[node.name] = node
    return anchors


class CutGraph:
    def __init__(self, candidate: Candidate, program: torch.export.ExportedProgram) -> None:
        self._candidate, self._nodes = candidate, _anchors(candidate.flat, program)
        self.anchors = dict.fromkeys(self._nodes.values()).keys()

    def own_values(self, call: Call, eager: Run) -> dict[Node, np.ndarray]:
        """What ONNX computes for each anchor from eager's values of the anchors before it."""
        side = dataclasses.replace(
            self._candidate.side(call), runtime=self._candidate.plain_runtime
        )
        given = {
            name: to_array(eager.values[node])
            for name, node in self._nodes.items()
            if side.by_name[name].dtype in (None, _dtype(node))
        }
        try:
            values = side.values(self._nodes, given, in_one_piece=True)
        except Exception as error:  # Each runtime has exceptions of its own.
            reason = f"the runtime can't run the graph in parts ({first_line(error)})"
            raise Unplaceable(reason) from error
        return {node: values[name] for name, node in self._nodes.items()}

    def first_fused(self, call: Call, is_right: Callable[[list[np.ndarray]], bool]) -> Node | None:
        name = searching.first_fused(list(self._nodes), self._candidate.side(call), is_right)
        return self._nodes[name] if name else None


def segment(end: Node, anchors: Collection[Node]) -> list[Node]:
    """The operators between an anchor and those before it, in order.

    There are several where the optimizer deleted, merged or folded some.
    """
    found, pending = {end}, [end]
    while pending:
        for node in pending.pop().all_input_nodes:
            is_size = not isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
            if node.op == "call_function" and not (is_size or node in anchors or node in found):
                found.add(node)
                pending.append(node)
    return sorted(found)
