"""Signs, including that of zero, and the rounding of quotients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF, cast, select, widened
from onnxscript_nanfix.formulas.shortcuts import or_shorter
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, Tensor, immune, number_of, op, tracer
from onnxscript_nanfix.graphs.intervals import Range


def is_infinite(x: Tensor) -> Tensor:
    return op.Equal(op.Abs(x), INF)


def signbit(x: Tensor) -> Tensor:
    """True for negative values and -0.0, whose reciprocal is -inf. A NaN's sign can't be read."""
    x = widened(x)
    return op.Or(x < 0, op.Reciprocal(x) < 0)


def with_sign_of(magnitude: Tensor, x: Tensor) -> Tensor:
    # Multiplied, since Where may drop the sign of a zero.
    return magnitude * select(signbit(x), -1, 1, magnitude.dtype)


def times_sign(size: Tensor, x: Tensor) -> Tensor:
    """For a size that is NaN wherever x is."""
    with immune("Sign", "nan"):
        return size * op.Sign(x)


def keeping_zero_sign(result: Tensor, x: Tensor) -> Tensor:
    """With `exact=True`, pass -0.0 through a function whose value at zero is that zero."""
    return op.Where(op.Equal(x, 0), x, result) if tracer().exact else result


def truncate(x: Tensor) -> Tensor:
    # One of the two terms is zero.
    whole = op.Floor(op.Clip(x, 0, INF)) + op.Ceil(op.Clip(x, -INF, 0))
    return with_sign_of(op.Abs(whole), x) if tracer().exact else whole


def fmod(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of a."""
    # Mod takes integers through float64, which doesn't hold every int64.
    return op.Mod(a, b, fmod=1) if a.dtype.is_floating_point() else a - a / b * b


def _rounds_up(rest: Tensor, b: Tensor) -> Tensor:
    """Whether truncation rounded a quotient up, given its remainder and its divisor."""
    return op.Or(op.And(rest < 0, b > 0), op.And(rest > 0, b < 0))


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of b. Exact, where a - b * floor(a / b) cancels."""
    if not a.dtype.is_floating_point():
        return op.Mod(a, b)
    rest = fmod(a, b)
    return op.Where(_rounds_up(rest, b), rest + b, rest)


def _short_floor(dtype: ir.DataType, a: Range, b: Range) -> Callable[..., Tensor] | None:
    if not dtype.is_floating_point():
        return op.Div if a.at_least(0) and b.at_least(1) else None
    # A division by a power of two is exact, unless a negative quotient underflows to zero.
    is_power = b.number is not None and math.frexp(b.number)[0] == 0.5
    if is_power and not a.inf and (a.at_least(0) or b.high <= 1):
        return lambda a, b: op.Floor(a / b)
    return None


def floor_divide(a: Tensor, b: Tensor, *, in_float64: bool = False) -> Tensor:
    """The floor of the true quotient, as Python defines it: 1 // 0.1 is 9."""
    is_wide = in_float64 and a.dtype == FLOAT and not tracer().exact
    result = _wide_floor(a, b) if is_wide else _floor_by_remainder(a, b)
    return or_shorter(result, functools.partial(_short_floor, a.dtype), a, b)


def _wide_floor(a: Tensor, b: Tensor) -> Tensor:
    """In float64, a quotient of float32 numbers below 2^24 never rounds up to a whole number."""
    divisor, is_plain = cast(b, DOUBLE), 0 < abs(number_of(b) or 0) < INF
    # Clipped, so that -3 // inf is -1.
    divisor = divisor if is_plain else op.Clip(divisor, -1e200, 1e200)
    quotient = cast(op.Floor(cast(a, DOUBLE) / divisor), FLOAT)
    # An infinite dividend gives NaN, but for a divisor of 0.
    return quotient - (a - a if is_plain else op.Where(op.Equal(b, 0), 0, a - a))


def _floor_by_remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = fmod(a, b)
    step_down = cast(_rounds_up(rest, b), a.dtype)
    if not a.dtype.is_floating_point():
        return a / b - step_down
    # A whole number but for rounding.
    nearly = (a - rest) / b - step_down
    floor = op.Floor(nearly)
    quotient = floor + cast(nearly - floor > 0.5, a.dtype)
    if tracer().exact:
        quotient = with_sign_of(op.Abs(quotient), a / b)
    return op.Where(op.Equal(b, 0), a / b, quotient)
