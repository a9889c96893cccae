"""Sorting, order statistics and searching."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas import scans
from onnxscript_nanfix.formulas.basics import INF, NAN, cast, ints, size_of, sliced
from onnxscript_nanfix.formulas.tracing import BOOL, INT64, Number, Tensor, op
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
    "A stable sort, kthvalue, median and nanmedian don't export.",
    Witness("x.nanmedian(0)", {"x": [[NAN, 1.0], [3.0, 5.0], [2.0, 4.0]]}),
    ulp=0,
)


def _sorted(x: Tensor, dim: int, *, descending: bool = False) -> tuple[Tensor, Tensor]:
    # TopK is stable by its specification, and takes NaN for the largest value.
    values, indices = op.TopK(comparable(x), size_of(x, dim), axis=dim, largest=descending)
    return cast(values, x.dtype), indices


def _flat(x: Tensor) -> Tensor:
    flat = op.Reshape(x, ints(-1))
    flat.shape = ir.Shape([math.prod(x.shape) if x.shape.is_static() else None])
    return flat


@translates(SORT, "sort", "sort.stable")
def aten_sort(
    self: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, ...]:
    pair = _sorted(at_least_1d(self), dim, descending=descending)
    return tuple(in_rank_of(self, each) for each in pair)


def _order_statistic(x: Tensor, dim: int, keepdim: bool, position: Tensor) -> tuple[Tensor, ...]:
    """The value and index at a position in sorted order, which may differ from row to row."""
    pair = _sorted(at_least_1d(x), dim)
    position = op.Expand(position, op.Shape(sliced(pair[1], dim, 0, 1)))
    picked = [op.GatherElements(each, position, axis=dim) for each in pair]
    return tuple(each if keepdim and rank(x) else op.Squeeze(each, ints(dim)) for each in picked)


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
    flat = _flat(x)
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
    queries = _flat(values) if rank(rows) == 1 else values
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
    tests, queries = _flat(tests), _flat(values)
    ordered = _sorted(tests, 0)[0]
    # The NaNs at the end would lead the search astray.
    keys = op.Where(op.IsNaN(ordered), INF, ordered) if is_float(tests) else ordered
    found = scans.search_sorted(keys, queries, static_size(tests, 0), right=False)
    nearest = op.Gather(op.Pad(ordered, [0, 1]), found)
    is_in = op.And(found < op.Shape(tests), op.Equal(nearest, queries))
    return op.Reshape(op.Not(is_in) if invert else is_in, op.Shape(values), allowzero=True)


UNIQUE = declare(
    "unique",
    "unique loses values next to a NaN, and nonzero fails in float64 and on a 0-d tensor.",
    Witness("torch.unique(x)", {"x": [NAN, 2.0, 1.0, NAN, 2.0]}),
    ulp=0,
)


@translates(UNIQUE, "_unique2")
def aten__unique2(
    self: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    ordered, order = _sorted(_flat(self), 0)
    # No NaN equals its neighbour, so each stays, as in eager.
    repeats = op.Equal(sliced(ordered, 0, 1), sliced(ordered, 0, 0, -1))
    is_first = sliced(op.Not(op.Pad(repeats, [1, 0])), 0, 0, op.Shape(order))
    starts = op.Squeeze(op.NonZero(is_first), ints(0))
    groups = op.CumSum(cast(is_first, INT64), 0) - 1
    inverse = op.Reshape(op.ScatterElements(groups, order, groups), op.Shape(self), allowzero=True)
    counts = sliced(op.Concat(starts, op.Shape(order), axis=0), 0, 1) - starts
    return (
        op.Gather(ordered, starts),
        inverse if return_inverse else ints(),
        counts if return_counts else ints(),
    )


@translates(UNIQUE, "_unique")
def aten__unique(
    self: Tensor, sorted: bool = True, return_inverse: bool = False
) -> tuple[Tensor, ...]:
    return aten__unique2(self, sorted, return_inverse)[:2]


@translates(UNIQUE, "nonzero")
def aten_nonzero(self: Tensor) -> Tensor:
    positions = op.Transpose(op.NonZero(cast(at_least_1d(self), BOOL)), perm=[1, 0])
    return positions if rank(self) else sliced(positions, 1, 0, 0)
