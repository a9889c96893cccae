"""Elementwise choices that keep a NaN. A NaN fails every comparison, and so falls through."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnxscript_nanfix.formulas.basics import INF
from onnxscript_nanfix.formulas.tracing import DOUBLE, Tensor, op, replaces, tracer


@replaces("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return op.Not(op.Equal(x, x))


@replaces("IsInf")
def is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return op.Equal(op.Abs(x), INF)
    if detect_negative or detect_positive:
        return op.Equal(x, INF if detect_positive else -INF)
    return x > INF


@replaces("Relu")
def relu(x: Tensor) -> Tensor:
    return op.Where(x < 0, 0, x)


@replaces("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return op.Where(x > alpha, x, 0)


@replaces("Sign")
def sign(x: Tensor) -> Tensor:
    return op.Where(x > 0, 1, op.Where(x < 0, -1, x))


@replaces("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A NaN bound is no bound."""
    # ONNX Runtime has a float64 kernel only from opset 12 on.
    has_kernel = x.dtype != DOUBLE or tracer().opset >= 12
    if has_kernel and not tracer().shows("Clip", "nan", x):
        # A missing bound would be taken for the largest finite value.
        return op.Clip(x, -INF if low is None else low, INF if high is None else high)
    x = x if low is None else op.Where(x < low, low, x)
    return x if high is None else op.Where(x > high, high, x)


def _extremum(beats: Callable[[Tensor, Tensor], Tensor], *operands: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: op.Where(op.Or(beats(a, b), is_nan(a)), a, b), operands)


replaces("Max")(functools.partial(_extremum, op.Greater))
replaces("Min")(functools.partial(_extremum, op.Less))
