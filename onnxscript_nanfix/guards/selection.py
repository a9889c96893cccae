"""Elementwise choices that keep a NaN. A NaN fails every comparison, and so falls through."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from onnxscript_nanfix.formulas.basics import INF, NAN, widened
from onnxscript_nanfix.formulas.tracing import DOUBLE, Tensor, number_of, op, tracer
from onnxscript_nanfix.guards._declaration import Witness, X, guard


@guard("IsNaN", "missing", Witness(np.isnan))
def is_nan(x: Tensor) -> Tensor:
    return op.Not(op.Equal(x, x))


@guard("IsInf", "inf", Witness(np.isposinf, {"detect_negative": 0}), Witness(np.isinf))
def is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return op.Equal(op.Abs(x), INF)
    if detect_negative or detect_positive:
        return op.Equal(x, INF if detect_positive else -INF)
    return x > INF


@guard("Relu", "nan", Witness(lambda x: np.maximum(x, 0)))
def relu(x: Tensor) -> Tensor:
    return op.Where(x < 0, 0, x)


# An input that is the threshold itself, once both are rounded to its dtype.
_AT_THRESHOLD = Witness(lambda x: np.where(x > 0.31, x, 0), {"alpha": 0.3}, x=[0.3, 0.5])


@guard(
    "ThresholdedRelu",
    "nan digits missing",
    Witness(lambda x: (x > 1).choose([0, x])),
    _AT_THRESHOLD,
)
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return op.Where(x > alpha, x, 0)


@guard("Sign", "nan", Witness(np.sign))
def sign(x: Tensor) -> Tensor:
    return op.Where(x > 0, 1, op.Where(x < 0, -1, x))


def _lacks_kernel(x: Tensor) -> bool:
    return x.dtype == DOUBLE and tracer().opset < 12


def _is_open(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> bool:
    return low is None or high is None or _lacks_kernel(x)


@guard("Clip", "inf", Witness(lambda x: np.maximum(x, 0.5), inputs=(X, 0.5)), when=_is_open)
def closed_clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A missing bound would be taken for the largest finite value."""
    if _lacks_kernel(x):
        return clip(x, low, high)
    return op.Clip(x, -INF if low is None else low, INF if high is None else high)


@guard("Clip", "nan inf", Witness(lambda x: np.minimum(x, 0.5), inputs=(X, NAN, 0.5)))
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A NaN bound is no bound."""
    x = x if low is None else op.Where(x < low, low, x)
    return x if high is None else op.Where(x > high, high, x)


def _extremum(beats: Callable[[Tensor, Tensor], Tensor], *operands: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: op.Where(op.Or(beats(a, b), is_nan(a)), a, b), operands)


@guard("Max", "nan", Witness(lambda x: np.maximum(x, 0.5), inputs=(X, 0.5)))
def maximum(*operands: Tensor) -> Tensor:
    return _extremum(op.Greater, *operands)


@guard("Min", "nan", Witness(lambda x: np.minimum(x, 0.5), inputs=(X, 2.0, 0.5)))
def minimum(*operands: Tensor) -> Tensor:
    return _extremum(op.Less, *operands)


@guard(
    "Mul",
    "nan",
    Witness(lambda x: x * 0, inputs=(X, 0.0)),
    when=lambda a, b: 0 in (number_of(a), number_of(b)),
)
def times_zero(a: Tensor, b: Tensor) -> Tensor:
    """A compiler may take x * 0 for 0."""
    return op.Where(op.Abs(a if number_of(b) == 0 else b) < INF, a * b, NAN)


@guard("Where", "digits", Witness(lambda x: x, inputs=([True], X, X), x=[-0.0]))
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    chosen = op.Where(condition, a, b)
    inverse = op.Where(condition, op.Reciprocal(widened(a)), op.Reciprocal(widened(b)))
    is_negative_zero = op.And(op.Equal(chosen, 0), inverse < 0)
    # Only the false branch keeps -0.0. Not(...) in place of Xor would be optimized into a swap.
    return op.Where(op.Xor(is_negative_zero, True), chosen, -0.0)
