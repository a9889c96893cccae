"""Normalizations, as one node and written by hand."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxscript_nanfix.graphs.intervals import ZERO, Range, anything_in
from onnxscript_nanfix.passes.operands import given_axes
from onnxscript_nanfix.passes.ranges._rule import Call, most, rule

_ONE = Range(1.0, 1.0)
# These say in which dtype they hold their statistics.
_STASHING = ("LayerNormalization", "RMSNormalization")


def _epsilon(call: Call) -> float:
    return float(call.attribute("epsilon", 1e-5))


def _standardized(call: Call, x: Range, count: float | None, epsilon: float) -> Range | None:
    """x over its root mean square, with or without the mean taken off, is within sqrt(count)."""
    # The statistics may be held in float32 whatever the dtype.
    dtypes = [call.math.dtype, ir.DataType.FLOAT]
    if call.node.op_type in _STASHING and call.attribute("stash_type", 1) == ir.DataType.FLOAT:
        dtypes = [ir.DataType.FLOAT]
    if any(epsilon < float(each.tiny) for each in dtypes):
        return None
    squares = 8 * most(count) * x.size * x.size
    overflows = call.math.overflows and any(squares > anything_in(each).high for each in dtypes)
    bound = 2 * math.sqrt(most(count))
    # An infinity or an overflow reaches the root too, which leaves NaN or 0.
    return call.math.rounded(Range(-bound, bound, nan=overflows or not x.is_finite))


def _scaled_and_shifted(call: Call, plain: Range) -> Range:
    return call.math.add(call.math.multiply(plain, call.input(1, _ONE)), call.input(2, ZERO))


@rule("LayerNormalization RMSNormalization")
def _layer_norm(call: Call) -> Range | None:
    count = call.count(0, slice(call.attribute("axis", -1), None))
    plain = _standardized(call, call.x, count, _epsilon(call))
    return plain and _scaled_and_shifted(call, plain)


@rule("InstanceNormalization GroupNormalization")
def _channel_norm(call: Call) -> Range | None:
    """A kernel may fold the scale into the deviation, and the mean into the bias."""
    plain = _standardized(call, call.x, call.count(0, slice(1, None)), _epsilon(call))
    if plain is None or plain.nan:
        return None
    do = call.math
    factor = do.multiply(call.input(1, _ONE), Range(0.0, 2 / math.sqrt(_epsilon(call))))
    size = do.total(do.multiply(call.x | _ONE, factor) | call.input(2, ZERO), 3)
    if not size.is_finite:
        return None
    # The two large terms cancel, and leave their rounding errors.
    error = size.size * float(do.dtype.eps) * 4
    return do.add(_scaled_and_shifted(call, plain), Range(-error, error))


def _by_hand(call: Call) -> tuple[ir.Value, Call, Range] | None:
    """The x, the mean and the epsilon of x / sqrt(mean(x * x) + epsilon)."""
    x, root = call.value(0), call.source(1, "Sqrt") if call.node.op_type == "Div" else None
    for position in (0, 1) if call.node.op_type == "Mul" else ():
        if inverse := call.source(position, "Reciprocal"):
            x, root = call.value(1 - position), inverse.source(0, "Sqrt")
    if root is None or x is None or (total := root.source(0, "Add", "Sum")) is None:
        return None
    mean = total.source(0, "ReduceMean") if len(total.node.inputs) == 2 else None
    square = mean.source(0, "Pow", "Mul") if mean and mean.attribute("keepdims", 1) else None
    if mean is None or square is None or square.value(0) is not x:
        return None
    is_square = (
        square.input(1).number == 2 if square.node.op_type == "Pow" else square.value(1) is x
    )
    return (x, mean, epsilon) if is_square and (epsilon := total.input(1)).is_finite else None


def normalized(call: Call) -> Range | None:
    """The range of a product or a quotient that ends a norm which is written by hand."""
    if (found := _by_hand(call)) is None:
        return None
    x, mean, epsilon = found
    return _standardized(call, call.of(x), mean.reduced(), epsilon.low)


def is_over_the_last_axis(call: Call) -> bool:
    """Whether the node ends such a norm, whose statistics have the digits of float32."""
    if call.node.op_type in _STASHING:
        x, axes, epsilon = call.value(0), [call.attribute("axis", -1)], _epsilon(call)
        is_precise = call.attribute("stash_type", 1) == ir.DataType.FLOAT
    elif found := _by_hand(call):
        x, axes, epsilon = found[0], given_axes(found[1].node) or [], found[2].low
        # In float16, squares that underflow are missing from the mean.
        is_precise = x.dtype == ir.DataType.FLOAT
    else:
        return False
    last = len(x.shape) - 1 if x is not None and x.shape is not None else -1
    return is_precise and epsilon >= float(ir.DataType.FLOAT.tiny) and axes in ([-1], [last])
