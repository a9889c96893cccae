"""Put short forms in place of the formulas whose operands can't reach the hard region."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.marking import MarkingTracer
from onnxscript_nanfix.formulas.shortcuts import SHORTCUT, Shortcut
from onnxscript_nanfix.formulas.tracing import Tensor, constant, number_of, op
from onnxscript_nanfix.graphs.intervals import Range
from onnxscript_nanfix.passes.ranges import Ranges
from onnxscript_nanfix.passes.templates import Recorder


def replace_by_formula(
    node: ir.Node,
    formula: Callable[..., Tensor],
    operands: Sequence[ir.Value],
    tracer: MarkingTracer,
) -> ir.Value:
    """Gives the value that stands for the node's result from now on."""
    # The exporter has removed a constant that the long form didn't use, so numbers are made anew.
    pairs = [(x, number_of(x)) for x in operands]
    stand_ins = {x: Tensor(type=x.type, shape=x.shape) for x, n in pairs if n is None}
    with tracer.active():
        given = [stand_ins[x] if n is None else constant(n, x.dtype) for x, n in pairs]  # type: ignore[arg-type]
        result = op.Identity(formula(*given))
    ir.convenience.replace_all_uses_with(list(stand_ins.values()), list(stand_ins))
    for new in tracer.recorder.nodes:
        # The source line and the overload, which reports and the guard pass go by.
        new.metadata_props.update(p for p in node.metadata_props.items() if "pkg.torch" in p[0])
        new.version = tracer.opset
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], tracer.recorder.nodes, node.outputs, [result]
    )
    return result


def _take(shortcut: Shortcut, node: ir.Node, opset: int, ranges: Ranges) -> ir.Value:
    known = (ranges[x] if (n := number_of(x)) is None else Range.of(n) for x in shortcut.operands)
    if (formula := shortcut.choose(*known)) is None:
        return node.outputs[0]
    tracer = MarkingTracer(Recorder(opset), opset=opset, exact=shortcut.exact, name="")
    return replace_by_formula(node, formula, shortcut.operands, tracer)


class ShortenPass(ir.passes.InPlacePass):
    """Takes the short forms that `or_shorter` has offered, where the ranges allow.

    It goes in the graph's order, so that each short form tightens the ranges of what follows.
    """

    def __init__(self, ranges: Callable[[ir.Graph], Ranges]) -> None:
        self._ranges_of = ranges

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        ranges, opset = self._ranges_of(model.graph), model.opset_imports.get("", 0)
        graphs, successors = set(model.graphs()), dict[ir.Value, Any]()
        for node in list(model.graph.all_nodes()):
            if len(node.outputs) == 1 and (shortcut := node.outputs[0].meta.get(SHORTCUT)):
                operands = [successors.get(each, each) for each in shortcut.operands]
                # An earlier step may have replaced an operand, or copied it out of a function.
                if all(each.graph in graphs or number_of(each) is not None for each in operands):
                    shortcut = dataclasses.replace(shortcut, operands=operands)
                    successors[node.outputs[0]] = _take(shortcut, node, opset, ranges)
        return ir.passes.PassResult(model, any(old is not new for old, new in successors.items()))
