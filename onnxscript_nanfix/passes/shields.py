"""Keep ONNX Runtime's own optimizer from the few constants with which it would change an answer.

It has no rule for Sum, so a Sum of one operand parts two nodes that it would fuse.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.passes.stock_rules import constant, folds_faithfully

_IDENTITIES = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
# A scale within this factor of 1, such as attention's, stays free to move.
_MODEST = 2.0**10
# What the runtime folds into a MatMul before it looks for a scale.
_TRANSPARENT = ("Transpose", "Cast", "Identity")


def _number(node: ir.Node) -> tuple[int, float] | None:
    """The position and the value of an operand that is a constant of one float."""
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


def _shield_arithmetic(node: ir.Node, position: int, number: float) -> None:
    single, other = float(np.float32(number)), node.inputs[1 - position]
    is_double = node.outputs[0].dtype == ir.DataType.DOUBLE
    if single == _IDENTITIES[node.op_type] != number:
        # It compares in float32, and would delete the node. Negations keep the same bits.
        if node.op_type != "Add":
            _insert(node, position, "Neg")
        if node.op_type in ("Add", "Sub"):
            node.op_type = "Sum"
        else:
            _insert(node, 1 - position, "Neg")
    if node.op_type in ("Mul", "Div"):
        # It would apply the scale after the product, and in float32.
        loses_digits = is_double and single != number
        if loses_digits or not 1 / _MODEST <= abs(number) <= _MODEST:
            for reader, index in list(_products_after(node.outputs[0])):
                _insert(reader, index, "Sum")
            if (source := other and other.producer()) and source.op_type == "MatMul":
                _insert(node, 1 - position, "Sum")


def _overflows_when_folded(node: ir.Node, layer: ir.Node) -> bool:
    if node.op_type == "BatchNormalization":
        known = all(constant(each) is not None for each in (layer.inputs[1], *node.inputs[1:]))
        return known and not folds_faithfully(node)
    weights, factor = constant(layer.inputs[1]), constant(node.inputs[1])
    if weights is None or factor is None:
        return False
    return not np.isfinite(np.abs(weights).max(initial=0) * np.abs(factor).max(initial=0))


@np.errstate(all="ignore")
def shield(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.domain:
            continue
        if node.op_type in _IDENTITIES and (found := _number(node)):
            _shield_arithmetic(node, *found)
        if node.op_type in ("BatchNormalization", "Mul") and node.inputs[0]:
            layer = node.inputs[0].producer()
            if (
                layer
                and layer.op_type in ("Conv", "ConvTranspose")
                and _overflows_when_folded(node, layer)
            ):
                _insert(node, 0, "Sum")
