"""Logarithms and exponentials that neither overflow nor cancel. Operands are float32 or float64."""

from __future__ import annotations

import math

from onnxscript_nanfix.formulas.basics import INF, cast, ints, rounds_once
from onnxscript_nanfix.formulas.fitting import FULL_PRECISION, Fit, mp
from onnxscript_nanfix.formulas.signs import keeping_zero_sign
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, Tensor, op, replaces

# By dtype: the values of exp(x) between which exp(x) - 1 would magnify the error of Exp beyond the
# budget, and expm1(x) / x there.
_EXPM1 = {
    dtype: (ends, tolerance, Fit(lambda x: mp.expm1(x) / x, *map(math.log, ends), around=0))
    for dtype, ends, tolerance in (
        (FLOAT, (0.875, 1.25), 2.0**-25),
        (DOUBLE, (0.5, 2), FULL_PRECISION),
    )
}


@replaces("Exp")
def exp(x: Tensor) -> Tensor:
    return op.Where(op.IsNaN(x), x, op.Exp(x))


def log1p(x: Tensor) -> Tensor:
    """log(1 + x): the log of the rounded sum u, less the rounding error of u over u."""
    # Below -0.5 the sum is exact, and far above 1 its error is nothing beside the log.
    near = op.Clip(x, -0.5, 2.0**20)
    rounded = near + 1
    return keeping_zero_sign(op.Log(x + 1) - (rounded - 1 - near) / rounded, x)


def log1p_of_fraction(x: Tensor) -> Tensor:
    """`log1p` for x in [0, 1], where the correction needs neither the clip nor the division."""
    rounded = x + 1
    return op.Log(rounded) - (rounded - 1 - x)


def expm1(x: Tensor) -> Tensor:
    """exp(x) - 1: a polynomial near 0, plus by how much exp(x) goes beyond that interval.

    Added, the two parts need no selection, which is slow.
    """
    ends, tolerance, fit = _EXPM1[x.dtype]
    near, power = op.Clip(x, *map(math.log, ends)), op.Exp(x)
    beyond = power - op.Clip(power, *ends)
    return keeping_zero_sign(near * fit(near, tolerance) + beyond, x)


def _softplus_tail(x: Tensor) -> Tensor:
    return log1p_of_fraction(op.Exp(-op.Abs(x)))


@replaces("Softplus")
@rounds_once
def softplus(x: Tensor) -> Tensor:
    return op.Clip(x, 0, INF) + _softplus_tail(x)


def log_sigmoid(x: Tensor) -> Tensor:
    return op.Clip(x, -INF, 0) - _softplus_tail(x)


@replaces("Sigmoid")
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


@replaces("LogSoftmax")
@rounds_once
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    shifted = x - op.ReduceMax(x, ints(axis))
    # The maximum's own 1 stays out of the sum, so that a log probability near 0 keeps its digits.
    is_top = cast(op.Equal(shifted, 0), x.dtype)
    others = op.ReduceSum(op.Exp(shifted) - is_top, ints(axis))
    return shifted - log1p(others + (op.ReduceSum(is_top, ints(axis)) - 1))
