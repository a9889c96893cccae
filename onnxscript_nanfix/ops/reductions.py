"""Sums, norms and distances."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from onnxscript_nanfix.formulas import whole_numbers
from onnxscript_nanfix.formulas.basics import (
    INF,
    NAN,
    arange,
    cast,
    ints,
    select,
    size_of,
    swapped,
    widened,
)
from onnxscript_nanfix.formulas.tracing import DOUBLE, INT64, Tensor, immune, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, retraces, translates
from onnxscript_nanfix.ops._operands import (
    as_accumulator,
    as_dtype,
    at_least_1d,
    is_float,
    promoted,
    rank,
    reduced_axes,
    static_size,
)

NORM = declare(
    "norm",
    "Infinity norms drop a NaN, keepdim is ignored without dim, and float64 roots lose digits.",
    Witness("torch.linalg.vector_norm(x, keepdim=True)", {"x": [[3.0, 4.0]]}),
    ulp=16,
)


def _norm(x: Tensor, order: float, axes: Sequence[int], keepdim: bool) -> Tensor:
    def reduce(operator: Callable[..., Tensor], terms: Tensor) -> Tensor:
        return operator(terms, ints(*axes), keepdims=keepdim)

    if order == 0:
        return reduce(op.ReduceSum, cast(op.Not(op.Equal(x, 0)), x.dtype))
    if order in (1, 2):
        return reduce(op.ReduceL1 if order == 1 else op.ReduceL2, x)
    if math.isinf(order):
        return reduce(op.ReduceMax if order > 0 else op.ReduceMin, op.Abs(x))
    total = reduce(op.ReduceSum, op.Pow(op.Abs(x), cast(order, x.dtype)))
    return op.Pow(total, cast(1 / order, x.dtype))


@translates(NORM, "linalg_vector_norm")
def aten_linalg_vector_norm(
    self: Tensor,
    ord: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: int | None = None,
) -> Tensor:
    x = at_least_1d(as_dtype(self, dtype))
    result = _norm(widened(x), ord, reduced_axes(x, dim), keepdim and rank(self) > 0)
    return cast(result, x.dtype)


CDIST = declare(
    "cdist",
    "cdist and pdist don't export.",
    Witness("torch.cdist(x, x, p=1)", {"x": [[0.0, 1.0], [3.0, 5.0]]}),
    ulp=16,
)

# Above this many points, eager takes Euclidean distances from a matrix product.
_MANY_POINTS = 25


def _distance(difference: Tensor, p: float) -> Tensor:
    if p == 0:
        return op.ReduceSum(op.Clip(op.Ceil(op.Abs(difference)), 0, 1), ints(-1), keepdims=False)
    return _norm(difference, p, [-1], False)


@translates(CDIST, "_cdist_forward")
def aten__cdist_forward(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    counts = [static_size(x, -2) for x in (x1, x2)]
    many = any(x1.dtype != DOUBLE if n is None else n > _MANY_POINTS for n in counts)
    if p == 2 and (compute_mode == 1 or (not compute_mode and many)):
        # In float64, which leaves the digits that cancel.
        a, b = cast(x1, DOUBLE), swapped(cast(x2, DOUBLE), rank(x2), -2, -1)
        squares = op.ReduceSumSquare(a, ints(-1)) + op.ReduceSumSquare(b, ints(-2))
        return cast(op.Sqrt(op.Clip(squares - op.MatMul(a, b) * 2, 0, INF)), x1.dtype)
    difference = op.Unsqueeze(widened(x1), ints(-2)) - op.Unsqueeze(widened(x2), ints(-3))
    if p == INF:
        # Unlike its norm, eager's cdist passes over a NaN.
        difference = op.Where(op.IsNaN(difference), 0, difference)
    return cast(_distance(difference, p), x1.dtype)


@translates(CDIST, "_pdist_forward")
def aten__pdist_forward(self: Tensor, p: float = 2) -> Tensor:
    points = arange(size_of(self, 0))
    pairs = op.NonZero(op.Unsqueeze(points, ints(1)) < points)
    first, second = (op.Gather(self, op.Gather(pairs, side)) for side in (0, 1))
    return _distance(first - second, p)


SUM_DTYPE = declare(
    "sum_dtype",
    "A sum of millions is off by percents, and a float16 one that is returned becomes float32.",
    Witness("x.prod(0)", {"x": [[1.0, 2.0], [3.0, 4.0]]}, "float16"),
    ulp=16,
    cases=tuple(
        f"F.mse_loss(x * 1.0, y * 1.0, reduction='{how}')" for how in ("mean", "sum", "none")
    ),
)

LONG_SUMS = declare(
    "long_sums",
    "A float32 sum, mean or norm loses last digits, also where it is too short to show it.",
    Witness("x.expand(4_000_000).sum()", {"x": [0.3]}),
    ulp=16,
    exact=True,
)


def _reduce(
    operator: Callable[..., Tensor],
    self: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: int | None = None,
) -> Tensor:
    x = as_accumulator(self, dtype)
    if not (axes := reduced_axes(x, dim)):
        return x
    if is_float(x):
        return operator(x, ints(*axes), keepdims=keepdim)
    terms = cast(x, INT64)
    if operator is _PRODUCT:
        lengths = [static_size(x, axis) for axis in axes]
        return cast(whole_numbers.exact_product(terms, axes, keepdim, lengths), x.dtype)
    add = whole_numbers.plain_sum if self.dtype.bitwidth <= 16 else whole_numbers.exact_sum
    return cast(add(terms, axes, keepdim), x.dtype)


_PRODUCT = op.ReduceProd


aten_sum = translates(SUM_DTYPE, "sum", "sum.dim_IntList")(functools.partial(_reduce, op.ReduceSum))
translates(SUM_DTYPE, "prod", "prod.dim_int")(functools.partial(_reduce, _PRODUCT))


@translates(SUM_DTYPE, "mean", "mean.dim")
def aten_mean(self: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    mean = _reduce(op.ReduceMean, self, dim, *args, **kwargs)
    axes = reduced_axes(self, dim)
    if all(static_size(self, axis) for axis in axes):
        return mean
    # ReduceMean of nothing gives 0.
    with immune("ReduceMin", "digits empty"):
        count = op.ReduceMin(op.Gather(op.Shape(self), ints(*axes)), keepdims=False)
    return mean * select(count > 0, 1, NAN, mean.dtype)


@translates(SUM_DTYPE, "mse_loss")
def aten_mse_loss(self: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    """`reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    a, b = promoted(self, target)
    difference = widened(a) - widened(b)
    loss = squares = difference * difference
    if reduction:
        loss = op.ReduceSum(squares, keepdims=False)
    if reduction == 1:
        loss /= cast(op.Size(squares), loss.dtype)
    return cast(loss, a.dtype)


@translates(SUM_DTYPE, "cumsum")
@translates(LONG_SUMS, "cumsum")
def aten_cumsum(self: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    return stock("aten::cumsum")(self, dim, -1 if dtype is None else dtype)


translates(LONG_SUMS, "sum", "sum.dim_IntList")(aten_sum)
translates(LONG_SUMS, "mean", "mean.dim")(aten_mean)
translates(LONG_SUMS, "linalg_vector_norm")(aten_linalg_vector_norm)
retraces(SUM_DTYPE, "prims::sum")
retraces(LONG_SUMS, "prims::sum")

VARIANCE = declare(
    "variance",
    "var and std give a finite or negative result when the correction leaves no degree of freedom.",
    Witness("x.var(0, correction=3)", {"x": [1.0, 3.0]}),
    ulp=16,
)


def _count(x: Tensor, axes: Tensor) -> Tensor:
    with immune("ReduceProd", "empty"):
        return cast(op.ReduceProd(op.Gather(op.Shape(x), axes), keepdims=False), x.dtype)


def _variance(x: Tensor, axes: Tensor, correction: float | None, keepdim: bool) -> Tensor:
    deviation = x - op.ReduceMean(x, axes)
    freedom = op.Clip(_count(x, axes) - (1 if correction is None else correction), 0, INF)
    return op.ReduceSum(deviation * deviation, axes, keepdims=keepdim) / freedom


@translates(VARIANCE, "prims::var")
@translates(LONG_SUMS, "prims::var")
def prims_var(
    inp: Tensor,
    dims: Sequence[int] | None,
    correction: float | None = 1,
    output_dtype: int | None = None,
) -> Tensor:
    x = at_least_1d(inp)
    return as_dtype(_variance(x, ints(*reduced_axes(x, dims)), correction, False), output_dtype)


@translates(VARIANCE, "var_mean.correction")
def aten_var_mean(
    self: Tensor,
    dim: Sequence[int] | None = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    vector = at_least_1d(self)
    x, dims, keepdim = widened(vector), reduced_axes(vector, dim), keepdim and rank(self) > 0
    axes = ints(*dims)
    mean = op.ReduceSum(x, axes, keepdims=keepdim) / _count(x, axes)
    return cast(_variance(x, axes, correction, keepdim), self.dtype), cast(mean, self.dtype)
