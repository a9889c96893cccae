"""Make a model's state an input, and name the output that holds its new value."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnxscript_nanfix.passes import naming

# An output whose name is that of an input with this after it is that input's next value.
NEXT = ".next"


def next_values(model: ir.Model) -> dict[str, int]:
    """By the name of an input, the position of the output that is fed back to it."""
    positions = {value.name: position for position, value in enumerate(model.graph.outputs)}
    names = (str(value.name) for value in model.graph.inputs)
    return {name: positions[name + NEXT] for name in names if name + NEXT in positions}


def drop_defaults(graph: onnx.GraphProto) -> list[str]:
    """Those of the state, in a finished file. Gives their names."""
    inputs, outputs = ({value.name for value in each} for each in (graph.input, graph.output))
    found = [x for x in graph.initializer if x.name in inputs and x.name + NEXT in outputs]
    names = [each.name for each in found]
    for each in found:
        graph.initializer.remove(each)
    return names


class CarryStatePass(ir.passes.InPlacePass):
    """A buffer becomes an input.

    Args:
        model: As it is before any name changes. Its last outputs are the new values.
        names: Of the buffers and the inputs, in the order of those outputs.
        with_defaults: Whether it stays an initializer too, which makes its value the default.
    """

    def __init__(self, model: ir.Model, names: Sequence[str], *, with_defaults: bool) -> None:
        self._with_defaults = with_defaults
        inputs = {value.name: value for value in model.graph.inputs}
        self.buffers = [name for name in names if name not in inputs]
        self._values = [inputs.get(name) or model.graph.initializers[name] for name in names]

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        for position, value in enumerate(self._values, -len(self._values)):
            if not value.is_graph_input():
                graph.inputs.append(value)
            if value.is_initializer() and not self._with_defaults:
                del graph.initializers[str(value.name)]
                value.const_value = None
            naming.rename(model, {graph.outputs[position]: f"{value.name}{NEXT}"})
        return ir.passes.PassResult(model, bool(self._values))
