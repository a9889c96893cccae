"""Logarithms and exponentials that neither overflow nor cancel. Operands are float32 or float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from onnxscript_nanfix.formulas.basics import INF, cast, ints, rounds_once
from onnxscript_nanfix.formulas.fitting import FULL_PRECISION, Fit, mp
from onnxscript_nanfix.formulas.shortcuts import or_shorter
from onnxscript_nanfix.formulas.signs import keeping_zero_sign
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, Tensor, immune, op
from onnxscript_nanfix.graphs.intervals import Range

# By dtype: the values of exp(x) between which exp(x) - 1 would magnify the error of Exp beyond the
# budget.
_EXPM1_ENDS = {FLOAT: (0.875, 1.25), DOUBLE: (0.5, 2)}
_TOLERANCE = {FLOAT: 2.0**-25, DOUBLE: FULL_PRECISION}
# R(z) in 2 atanh(s) = 2s + s z R(z), for z = s^2.
_ATANH_REMAINDER = Fit(
    lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, 0, 1 / 9, around=0
)
# Just below log(2). It has so few bits that taking it from a larger logarithm is exact.
_SERIES_END = 11 / 16


@functools.cache
def _expm1_over_x(low: float, high: float) -> Fit:
    return Fit(lambda x: mp.expm1(x) / x, low, high, around=0)


def log1p(x: Tensor) -> Tensor:
    """log(1 + x): the log of the rounded sum u, less the rounding error of u over u."""
    # Below -0.5 the sum is exact, and far above 1 its error is nothing beside the log.
    near = op.Clip(x, -0.5, 2.0**20)
    rounded = near + 1
    result = keeping_zero_sign(op.Log(x + 1) - (rounded - 1 - near) / rounded, x)
    return or_shorter(result, _short_log1p, x)


def _short_log1p(x: Range) -> Callable[[Tensor], Tensor] | None:
    return (lambda x: op.Log(x + 1)) if x.at_least(1) or x.at_most(-0.5) else None


def log1p_of_fraction(x: Tensor) -> Tensor:
    """`log1p` for x in [0, 1], where the correction needs neither the clip nor the division."""
    rounded = x + 1
    return op.Log(rounded) - (rounded - 1 - x)


def log1p_series(x: Tensor) -> Tensor:
    """`log1p` of a float32 in [-0.5, 1], without Log and its error.

    log(1 + x) = 2 atanh(s) for s = x / (2 + x), and 2s = x - sx, so all that is rounded is small
    beside x. The arrangement is that of fdlibm's e_log.c.
    """
    s = x / (x + 2)
    square = s * s
    # The remainder is at most 1/27 of the result.
    return x - s * (x - square * _ATANH_REMAINDER(square, _TOLERANCE[FLOAT] * 27))


def _refined(x: Tensor, excess: Tensor) -> Tensor:
    """log(x) for x = 1 + excess, for use in a product: near 1, float32 Log errs by 3.5 ULP or more.

    The series up to its ends, plus by how much Log goes beyond them, needs no selection.
    """
    with immune("Log", "digits"):
        log = op.Log(x)
    beyond = log - op.Clip(log, -_SERIES_END, _SERIES_END)
    near = op.Clip(excess, math.expm1(-_SERIES_END), math.expm1(_SERIES_END))
    return keeping_zero_sign(log1p_series(near) + beyond, excess)


def refined_log(x: Tensor) -> Tensor:
    return _refined(x, x - 1) if x.dtype == FLOAT else op.Log(x)


def refined_log1p(x: Tensor) -> Tensor:
    return _refined(x + 1, x) if x.dtype == FLOAT else log1p(x)


def _expm1(x: Tensor, ends: tuple[float, float]) -> Tensor:
    """A polynomial while exp(x) is between the ends, plus by how much exp(x) goes beyond them.

    Added, the two parts need no selection, which is slow.
    """
    low, high = map(math.log, ends)
    near, power = op.Clip(x, low, high), op.Exp(x)
    beyond = power - op.Clip(power, *ends)
    return near * _expm1_over_x(low, high)(near, _TOLERANCE[x.dtype]) + beyond


def expm1(x: Tensor) -> Tensor:
    ends = _EXPM1_ENDS[x.dtype]

    def choose(known: Range) -> Callable[[Tensor], Tensor] | None:
        is_far = known.at_most(math.log(ends[0])) or known.at_least(math.log(ends[1]))
        return (lambda x: op.Exp(x) - 1) if is_far else None

    return or_shorter(keeping_zero_sign(_expm1(x, ends), x), choose, x)


def left_expm1(x: Tensor) -> Tensor:
    """`expm1` with digits to spare for x <= 0."""
    return keeping_zero_sign(_expm1(x, (0.5, 1)), x)


def _softplus_tail(x: Tensor) -> Tensor:
    power = op.Exp(-op.Abs(x))
    # The errors of Exp and Log together would be over the budget in float32.
    return log1p_series(power) if x.dtype == FLOAT else log1p_of_fraction(power)


@rounds_once
def softplus(x: Tensor) -> Tensor:
    return op.Clip(x, 0, INF) + _softplus_tail(x)


def log_sigmoid(x: Tensor) -> Tensor:
    return op.Clip(x, -INF, 0) - _softplus_tail(x)


@rounds_once
def sigmoid(x: Tensor) -> Tensor:
    return op.Reciprocal(op.Exp(-x) + 1)


def logaddexp(a: Tensor, b: Tensor, *, binary: bool = False) -> Tensor:
    """log(exp(a) + exp(b)), or with `binary` the same in base 2."""
    larger, smaller = op.Max(a, b), op.Min(a, b)
    # Clipped on the sides where two equal infinities would give inf - inf.
    limit = float(a.dtype.max)
    gap = op.Clip(smaller, -INF, limit) - op.Clip(larger, -limit, INF)
    if binary:
        return larger + log1p_of_fraction(op.Pow(cast(2, a.dtype), gap)) / math.log(2)
    return larger + log1p_of_fraction(op.Exp(gap))


def log_to_base(x: Tensor, base: int) -> Tensor:
    """The logarithm to a base, exact at its powers: floor(log2(8)) must be 3."""
    result = op.Log(cast(x, DOUBLE)) / math.log(base)
    if x.dtype != DOUBLE:
        return cast(result, x.dtype)
    whole = op.Round(result)
    # In the subnormal range, a power of 10 is too coarse to be told from its neighbours.
    is_power = op.And(
        op.Equal(op.Pow(cast(base, DOUBLE), whole), x), op.Abs(result - whole) < 1e-12
    )
    return op.Where(is_power, whole, result)


@rounds_once
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    # A row of -inf gives NaN with any maximum.
    with immune("ReduceMax", "inf"):
        shifted = x - op.ReduceMax(x, ints(axis))
    # The maximum's own 1 stays out of the sum, so that a log probability near 0 keeps its digits.
    is_top = cast(op.Equal(shifted, 0), x.dtype)
    others = op.ReduceSum(op.Exp(shifted) - is_top, ints(axis))
    return shifted - log1p(others + (op.ReduceSum(is_top, ints(axis)) - 1))
