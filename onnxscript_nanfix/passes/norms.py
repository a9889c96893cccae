"""Tell a hand-written layer or RMS norm from what only has its outline."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.passes.stock_rules import constant


def _source(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes a value, casts aside, if it has one of these operators."""
    node = None if value is None else value.producer()
    if node is not None and node.op_type == "Cast":
        return _source(node.inputs[0], *op_types)
    return node if node is not None and node.op_type in op_types else None


def _readers(value: ir.Value, op_type: str) -> Iterator[tuple[ir.Node, ir.Value | None]]:
    """Those with this operator, casts aside, each with its other operand."""
    for reader, position in value.uses():
        if reader.op_type == "Cast":
            yield from _readers(reader.outputs[0], op_type)
        elif reader.op_type == op_type:
            yield reader, reader.inputs[1 - position]


def _normalized_shape(mean: ir.Node) -> list[object] | None:
    """The lengths that a mean is over, if they are the last ones and it keeps their axes."""
    shape = mean.inputs[0].shape if mean.inputs[0] else None
    given = constant(mean.inputs[1]) if len(mean.inputs) > 1 else None
    axes = list(mean.attributes.get_ints("axes", ()) if given is None else given)
    keeps_axes = mean.attributes.get_int("keepdims", 1) != 0
    if not (shape and axes and keeps_axes):
        return None
    first = len(shape) - len(axes)
    is_trailing = sorted(axis % len(shape) for axis in axes) == list(range(first, len(shape)))
    return list(shape[first:]) if is_trailing else None


def _is_single(value: ir.Value | None) -> bool:
    """Whether it is one number, that a float32 attribute holds well enough."""
    number = constant(value)
    if number is None or number.ndim:
        return False
    return number.dtype != np.float64 or float(np.float32(number)) == number


def is_false_norm(root: ir.Node) -> bool:
    """Whether a Sqrt sits in the outline of a norm, but a fused node would compute otherwise."""
    total = _source(root.inputs[0], "Add")
    sides = [total.inputs, total.inputs[::-1]] if total else []
    mean, epsilon = next(
        ((node, other) for own, other in sides if (node := _source(own, "ReduceMean"))),
        (None, None),
    )
    power = mean and _source(mean.inputs[0], "Pow", "Mul")
    quotients = [reader for reader, _ in _readers(root.outputs[0], "Div")]
    if not (mean and power and quotients):
        return False

    shape, base = _normalized_shape(mean), power.inputs[0]
    exponent = constant(power.inputs[1])
    is_square = power.inputs[1] is base or (exponent is not None and exponent.tolist() == 2)
    if shape is None or not is_square or not _is_single(epsilon):
        return True
    centring = _source(base, "Sub")
    centre = centring and _source(centring.inputs[1], "ReduceMean")
    if centre and _normalized_shape(centre) != shape:
        return True
    scalings = [pair for each in quotients for pair in _readers(each.outputs[0], "Mul")]
    shifts = [pair for each, _ in scalings for pair in _readers(each.outputs[0], "Add") if centre]
    operands = [operand for _, operand in (*scalings, *shifts)]
    return any(each is None or each.shape is None or list(each.shape) != shape for each in operands)
