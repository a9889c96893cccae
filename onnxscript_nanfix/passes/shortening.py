"""Put short forms in place of the formulas whose operands can't reach the hard region."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnxscript_nanfix.formulas.shortcuts import SHORTCUT, Shortcut
from onnxscript_nanfix.formulas.tracing import NUMBER, Tensor, op
from onnxscript_nanfix.guards._tracer import GuardingTracer
from onnxscript_nanfix.passes.ranges import Ranges
from onnxscript_nanfix.passes.templates import Recorder
from onnxscript_nanfix.targets import Target


def _take(shortcut: Shortcut, node: ir.Node, opset: int, ranges: Ranges) -> ir.Value:
    """The value that stands for the node's result from now on."""
    if (formula := shortcut.choose(*(ranges[each] for each in shortcut.operands))) is None:
        return node.outputs[0]
    stand_ins = [Tensor(type=each.type, shape=each.shape) for each in shortcut.operands]
    for stand_in, operand in zip(stand_ins, shortcut.operands, strict=True):
        stand_in.meta[NUMBER] = operand.meta.get(NUMBER)
    tracer = GuardingTracer(Recorder(opset), opset=opset, target=Target(""), exact=shortcut.exact)
    with tracer.active():
        result = op.Identity(formula(*stand_ins))
    ir.convenience.replace_all_uses_with(stand_ins, shortcut.operands)
    for new in tracer.recorder.nodes:
        # The source line and the overload, which reports and the guard pass go by.
        new.metadata_props.update(p for p in node.metadata_props.items() if "pkg.torch" in p[0])
        new.version = opset
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], tracer.recorder.nodes, node.outputs, [result]
    )
    return result


def shorten(model: ir.Model, ranges: Ranges) -> None:
    """In the graph's order, so that each short form tightens the ranges of what follows."""
    successors: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph.all_nodes()):
        if len(node.outputs) == 1 and (shortcut := node.outputs[0].meta.get(SHORTCUT)):
            operands = [successors.get(each, each) for each in shortcut.operands]
            # An earlier step of the export may have replaced an operand.
            if all(each.graph is not None for each in operands):
                shortcut = dataclasses.replace(shortcut, operands=operands)
                successors[node.outputs[0]] = _take(shortcut, node, model.opset_imports[""], ranges)
