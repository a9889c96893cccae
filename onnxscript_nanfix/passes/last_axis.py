"""Spell the axis of a mean of squares as the fusions of RMS norm look for it."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_nanfix.passes.stock_rules import constant


class CountFromEndPass(ir.passes.InPlacePass):
    """Names the last axis -1 in a ReduceMean of a Pow.

    Translations count axes from the front, since on an empty tensor ONNX Runtime ignores a negative
    one. The fusions of onnxscript and of ONNX Runtime match only -1.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        means = [node for node in model.graph.all_nodes() if _is_over_last_axis_of_power(node)]
        for node in means:
            axes = ir.node("Constant", [], {"value": ir.tensor([-1], ir.DataType.INT64)})
            node.prepend(axes)
            node.replace_input_with(1, axes.outputs[0])
        return ir.passes.PassResult(model, bool(means))


def _is_over_last_axis_of_power(node: ir.Node) -> bool:
    if node.domain or node.op_type != "ReduceMean" or len(node.inputs) < 2:
        return False
    x, axes = node.inputs[0], constant(node.inputs[1])
    source = x and x.producer()
    if x is None or x.shape is None or axes is None or not source or source.op_type != "Pow":
        return False
    return axes.tolist() == [len(x.shape) - 1] and 0 not in x.shape
