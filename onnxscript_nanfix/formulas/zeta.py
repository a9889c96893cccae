"""Hurwitz's zeta function and the polygamma functions, in float64."""

from __future__ import annotations

import functools
import math
import sys

from onnxscript_nanfix.formulas.basics import INF, NAN, cast, select
from onnxscript_nanfix.formulas.fitting import mp
from onnxscript_nanfix.formulas.tracing import DOUBLE, Tensor, op

_DIRECT_TERMS, _CORRECTIONS = 10, 9
_LARGEST_ORDER = sys.float_info.max ** (1 / 23)


def _right(s: Tensor, q: Tensor) -> Tensor:
    """For q > 0: some terms, and the rest by the Euler-Maclaurin formula (DLMF 25.11.5)."""
    far = q + _DIRECT_TERMS
    correction = cast(0, DOUBLE)
    for k in range(_CORRECTIONS, 0, -1):
        rising = (s + (2 * k - 1)) / far * (s + 2 * k) / far
        correction = correction * rising + float(mp.bernoulli(2 * k) / mp.factorial(2 * k))
    power = op.Pow(far, -s)
    rest = op.Where(power > 0, power * (correction * s / far + 0.5), 0) + op.Pow(far, 1 - s) / (
        s - 1
    )
    terms = (op.Pow(q + k, -s) for k in reversed(range(_DIRECT_TERMS)))
    return functools.reduce(op.Add, terms, rest)


def zeta(s: Tensor, q: Tensor) -> Tensor:
    """The sum of (q + k)^-s over k >= 0. Left of 0 it has a value only for a whole s."""
    is_left, fraction = q < 0, q - op.Floor(q)
    # The terms below 0, mirrored.
    mirrored = _right(s, op.Floor(q) + 1 - q) - _right(s, 1 - q)
    sign = select(s > op.Floor(s / 2) * 2, -1, 1, DOUBLE)
    result = _right(s, op.Where(is_left, fraction, q)) + op.Where(is_left, mirrored * sign, 0)
    result = op.Where(op.And(is_left, op.Not(op.Equal(s, op.Floor(s)))), NAN, result)
    # Eager's series is 0 times infinity where the sum vanishes and q or its factor s^23 overflows.
    is_lost = op.Or(op.Equal(q, INF), op.And(s > _LARGEST_ORDER, op.Equal(result, 0)))
    result = op.Where(is_lost, NAN, result)
    result = op.Where(op.And(q <= 0, op.Equal(q, op.Floor(q))), INF, result)
    return op.Where(op.Equal(s, 1), INF, op.Where(s < 1, NAN, result))


def polygamma(order: int, x: Tensor) -> Tensor:
    """For an order of 1 or more (DLMF 25.11.12)."""
    return zeta(cast(order + 1, DOUBLE), x) * float((-1) ** (order + 1) * math.factorial(order))
