"""Each operator's own error, from one run of the ONNX graph.

An anchor is a value that both graphs have. The ONNX graph is cut at every anchor: the value
becomes an output, and its readers get eager's value in its place. So nothing is inherited.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Collection, Iterator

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
from onnxscript_nanfix.comparing import replay
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.runtimes.strict import Strict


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


@contextlib.contextmanager
def _in_parts() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each runtime has exceptions of its own.
        reason = f"the runtime can't run the graph in parts ({first_line(error)})"
        raise Unplaceable(reason) from error


class CutGraph:
    def __init__(self, candidate: Candidate, program: torch.export.ExportedProgram) -> None:
        self._candidate, self._nodes = candidate, _anchors(candidate.model, program)
        self.anchors = dict.fromkeys(self._nodes.values()).keys()
        self._dtypes = {name: _dtype(node) for name, node in self._nodes.items()}
        shaped = not isinstance(candidate.runtime, OnnxRuntime | Strict)
        model, self._fed = replay.cut(candidate.model, self._dtypes, shaped=shaped)
        with _in_parts():
            self._run = candidate.plain_runtime.load(model)

    def own_values(self, call: Call, eager: Run) -> dict[Node, np.ndarray]:
        """What ONNX computes for each anchor from eager's values of the anchors before it."""
        fed = {new: to_array(eager.values[self._nodes[old]]) for new, old in self._fed.items()}
        with _in_parts():
            values = self._run(self._candidate.feeds(call) | fed)
        return dict(zip(self.anchors, values, strict=True))

    def first_that_stops_a_fusion(
        self, call: Call, is_right: Callable[[list[np.ndarray]], bool]
    ) -> Node | None:
        """Find a fault of the runtime's optimizer, which leaves alone what is a graph output."""
        order, candidate = list(self._dtypes.items()), self._candidate

        def right_when_exposing(count: int) -> bool:
            run = candidate.runtime.load(replay.exposing(candidate.model, dict(order[: count + 1])))
            return is_right(run(candidate.feeds(call))[: len(candidate.model.graph.outputs)])

        found = bisect.bisect_left(range(len(order)), True, key=right_when_exposing)
        return self._nodes[order[found][0]] if found < len(order) else None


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
