"""Each operator's own error, from one run of the ONNX graph.

An anchor is a value that both graphs have. The ONNX graph is cut at every anchor: the value
becomes an output, and its readers get eager's value in its place. So nothing is inherited.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir
import torch
from torch.fx import Node

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.checking.comparison import to_array
from onnxscript_nanfix.checking.inputs import Call
from onnxscript_nanfix.checking.program import Run, is_tensor, user_outputs
from onnxscript_nanfix.checking.runtime import Session
from onnxscript_nanfix.checking.subject import Subject


def _anchors(model: ir.Model, program: torch.export.ExportedProgram) -> dict[Node, ir.Value]:
    computed = {value.name: value for node in model.graph for value in node.outputs}
    outputs = dict(zip(user_outputs(program), model.graph.outputs, strict=False))
    anchors = {}
    for node in program.graph.nodes:
        if node.op != "call_function" or not is_tensor(node):
            continue
        if node in outputs:
            anchors[node] = outputs[node]
        elif (value := computed.get(node.name)) is not None and not _upstream.is_promotion(node):
            dtype = _upstream.onnx_dtype(node.meta["val"].dtype)
            if not value.is_graph_output() and value.dtype in (None, dtype):
                value.dtype, anchors[node] = dtype, value
    return anchors


class CutGraph:
    def __init__(self, subject: Subject, program: torch.export.ExportedProgram) -> None:
        self._subject, self._program = subject, program
        model = subject.model.clone()
        anchors = _anchors(model, program)
        self.anchors = anchors.keys()
        self._fed: dict[str, Node] = {}
        for node, value in anchors.items():
            if value.uses() and value.dtype == _upstream.onnx_dtype(node.meta["val"].dtype):
                eager = ir.Value(name=f"eager:{node.name}", type=value.type)
                for reader, position in tuple(value.uses()):
                    reader.replace_input_with(position, eager)
                model.graph.inputs.append(eager)
                self._fed[str(eager.name)] = node
        model.graph.outputs.clear()
        model.graph.outputs.extend(anchors.values())
        self._session = Session(model, subject.provider, optimize=False)

    def own_values(self, call: Call, eager: Run) -> dict[Node, np.ndarray]:
        """What ONNX computes for each anchor from eager's values of the anchors before it."""
        fed = {name: to_array(eager.values[node]) for name, node in self._fed.items()}
        results = self._session.run(self._subject.feeds(call) | fed)
        return dict(zip(self.anchors, results, strict=True))

    def first_that_stops_a_fusion(
        self, call: Call, is_right: Callable[[list[np.ndarray]], bool]
    ) -> Node | None:
        """Find a fault of the runtime's optimizer, which leaves alone what is a graph output."""
        order = list(self.anchors)

        def right_when_exposing(count: int) -> bool:
            model = self._subject.model.clone()
            outputs = len(model.graph.outputs)
            values = list(_anchors(model, self._program).values())[: count + 1]
            model.graph.outputs.extend([each for each in values if not each.is_graph_output()])
            session = Session(model, self._subject.provider, optimize=True)
            return is_right(session.run(self._subject.feeds(call))[:outputs])

        found = bisect.bisect_left(range(len(order)), True, key=right_when_exposing)
        return order[found] if found < len(order) else None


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
