"""Give a model's inputs and outputs their names."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

# Where torch's exporter keeps the name that a value had in the exported program.
_ORIGINAL_NAME = "pkg.torch.onnx.original_node_name"


def _values(graph: ir.Graph) -> list[ir.Value]:
    computed = (output for node in graph for output in node.outputs)
    return list(dict.fromkeys((*graph.inputs, *graph.initializers.values(), *computed)))


def rename(model: ir.Model, names: Mapping[ir.Value, str]) -> None:
    """Any other value that has one of these names gets a new one."""
    values = [value for graph in model.graphs() for value in _values(graph)]
    wanted = set(names.values())
    taken = wanted | {value.name for value in values}
    for value in values:
        if value.name in wanted and names.get(value) != value.name:
            candidates = (f"{value.name}_{number}" for number in itertools.count(1))
            value.name = next(each for each in candidates if each not in taken)
            taken.add(value.name)
    for value, name in names.items():
        value.name = name


class NamePass(ir.passes.InPlacePass):
    """Names inputs and outputs by their positions, and keeps every name in the model unique."""

    def __init__(self, inputs: Mapping[int, str], outputs: Mapping[int, str]) -> None:
        self._inputs, self._outputs = inputs, outputs

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        for position, output in enumerate(graph.outputs):
            # Without the optimizer, an output may be an input, a weight or an earlier output.
            is_shared = output.producer() is None or output in graph.outputs[:position]
            if is_shared and position in self._outputs:
                graph.append(copy := ir.node("Identity", [output]))
                graph.outputs[position] = own = copy.outputs[0]
                own.name, own.type, own.shape = output.name, output.type, output.shape
        names = {x: self._inputs[n] for n, x in enumerate(graph.inputs) if n in self._inputs}
        names |= {x: self._outputs[n] for n, x in enumerate(graph.outputs) if n in self._outputs}
        for value in names:
            value.metadata_props.setdefault(_ORIGINAL_NAME, str(value.name))
        rename(model, names)
        return ir.passes.PassResult(model, bool(names))


class UniqueNamesPass(ir.passes.InPlacePass):
    """No subgraph's value keeps a name that another graph has.

    ONNX allows that of a later value, but a runtime that sorts the nodes anew then refuses it.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        taken = {value.name for value in _values(model.graph)}
        inner = [value for graph in model.graph.subgraphs() for value in _values(graph)]
        reserved, modified = {value.name for value in inner}, False
        for value in (each for each in inner if each.name):
            if value.name in taken:
                candidates = (f"{value.name}_{number}" for number in itertools.count(1))
                value.name = next(x for x in candidates if x not in taken and x not in reserved)
                modified = True
            taken.add(value.name)
        return ir.passes.PassResult(model, modified)


def check_names(inputs: Sequence[str], outputs: Sequence[str]) -> None:
    counts = collections.Counter([*inputs, *outputs])
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(
            f"input_names and output_names have {', '.join(map(repr, repeated))} more than once. "
            "Each value of an ONNX graph needs a name of its own."
        )
