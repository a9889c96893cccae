"""Keep the passes from resting on weights that the user will supply or replace."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnxscript_nanfix.passes import naming
from onnxscript_nanfix.passes.ranges import Stored


class OpenWeights:
    """Between its two passes, these initializers are plain inputs."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        self.hidden: dict[ir.Value, tuple[str, ir.TensorProtocol | None]] = {}

    def stored(self, value: ir.Value) -> Stored:
        tensor = self.hidden[value][1] if value in self.hidden else value.const_value
        return tensor, value.is_graph_input()

    def hiding(self) -> ir.passes.PassBase:
        return _HidePass(self)

    def restoring(self, *, drops_unused: bool, stands_alone: bool) -> ir.passes.PassBase:
        """With `stands_alone`, all other initializers become nodes, which a file always holds."""
        return _RestorePass(self, drops_unused, stands_alone)


class _HidePass(ir.passes.InPlacePass):
    def __init__(self, weights: OpenWeights) -> None:
        self._weights = weights

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for name in self._weights.names:
            value = model.graph.initializers.pop(name)
            self._weights.hidden[value] = name, value.const_value
            value.const_value = None
            model.graph.inputs.append(value)
        return ir.passes.PassResult(model, bool(self._weights.names))


def _as_node(graph: ir.Graph, value: ir.Value) -> None:
    constant = ir.node("Constant", [], {"value": value.const_value})
    del graph.initializers[str(value.name)]
    result = constant.outputs[0]
    result.name, result.type, result.shape = value.name, value.type, value.shape
    constant.name = f"node_{value.name}_constant"
    ir.convenience.replace_all_uses_with(value, result, replace_graph_outputs=True)
    if len(graph):
        graph.insert_before(graph[0], constant)
    else:
        graph.append(constant)


class _RestorePass(ir.passes.InPlacePass):
    def __init__(self, weights: OpenWeights, drops_unused: bool, stands_alone: bool) -> None:
        self._hidden = weights.hidden
        self._drops_unused, self._stands_alone = drops_unused, stands_alone

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        for value in list(graph.initializers.values()) if self._stands_alone else ():
            _as_node(graph, value)
        if self._hidden:
            naming.rename(model, {value: name for value, (name, _) in self._hidden.items()})
        for value, (_, tensor) in self._hidden.items():
            graph.inputs.remove(value)
            if value.uses() or value.is_graph_output() or not self._drops_unused:
                value.const_value = tensor
                graph.initializers.add(value)
        return ir.passes.PassResult(model, self._stands_alone or bool(self._hidden))
