"""A float32 model in which each node's rounding to float16 can be switched on.

It is loaded once, so that trying a set of nodes costs only a run.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.float16.planning import FLOAT, HALF
from onnxscript_nanfix.graphs.retyping import takes
from onnxscript_nanfix.graphs.typing import float_dtype
from onnxscript_nanfix.graphs.weights import size_of_weights
from onnxscript_nanfix.runtimes import Feeds, Loaded
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime

_WITH_WHERE, _MOST_BYTES = 9, 1 << 30


def can_simulate(model: ir.Model) -> bool:
    has_where = model.opset_imports.get("", 0) >= _WITH_WHERE
    return has_where and size_of_weights(model) < _MOST_BYTES


class Simulation:
    """Of one model.

    Args:
        names: Of the nodes that may be switched on.
        ends: The inputs and outputs that are always rounded.
        pinned: Values whose readers get these arrays instead.
    """

    def __init__(
        self,
        model: ir.Model,
        names: Collection[str | None],
        ends: Collection[str],
        pinned: Mapping[str, np.ndarray],
    ) -> None:
        self._model, self._names, self._ends = model.clone(), names, ends
        # By the nodes of which any one turns it on, a switch. None stands for the ends.
        self._switches: dict[frozenset[str | None], ir.Value] = {}
        graphs = list(self._model.graphs())
        for node in [node for graph in graphs for node in graph]:
            self._round_operands(node)
        for graph in graphs:
            self._round_outputs(graph)
        for value in (v for node in self._model.graph for v in node.outputs if v.name in pinned):
            self._pin(value, pinned[str(value.name)])
        common.NameFixPass()(self._model)
        self._run = OnnxRuntime(optimize=False).load(self._model)

    def _causes(self, value: ir.Value) -> set[str | None]:
        if value.name in self._ends:
            return {None}
        source = value.producer()
        return {source.name} if source is not None and source.name in self._names else set()

    def _rounded(self, value: ir.Value, causes: set[str | None]) -> ir.tape.Tape:
        if (key := frozenset(causes)) not in self._switches:
            kind, name = ir.TensorType(ir.DataType.BOOL), f"switch:{len(self._switches)}"
            self._switches[key] = ir.Value(name=name, type=kind, shape=ir.Shape([]))
            self._model.graph.inputs.append(self._switches[key])
        tape = ir.tape.Tape()
        # The Identity keeps a runtime from dropping the two casts.
        half = tape.op("Identity", [tape.op("Cast", [value], {"to": HALF})])
        wide = tape.op("Cast", [half], {"to": FLOAT})
        tape.op("Where", [self._switches[key], wide, value]).type = value.type
        return tape

    def _round_operands(self, node: ir.Node) -> None:
        is_narrow = node.name in self._names
        narrow = takes(node, HALF, self._model.opset_imports)[0] if is_narrow else ()
        for position, value in enumerate(node.inputs):
            if value is None or float_dtype(value) != FLOAT or node.op_type in ("Shape", "Size"):
                continue
            if causes := self._causes(value) | ({node.name} if position in narrow else set()):
                nodes = self._rounded(value, causes).nodes
                node.prepend(nodes)
                node.replace_input_with(position, nodes[-1].outputs[0])

    def _round_outputs(self, graph: ir.Graph) -> None:
        for position, value in enumerate(list(graph.outputs)):
            if float_dtype(value) == FLOAT and (causes := self._causes(value)):
                graph.extend(nodes := self._rounded(value, causes).nodes)
                graph.outputs[position] = nodes[-1].outputs[0]

    def _pin(self, value: ir.Value, array: np.ndarray) -> None:
        node = ir.node("Constant", [], {"value": ir.tensor(array)})
        node.outputs[0].type = value.type
        self._model.graph[0].prepend(node)
        value.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)

    def with_narrow(self, names: Collection[str | None]) -> Loaded:
        on = {None, *names}
        switches = {
            str(switch.name): np.array(not on.isdisjoint(causes))
            for causes, switch in self._switches.items()
        }

        def run(feeds: Feeds) -> list[Any]:
            return self._run({**feeds, **switches})

        return run
