"""Fold a BatchNormalization into the weights of the layer before it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.passes.stock_rules import constant

_LAYERS = ("Conv", "ConvTranspose", "Gemm")


def _by_output(layer: ir.Node, weights: np.ndarray) -> np.ndarray:
    """A view whose first two axes are a group and its output channels."""
    if layer.op_type == "Gemm":
        return (weights if layer.attributes.get_int("transB", 0) else weights.T)[None]
    grouped = weights.reshape(layer.attributes.get_int("group", 1), -1, *weights.shape[1:])
    return grouped if layer.op_type == "Conv" else grouped.swapaxes(1, 2)


def _stays_in_range(before: np.ndarray, after: np.ndarray, dtype: ir.DataType) -> bool:
    """Of the largest weight of each channel. Below the normal numbers it may lose 3 bits."""
    sinks = (after < float(dtype.tiny) / 8) & (after < before / 2) & (after > 0)
    return bool((after <= float(dtype.max)).all() and not sinks.any())


@np.errstate(all="ignore")
def folded(norm: ir.Node, layer: ir.Node) -> tuple[np.ndarray, np.ndarray] | None:
    """The layer's new weights and bias, unless they are not known or would leave their range.

    They are computed in float64, since 16 bits would lose the epsilon and small products.
    """
    given = [each for each in (*norm.inputs[1:], *layer.inputs[1:]) if each is not None]
    arrays: list[Any] = list(map(constant, given))
    is_training = norm.attributes.get_int("training_mode", 0) != 0
    if is_training or any(each is None for each in arrays):
        return None
    dtype, own = ir.DataType.from_numpy(arrays[4].dtype), arrays[4].dtype
    scale, shift, mean, variance, weights, *bias = (each.astype(np.float64) for each in arrays)
    factor = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    offset = bias[0] * layer.attributes.get_float("beta", 1.0) if bias else 0
    new_bias = (offset - mean) * factor + shift

    view = _by_output(layer, weights)
    before = np.abs(view).max(axis=tuple(range(2, view.ndim)), initial=0).ravel()
    if not _stays_in_range(before, before * np.abs(factor), dtype):
        return None
    if not (np.abs(new_bias) <= float(dtype.max)).all():
        return None
    view *= factor.reshape(*view.shape[:2], *[1] * (view.ndim - 2))
    # No weight is rounded to 0, which would make NaN of an infinite input.
    least = float(dtype.tiny) * float(dtype.eps)
    return (np.sign(weights) * np.maximum(np.abs(weights), least)).astype(own), new_bias.astype(own)


def _is_private(value: ir.Value | None) -> bool:
    return value is None or (len(value.uses()) == 1 and not value.is_graph_output())


def _fold(norm: ir.Node) -> bool:
    x, graph = norm.inputs[0], norm.graph
    layer = None if x is None else x.producer()
    if layer is None or layer.domain or layer.op_type not in _LAYERS or layer.graph is not graph:
        return False
    is_read = any(each.uses() or each.is_graph_output() for each in norm.outputs[1:])
    # Weights that another layer shares would be stored twice.
    if is_read or not all(map(_is_private, (x, layer.inputs[1]))):
        return False
    if (found := folded(norm, layer)) is None:
        return False
    weights, bias = (*layer.inputs, None)[1:3]
    assert graph is not None and weights is not None
    layer.resize_inputs(3)
    layer.attributes.pop("beta", None)
    names = weights.name, bias.name if bias and _is_private(bias) else f"{weights.name}_bias"
    for position, (name, array) in enumerate(zip(names, found, strict=True), start=1):
        old, tensor = layer.inputs[position], ir.tensor(array)
        layer.prepend(node := ir.node("Constant", [], {"value": tensor}))
        layer.replace_input_with(position, value := node.outputs[0])
        if old is not None and old.is_initializer() and not old.uses():
            del old.graph.initializers[str(old.name)]  # type: ignore[union-attr]
        value.name, value.const_value = name, tensor
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
    ir.convenience.replace_nodes_and_values(graph, norm, [norm], [], norm.outputs[:1], [x])  # type: ignore[list-item]
    return True


class FoldBatchNormsPass(ir.passes.InPlacePass):
    """Folds each one that alone reads a convolution or a Gemm, if `folded` has weights for it."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = model.graph.all_nodes()
        norms = [
            node for node in nodes if (node.domain, node.op_type) == ("", "BatchNormalization")
        ]
        changed = [_fold(node) for node in norms]
        return ir.passes.PassResult(model, any(changed))
