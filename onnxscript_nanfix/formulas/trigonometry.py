"""Circular and hyperbolic functions. Those that ONNX has an operator for take float64."""

from __future__ import annotations

import functools
import math

from onnxscript_nanfix.formulas.basics import INF, cast, select
from onnxscript_nanfix.formulas.fitting import FULL_PRECISION, Fit, mp
from onnxscript_nanfix.formulas.logarithms import expm1, log1p
from onnxscript_nanfix.formulas.signs import is_infinite, keeping_zero_sign, signbit, with_sign_of
from onnxscript_nanfix.formulas.tracing import DOUBLE, Tensor, immune, op

# Beyond this, x * x may overflow and adding 1 to it changes nothing.
_LARGE = 2.0**28
# (tan(r) - r) / r^3 in r^2, to just past (pi/4)^2.
_TAN_FIT_END = 0.62
_TAN_EXCESS = Fit(lambda s: (mp.tan(mp.sqrt(s)) / mp.sqrt(s) - 1) / s, 0, _TAN_FIT_END)
# (atan(r) - r) / r^3 in r^2.
_ATAN_EXCESS = Fit(lambda s: (mp.atan(mp.sqrt(s)) / mp.sqrt(s) - 1) / s, 0, 1)


@functools.cache
def _half_pi_in_parts() -> list[float]:
    """pi / 2 as a sum of 32-bit numbers, whose products with a small integer are exact."""
    parts, rest = [], mp.pi / 2
    for _ in range(4):
        fraction, exponent = math.frexp(rest)
        parts.append(math.ldexp(round(fraction * 2**32), exponent - 32))
        rest -= parts[-1]
    return parts


def _reduced(x: Tensor) -> tuple[Tensor, Tensor]:
    """x as quarter turns and a rest in [-pi/4, pi/4], after Cody and Waite.

    A larger x stays whole, since the runtime reduces that one with care.
    """
    turns = op.Where(op.Abs(x) < 2.0**20, op.Round(x * (2 / math.pi)), 0)
    rest = x
    for part in _half_pi_in_parts():
        rest = rest - turns * part
    return turns, rest


def _is_odd(whole: Tensor) -> Tensor:
    return whole > op.Floor(whole / 2) * 2


def _bare_sine_and_cosine(x: Tensor) -> tuple[Tensor, Tensor]:
    with immune("Sin Cos", "digits"):
        return op.Sin(x), op.Cos(x)


def _sine_after(turns: Tensor, sine: Tensor, cosine: Tensor) -> Tensor:
    """From the sine and the cosine of the rest."""
    sign = select(_is_odd(op.Floor(turns / 2)), -1, 1, DOUBLE)
    return op.Where(_is_odd(turns), cosine, sine) * sign


def sin(x: Tensor) -> Tensor:
    turns, rest = _reduced(x)
    # Older runtimes have a float64 Sin and no Cos. The cosine is used only up to pi/4.
    with immune("Sin", "digits"):
        sine, half = op.Sin(rest), op.Sin(rest * 0.5)
    return keeping_zero_sign(_sine_after(turns, sine, 1 - half * half * 2), x)


def cos(x: Tensor) -> Tensor:
    turns, rest = _reduced(x)
    return _sine_after(turns + 1, *_bare_sine_and_cosine(rest))


def tan(x: Tensor) -> Tensor:
    turns, rest = _reduced(x)
    square = rest * rest
    near = rest + rest * square * _TAN_EXCESS(square, FULL_PRECISION)
    # Far out the runtime's errors count. A mean with the double angle's form shrinks them.
    ratio = op.Div(*_bare_sine_and_cosine(rest))
    sine, cosine = _bare_sine_and_cosine(rest * 2)
    other = op.Where(cosine > 0, sine / (cosine + 1), (1 - cosine) / sine)
    far = op.Where(op.Abs(other) < INF, (ratio + other) * 0.5, ratio)
    tangent = op.Where(square < _TAN_FIT_END, near, far)
    return keeping_zero_sign(op.Where(_is_odd(turns), -op.Reciprocal(tangent), tangent), x)


