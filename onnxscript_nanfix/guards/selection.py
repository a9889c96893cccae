"""Elementwise choices that keep a NaN. A NaN fails every comparison, and so falls through."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from onnxscript_nanfix.formulas.basics import INF, NAN
from onnxscript_nanfix.formulas.tracing import DOUBLE, Tensor, may_be_nan, number_of, op, tracer
from onnxscript_nanfix.guards._declaration import Witness, X, Y, guard

_ANY = "nan inf finite missing"


@guard("Relu", _ANY, Witness(lambda x: np.maximum(x, 0)), name="relu")
def relu(x: Tensor) -> Tensor:
    return op.Where(x < 0, 0, x)


# An input that is the threshold itself, once both are rounded to its dtype.
_AT_THRESHOLD = Witness(lambda x: np.where(x > 0.31, x, 0), {"alpha": 0.3}, x=[0.3, 0.5])


@guard(
    "ThresholdedRelu",
    f"{_ANY} digits",
    Witness(lambda x: (x > 1).choose([0, x])),
    _AT_THRESHOLD,
    name="thresholded_relu",
)
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return op.Where(x > alpha, x, 0)


@guard("Sign", _ANY, Witness(np.sign), name="sign")
def sign(x: Tensor) -> Tensor:
    return op.Where(x > 0, 1, op.Where(x < 0, -1, x))


def _lacks_kernel(x: Tensor) -> bool:
    return x.dtype == DOUBLE and tracer().opset < 12


def _is_open(x: Tensor, low: Tensor | None = None, high: Tensor | None = None, **_: float) -> bool:
    return low is None or high is None or _lacks_kernel(x)


_OPEN = Witness(lambda x: np.maximum(x, 0.5), inputs=(X, 0.5))
_CLOSED = Witness(lambda x: x.clip(-1, 2), inputs=(X, -1.0, 2.0))
_NAN_BOUND = Witness(lambda x: np.minimum(x, 0.5), inputs=(X, NAN, 0.5), symptom="bound")


@guard("Clip", "inf", _OPEN, _CLOSED, when=_is_open, name="closed_clip")
def closed_clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A missing bound would be taken for the largest finite value."""
    if _lacks_kernel(x):
        return clip(x, low, high)
    return op.Clip(x, -INF if low is None else low, INF if high is None else high)


@guard("Clip", _ANY, name="clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A NaN bound is no bound."""
    x = x if low is None else op.Where(x < low, low, x)
    return x if high is None else op.Where(x > high, high, x)


@guard(
    "Clip",
    "bound",
    _NAN_BOUND,
    when=lambda _, *bounds, **__: any(map(may_be_nan, bounds)),
    name="numbers_as_bounds",
)
def numbers_as_bounds(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    bounds = (
        op.Where(op.IsNaN(bound), end, bound) if may_be_nan(bound) else bound
        for bound, end in ((low, -INF), (high, INF))
    )
    return op.Clip(x, *bounds)


def _extremum(beats: Callable[[Tensor, Tensor], Tensor], *operands: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: op.Where(op.Or(beats(a, b), op.IsNaN(a)), a, b), operands)


def _pairs(right: np.ufunc) -> tuple[Witness, ...]:
    return (
        Witness(right, inputs=(X, Y)),
        Witness(lambda x: right(x, 0.5), inputs=(X, 0.5)),
        Witness(lambda x: right(right(2, x), 0.5), inputs=(2.0, X, 0.5)),
    )


@guard("Max", _ANY, *_pairs(np.maximum), name="maximum")
def maximum(*operands: Tensor) -> Tensor:
    return _extremum(op.Greater, *operands)


@guard("Min", _ANY, *_pairs(np.minimum), name="minimum")
def minimum(*operands: Tensor) -> Tensor:
    return _extremum(op.Less, *operands)


@guard(
    "Mul",
    "zero",
    Witness(lambda x: x * 0, inputs=(X, 0.0), symptom="zero"),
    when=lambda a, b: 0 in (number_of(a), number_of(b)),
    name="times_zero",
)
def times_zero(a: Tensor, b: Tensor) -> Tensor:
    """A compiler may take x * 0 for 0."""
    return op.Where(op.Abs(a if number_of(b) == 0 else b) < INF, a * b, NAN)
