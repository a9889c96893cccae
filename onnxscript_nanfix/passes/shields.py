"""Keep a runtime's own optimizer from the few rewrites with which it would change an answer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.guards import rewrites
from onnxscript_nanfix.passes import batch_norms, norms
from onnxscript_nanfix.passes.operands import made_by
from onnxscript_nanfix.passes.stock_rules import constant
from onnxscript_nanfix.targets import Target

_IDENTITIES = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
# A scale within this factor of 1, such as attention's, stays free to move.
_MODEST = 2.0**10
# What the runtime folds into a MatMul before it looks for a scale.
_TRANSPARENT = ("Transpose", "Cast", "Identity")
# What it may remove between a dequantize and a quantize, or move them across.
_BETWEEN_ROUNDINGS = (*_TRANSPARENT, *"Clip Dropout Relu Reshape Slice Squeeze Unsqueeze".split())


def _number(node: ir.Node) -> tuple[int, float] | None:
    """The position and the value of an operand that is a constant of one float."""
    if node.op_type not in _IDENTITIES:
        return None
    for position in (1, 0) if node.op_type in ("Add", "Mul") else (1,):
        value = node.inputs[position]
        tensor = ir.convenience.get_const_tensor(value) if value else None
        if tensor is not None and tensor.size == 1 and tensor.dtype.is_floating_point():
            return position, float(tensor.numpy().item())
    return None


def _insert(node: ir.Node, position: int, op_type: str) -> None:
    """Put a node of one operand before an input."""
    value = node.inputs[position]
    assert value is not None
    new = ir.node(op_type, [value])
    new.outputs[0].type, new.outputs[0].shape = value.type, value.shape
    node.prepend(new)
    node.replace_input_with(position, new.outputs[0])


def _products_after(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    for use in value.uses():
        reader = use.node
        passes_on = reader.op_type in _TRANSPARENT and any(_products_after(reader.outputs[0]))
        if reader.op_type == "MatMul" or passes_on:
            yield use


def _keep_near_identity(node: ir.Node) -> bool:
    position, number = _number(node) or (None, None)
    if position is None or not float(np.float32(number)) == _IDENTITIES[node.op_type] != number:
        return False
    # Negations keep the same bits.
    if node.op_type != "Add":
        _insert(node, position, "Neg")
    if node.op_type in ("Add", "Sub"):
        node.op_type = "Sum"
    else:
        _insert(node, 1 - position, "Neg")
    return True


def _keep_scale_in_place(node: ir.Node) -> bool:
    if node.op_type not in ("Mul", "Div") or (found := _number(node)) is None:
        return False
    position, number = found
    is_double = node.outputs[0].dtype == ir.DataType.DOUBLE
    loses_digits = is_double and float(np.float32(number)) != number
    if not loses_digits and 1 / _MODEST <= abs(number) <= _MODEST:
        return False
    edges = list(_products_after(node.outputs[0]))
    if made_by(node.inputs[1 - position], "MatMul"):
        edges.append((node, 1 - position))
    for reader, index in edges:
        _insert(reader, index, "Sum")
    return bool(edges)


def _overflows_when_folded(node: ir.Node, layer: ir.Node) -> bool:
    if node.op_type == "BatchNormalization":
        known = all(constant(each) is not None for each in (layer.inputs[1], *node.inputs[1:]))
        return known and batch_norms.folded(node, layer) is None
    weights, factor = constant(layer.inputs[1]), constant(node.inputs[1])
    if weights is None or factor is None:
        return False
    return not np.isfinite(np.abs(weights).max(initial=0) * np.abs(factor).max(initial=0))


def _keep_factor_out_of_weights(node: ir.Node) -> bool:
    if node.op_type not in ("BatchNormalization", "Mul"):
        return False
    layer = made_by(node.inputs[0], "Conv", "ConvTranspose")
    if layer is None or not _overflows_when_folded(node, layer):
        return False
    _insert(node, 0, "Sum")
    return True


def _keep_false_norm_apart(node: ir.Node) -> bool:
    if node.op_type != "Sqrt" or not norms.is_false_norm(node):
        return False
    _insert(node, 0, "Sum")
    return True


def _keep_both_roundings(node: ir.Node) -> bool:
    if node.op_type != "QuantizeLinear":
        return False
    value = node.inputs[0]
    while source := made_by(value, *_BETWEEN_ROUNDINGS):
        value = source.inputs[0]
    if (first := made_by(value, "DequantizeLinear")) is None:
        return False
    # Rounding twice to the same steps is rounding once. Equal constants are one value by now.
    if first.inputs[1:] == node.inputs[1:]:
        return False
    _insert(node, 0, "Sum")
    return True


def _keep_layout_of_resize(node: ir.Node) -> bool:
    if node.op_type != "Resize" or node.attributes.get_string("mode") != "cubic":
        return False
    x = node.inputs[0]
    if x is None or x.producer() is None:
        return False
    # A Transpose is moved across a Sum, and across a Reshape that changes nothing.
    shape, flat = ir.node("Shape", [x]), ir.node("Flatten", [x])
    same = ir.node("Reshape", [flat.outputs[0], shape.outputs[0]])
    same.outputs[0].type, same.outputs[0].shape = x.type, x.shape
    node.prepend([shape, flat, same])
    node.replace_input_with(0, same.outputs[0])
    return True


# The scale comes first, since the other turns its constant into a negation.
_SHIELDS = {
    rewrites.SCALED_PRODUCT: _keep_scale_in_place,
    rewrites.NEAR_IDENTITY: _keep_near_identity,
    rewrites.SCALED_WEIGHTS: _keep_factor_out_of_weights,
    rewrites.FALSE_NORM: _keep_false_norm_apart,
    rewrites.TWO_ROUNDINGS: _keep_both_roundings,
    rewrites.TRANSPOSED_RESIZE: _keep_layout_of_resize,
}


class ShieldPass(ir.passes.InPlacePass):
    """Holds off each rewrite in `guards/rewrites.py` that the target is not known to get right.

    Optimizers have no rule for Sum, so a Sum of one operand parts two nodes that they would fuse.
    """

    def __init__(self, target: Target) -> None:
        sound = target.sound_rewrites
        self._shields = [shield for each, shield in _SHIELDS.items() if each.name not in sound]

    @np.errstate(all="ignore")
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = [node for node in model.graph.all_nodes() if not node.domain]
        applied = [shield(node) for node in nodes for shield in self._shields]
        return ir.passes.PassResult(model, any(applied))