def atan(x: Tensor) -> Tensor:
    """A polynomial in |x| or its reciprocal, whichever is at most 1."""
    size = op.Abs(x)
    near = op.Where(size > 1, op.Reciprocal(size), size)
    square = near * near
    angle = near + near * square * _ATAN_EXCESS(square, FULL_PRECISION)
    return with_sign_of(op.Where(size > 1, math.pi / 2 - angle, angle), x)


def asin(x: Tensor) -> Tensor:
    return op.Atan(x / op.Sqrt((1 - x) * (1 + x)))


def acos(x: Tensor) -> Tensor:
    return op.Atan(op.Sqrt((1 - x) / (1 + x))) * 2


def _ratio(smaller: Tensor, larger: Tensor) -> Tensor:
    """smaller / larger, with 0 / 0 as 0 and inf / inf as 1."""
    return op.Where(op.Equal(smaller, larger), cast(larger > 0, larger.dtype), smaller / larger)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle within the first octant, reflected into place."""
    height, width = op.Abs(y), op.Abs(x)
    angle = op.Atan(_ratio(op.Min(height, width), op.Max(height, width)))
    angle = op.Where(height > width, math.pi / 2 - angle, angle)
    return with_sign_of(op.Where(signbit(x), math.pi - angle, angle), y)


def hypot(x: Tensor, y: Tensor) -> Tensor:
    a, b = op.Abs(x), op.Abs(y)
    larger, smaller = op.Max(a, b), op.Min(a, b)
    ratio = _ratio(smaller, larger)
    # Only the excess over the larger side takes on the error of Sqrt, which some kernels estimate.
    excess = smaller * (ratio / (op.Sqrt(ratio * ratio + 1) + 1))
    # An infinite side makes the length infinite, even if the other is NaN.
    return op.Where(op.Or(is_infinite(x), is_infinite(y)), INF, larger + excess)


def _half_exp_if_large(size: Tensor, otherwise: Tensor) -> Tensor:
    """exp(size) / 2 is finite a little longer than exp(size)."""
    root = op.Exp(size * 0.5)
    return op.Where(
        size > math.floor(math.log(float(size.dtype.max))), root * 0.5 * root, otherwise
    )


def sinh(x: Tensor) -> Tensor:
    size = op.Abs(x)
    grown = expm1(size)
    return with_sign_of(_half_exp_if_large(size, (grown + grown / (grown + 1)) * 0.5), x)


def cosh(x: Tensor) -> Tensor:
    size = op.Abs(x)
    power = op.Exp(size)
    return _half_exp_if_large(size, (power + op.Reciprocal(power)) * 0.5)


def tanh(x: Tensor) -> Tensor:
    grown = expm1(op.Clip(op.Abs(x), 0, 20) * 2)
    return with_sign_of(grown / (grown + 2), x)


def asinh(x: Tensor) -> Tensor:
    size = op.Abs(x)
    square = size * size
    moderate = log1p(size + square / (op.Sqrt(square + 1) + 1))
    return with_sign_of(op.Where(size > _LARGE, op.Log(size) + math.log(2), moderate), x)


def acosh(x: Tensor) -> Tensor:
    excess = x - 1
    # Two roots, so that every x below 1 gives NaN.
    moderate = log1p(excess + op.Sqrt(excess) * op.Sqrt(x + 1))
    return op.Where(x > _LARGE, op.Log(x) + math.log(2), moderate)


def atanh(x: Tensor) -> Tensor:
    size = op.Abs(x)
    # The root is 0 up to 1 and NaN beyond, where the quotient could round to a valid -1.
    return with_sign_of(log1p(size * 2 / (1 - size)) * 0.5 + op.Sqrt(1 - size) * 0, x)


def sinc(x: Tensor) -> Tensor:
    angle = x * math.pi
    return op.Where(op.Equal(x, 0), 1, op.Sin(angle) / angle)
