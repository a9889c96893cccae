"""Modified Bessel functions of orders 0 and 1, in float64. See `fitting.in_float64`."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

from onnxscript_nanfix.formulas.basics import INF, polynomial
from onnxscript_nanfix.formulas.fitting import Fit, mp
from onnxscript_nanfix.formulas.signs import times_sign
from onnxscript_nanfix.formulas.tracing import Tensor, op

_SERIES_END = 8.0


def _flattened(order: int, inverse: Any) -> Any:
    x = 1 / inverse
    return mp.besseli(order, x) * mp.exp(-x) * mp.sqrt(x)


_FAR = [Fit(functools.partial(_flattened, order), 0, 1 / _SERIES_END) for order in (0, 1)]


def _series(x: Tensor, order: int, tolerance: float) -> Tensor:
    """The power series (DLMF 10.25.2). Its terms have one sign, so nothing cancels."""
    terms = []
    for k in itertools.count():
        terms.append(1 / (4**k * math.factorial(k) * math.factorial(k + order)))
        if terms[-1] * _SERIES_END ** (2 * k) < tolerance:
            break
    total = polynomial(x * x, terms)
    return total * 0.5 * x if order else total


def bessel_i(x: Tensor, tolerance: float, *, order: int, scaled: bool) -> Tensor:
    """I(x), or if scaled exp(-|x|) I(x)."""
    size = op.Abs(x)
    near = _series(x, order, tolerance)
    far = _FAR[order](op.Reciprocal(size), tolerance)
    if order:
        far = times_sign(far, x)
    if scaled:
        near = near * op.Exp(-size)
    else:
        far = far * op.Exp(size)
    # Unscaled, an infinite x gives inf / inf, which is eager's NaN.
    return op.Where(size > _SERIES_END, far / op.Sqrt(size), near)


def _flattened_k(order: int, inverse: Any) -> Any:
    x = 1 / inverse
    return mp.besselk(order, x) * mp.exp(x) * mp.sqrt(x)


_K_SERIES_END = 1.5
_FAR_K = [Fit(functools.partial(_flattened_k, order), 0, 1 / _K_SERIES_END) for order in (0, 1)]


def bessel_k(x: Tensor, tolerance: float, *, order: int, scaled: bool) -> Tensor:
    """K(x), or if scaled exp(x) K(x). The series is DLMF 10.31.1."""
    terms = [
        float((mp.digamma(k + 1) + mp.digamma(k + 1 + order)) / 2)
        / (4**k * math.factorial(k) * math.factorial(k + order))
        for k in range(13)
    ]
    near = polynomial(x * x, terms) * (x * 0.5 if order else 1)
    near = near - (op.Log(x) - math.log(2)) * _series(x, order, tolerance)
    near = op.Where(op.Equal(x, 0), INF, op.Reciprocal(x) - near if order else near)
    far = _FAR_K[order](op.Reciprocal(x), tolerance) / op.Sqrt(x)
    if scaled:
        return op.Where(x > _K_SERIES_END, far, near * op.Exp(x))
    return op.Where(x > _K_SERIES_END, far * op.Exp(-x), near)
