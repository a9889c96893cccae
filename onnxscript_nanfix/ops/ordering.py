"""Sorting, order statistics and searching."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas import scans
from onnxscript_nanfix.formulas.basics import (
    ANY_TIES,
    INF,
    NAN,
    arange,
    cast,
    ints,
    size_of,
    sliced,
    vector,
)
from onnxscript_nanfix.formulas.tracing import INT64, Number, Tensor, immune, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import (
    at_least_1d,
    comparable,
    in_rank_of,
    is_float,
    promoted,
    rank,
    static_size,
)

SORT = declare(
    "sort",
    "A stable sort, kthvalue, median, nanmedian and mode don't export.",
    Witness("x.nanmedian(0)", {"x": [[NAN, 1.0], [3.0, 5.0], [2.0, 4.0]]}),
    ulp=0,
    cases=("x.topk(1, -1, False).values", "x.topk(0)", "x.sign().mode().values"),
)


def _none_of(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """No value and no index, which TopK can't be asked for."""
    values = sliced(x, dim, 0, 0)
    return values, op.Expand(cast(0, INT64), op.Shape(values))


def in_order(x: Tensor, dim: int, *, descending: bool = False) -> tuple[Tensor, Tensor]:
    if static_size(x, dim) == 0:
        return _none_of(x, dim)
    # TopK is stable by its specification, and takes NaN for the largest value.
    values, indices = op.TopK(comparable(x), size_of(x, dim), axis=dim, largest=descending)
    return cast(values, x.dtype), indices


def flattened(x: Tensor) -> Tensor:
    flat = op.Reshape(x, ints(-1))
    flat.shape = ir.Shape([math.prod(x.shape) if x.shape.is_static() else None])
    return flat


@translates(SORT, "sort", "sort.stable")
def aten_sort(
    self: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, ...]:
    pair = in_order(at_least_1d(self), dim, descending=descending)
    return tuple(in_rank_of(self, each) for each in pair)


@translates(SORT, "topk")
def aten_topk(
    self: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    if not rank(self):
        k = 1  # Eager gives the element even for a k of 0.
    if isinstance(k, int) and k == 0:
        return _none_of(self, dim)
    x = comparable(at_least_1d(self))
    # Eager leaves the order of ties open here.
    with immune("TopK", ANY_TIES):
        values, indices = op.TopK(x, vector(k), axis=dim, largest=largest, sorted=sorted)
    return in_rank_of(self, cast(values, self.dtype)), in_rank_of(self, indices)


def _order_statistic(x: Tensor, dim: int, keepdim: bool, position: Tensor) -> tuple[Tensor, ...]:
    """The value and index at a position in sorted order, which may differ from row to row."""
    pair = in_order(at_least_1d(x), dim)
    position = op.Expand(position, op.Shape(sliced(pair[1], dim, 0, 1)))
    picked = [op.GatherElements(each, position, axis=dim) for each in pair]
    return tuple(each if keepdim and rank(x) else op.Squeeze(each, ints(dim)) for each in picked)


@translates(SORT, "mode")
def aten_mode(self: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    """The smallest of the most frequent values, and the last place where it stands."""
    x = at_least_1d(self)
    axis, ordered = dim % rank(x), comparable(in_order(x, dim)[0])
    positions = op.Reshape(arange(size_of(x, axis)), ints(-1, *[1] * (rank(x) - 1 - axis)))
    previous = op.Concat(sliced(ordered, axis, 0, 1), sliced(ordered, axis, 0, -1), axis=axis)
    starts = op.Where(op.Equal(ordered, previous), 0, positions)
    run = positions - scans.scan(op.Max, starts, axis, static_size(x, axis))
    return _order_statistic(self, dim, keepdim, op.ArgMax(run, axis=axis))


def _count_of_numbers(x: Tensor, dim: int) -> Tensor:
    x = at_least_1d(x)
    return op.ReduceSum(cast(op.Equal(x, x), INT64), ints(dim))


@translates(SORT, "kthvalue")
def aten_kthvalue(
    self: Tensor, k: Tensor | int, dim: int = -1, keepdim: bool = False
) -> tuple[Tensor, ...]:
    return _order_statistic(self, dim, keepdim, cast(k, INT64) - 1)


@translates(SORT, "median.dim")
def aten_median_dim(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    numbers = _count_of_numbers(self, dim)
    # The first NaN stands right after the numbers.
    has_nan = numbers < size_of(at_least_1d(self), dim)
    return _order_statistic(self, dim, keepdim, op.Where(has_nan, numbers, (numbers - 1) / 2))


@translates(SORT, "nanmedian.dim")
def aten_nanmedian_dim(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    numbers = _count_of_numbers(self, dim)
    count = op.Where(numbers > 0, numbers, size_of(at_least_1d(self), dim))
    return _order_statistic(self, dim, keepdim, (count - 1) / 2)


def _flat_with_a_nan_if_empty(x: Tensor) -> Tensor:
    flat = flattened(x)
    if not is_float(x):
        return flat
    filler = op.Expand(cast(NAN, x.dtype), cast(op.Equal(op.Shape(flat), 0), INT64))
    flat = op.Concat(flat, filler, axis=0)
    flat.shape = ir.Shape([None])
    return flat


@translates(SORT, "median")
def aten_median(self: Tensor) -> Tensor:
    return aten_median_dim(_flat_with_a_nan_if_empty(self), 0)[0]


@translates(SORT, "nanmedian")
def aten_nanmedian(self: Tensor) -> Tensor:
    return aten_nanmedian_dim(_flat_with_a_nan_if_empty(self), 0)[0]


SEARCH = declare(
    "search",
    "searchsorted and isin don't export.",
    Witness("torch.searchsorted(x, y)", {"x": [1.0, 3.0, 5.0], "y": [NAN, 3.0, 4.0, -INF]}),
    ulp=0,
)


@translates(SEARCH, "searchsorted.Tensor", "searchsorted.Scalar")
def aten_searchsorted(
    sorted_sequence: Tensor,
    self: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    rows, values = map(comparable, promoted(sorted_sequence, self))
    length = static_size(rows, -1)
    queries = flattened(values) if rank(rows) == 1 else values
    if sorter is not None:
        rows = op.GatherElements(rows, sorter, axis=-1)
    found = scans.search_sorted(rows, queries, length, right=right or side == "right")
    found = op.Reshape(found, op.Shape(values), allowzero=True)
    return cast(found, ir.DataType.INT32 if out_int32 else INT64)


@translates(SEARCH, "bucketize.Tensor", "bucketize.Scalar")
def aten_bucketize(self: Tensor | Number, boundaries: Tensor, **options: Any) -> Tensor:
    return aten_searchsorted(boundaries, self, **options)


@translates(SEARCH, "isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def aten_isin(
    elements: Tensor | Number,
    test_elements: Tensor | Number,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> Tensor:
    values, tests = map(comparable, promoted(elements, test_elements))
    tests, queries = flattened(tests), flattened(values)
    ordered = in_order(tests, 0)[0]
    # The NaNs at the end would lead the search astray.
    keys = op.Where(op.IsNaN(ordered), INF, ordered) if is_float(tests) else ordered
    found = scans.search_sorted(keys, queries, static_size(tests, 0), right=False)
    nearest = op.Gather(op.Pad(ordered, [0, 1]), found)
    is_in = op.And(found < op.Shape(tests), op.Equal(nearest, queries))
    return op.Reshape(op.Not(is_in) if invert else is_in, op.Shape(values), allowzero=True)
