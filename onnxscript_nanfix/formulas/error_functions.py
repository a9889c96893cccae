"""The error function, its relatives and its inverses, mostly through `fitting.in_float64`."""

from __future__ import annotations

import math
from typing import Any

from onnxscript_nanfix.formulas.basics import cast
from onnxscript_nanfix.formulas.fitting import FULL_PRECISION, Fit, in_float64, mp
from onnxscript_nanfix.formulas.logarithms import log1p
from onnxscript_nanfix.formulas.signs import times_sign
from onnxscript_nanfix.formulas.tracing import Tensor, immune, op

_PIVOT = 3.75
_TAIL_START = 6.25
_FAR_TAIL_START = 3.5


def _flattened_erfcx(t: Any) -> Any:
    x = _PIVOT * (1 + t) / (1 - t)
    return (0.5 + x) * mp.exp(x * x) * mp.erfc(x)


def _inverse_erf(w: Any) -> Any:
    """The y for which 1 - erf(y)^2 = exp(-w)."""
    log_erfc = -w - mp.log1p(mp.sqrt(-mp.expm1(-w)))
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_erfc, mp.sqrt(w))


# (x + 1/2) erfcx(x) is nearly flat in t = (x - 3.75) / (x + 3.75), which maps [0, inf] to [-1, 1]:
# Shepherd and Laframboise, Mathematics of Computation 36 (1981).
_ERFCX = Fit(_flattened_erfcx, -1, 1)
# From here on erfc is 0 in float32.
_ERFC_END = 10.25
_ERFC_EXPONENT = Fit(
    lambda t: mp.log(mp.erfc(2 / t - 2) / t) + (2 / t - 2) ** 2, 2 / (2 + _ERFC_END), 1, scale=1
)
_ERF_OVER_X = Fit(lambda square: mp.erf(mp.sqrt(square)) / mp.sqrt(square), 0, 1)
# The variable w = -log(1 - x^2) is from Giles, "Approximating the erfinv function" (2010).
_ERFINV_OVER_X = Fit(lambda w: _inverse_erf(w) / mp.sqrt(-mp.expm1(-w)), 0, _TAIL_START)
# erfinv / sqrt(w) in u = log(w), out to the smallest float64.
_ERFINV_TAILS = [
    Fit(lambda u: _inverse_erf(mp.exp(u)) / mp.exp(u / 2), *ends)
    for ends in ((1.75, _FAR_TAIL_START), (_FAR_TAIL_START, 6.75))
]


def _erfcx_of_size(size: Tensor, tolerance: float) -> Tensor:
    near = op.Clip(size, 0, 1e20)
    return _ERFCX((near - _PIVOT) / (near + _PIVOT), tolerance) / (size + 0.5)


def _exp_of_square(x: Tensor, factor: float, tolerance: float) -> Tensor:
    """exp(factor * x^2) for a power of two, without the rounding of x^2, which exp magnifies."""
    if tolerance > FULL_PRECISION:
        # x was a float32, whose square is exact here.
        return op.Exp(x * x * factor)
    near = op.Clip(x, -40, 40)
    head = op.Round(near * 2.0**20) / 2.0**20
    # The second exponent is below 1e-4, so three terms give it in full.
    small = (near - head) * (near + head) * factor
    return op.Exp(head * head * factor) * (1 + small * (1 + small * (0.5 + small / 6)))


def erfcx(x: Tensor, tolerance: float) -> Tensor:
    right = _erfcx_of_size(op.Abs(x), tolerance)
    return op.Where(x < 0, _exp_of_square(x, 1, tolerance) * 2 - right, right)


def erfc(x: Tensor, tolerance: float) -> Tensor:
    right = _erfcx_of_size(op.Abs(x), tolerance) * _exp_of_square(x, -1, tolerance)
    return op.Where(x < 0, 2 - right, right)


def single_erfc(x: Tensor) -> Tensor:
    """erfc in float32, as t exp(P(t) - x^2) for t = 2 / (2 + |x|): Numerical Recipes, 6.2."""
    size = op.Clip(op.Abs(x), 0, _ERFC_END)
    t = cast(2, x.dtype) / (size + 2)
    # exp would magnify the rounding of x^2. That of a number with ten bits is exact.
    steps = op.Round(size * 64)
    head = steps * (1 / 64)
    rest = _ERFC_EXPONENT(t, 2.0**-23) - (size - head) * (size + head)
    right = op.Exp(rest) * t * op.Exp(head * steps * (-1 / 64))
    # 1 for a negative x, in one pass. Where it is less, its factor is 0. A NaN is in `right`.
    with immune("HardSigmoid", "nan"):
        excess = (1 - right) * op.HardSigmoid(x, alpha=-(2.0**64), beta=0.0)
    return right + (excess + excess)


def _erf(x: Tensor, tolerance: float) -> Tensor:
    size = op.Abs(x)
    outer = times_sign(1 - _erfcx_of_size(size, tolerance) * op.Exp(-(x * x)), x)
    return op.Where(size < 1, x * _ERF_OVER_X(x * x, tolerance), outer)


def erf(x: Tensor) -> Tensor:
    return in_float64(_erf, x)


def log_ndtr(x: Tensor, tolerance: float) -> Tensor:
    """The log of the standard normal distribution function."""
    scaled_tail = _erfcx_of_size(op.Abs(x) * math.sqrt(0.5), tolerance) * 0.5
    left = op.Log(scaled_tail) - x * 0.5 * x
    return op.Where(x < 0, left, log1p(-(scaled_tail * _exp_of_square(x, -0.5, tolerance))))


def _erfinv(x: Tensor, complement: Tensor, tolerance: float) -> Tensor:
    """erfinv(x), given 1 - x^2 to full relative precision."""
    w = -op.Log(complement)
    u = op.Log(op.Clip(w, 1, 800))
    near, far = (fit(u, tolerance) for fit in _ERFINV_TAILS)
    tail = times_sign(op.Where(u > _FAR_TAIL_START, far, near) * op.Sqrt(w), x)
    return op.Where(w > _TAIL_START, tail, x * _ERFINV_OVER_X(w, tolerance))


def erfinv(x: Tensor, tolerance: float) -> Tensor:
    return _erfinv(x, (1 - x) * (1 + x), tolerance)


def ndtri(p: Tensor, tolerance: float) -> Tensor:
    """The inverse of the standard normal distribution function."""
    return _erfinv(p * 2 - 1, p * 4 * (1 - p), tolerance) * math.sqrt(2)
