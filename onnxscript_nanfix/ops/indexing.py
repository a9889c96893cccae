"""Diagonals, scatters and embedding bags."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas import scans, signs
from onnxscript_nanfix.formulas.basics import (
    INF,
    NAN,
    arange,
    cast,
    ints,
    padded,
    size_of,
    sliced,
    widened,
)
from onnxscript_nanfix.formulas.tracing import BOOL, DOUBLE, INT64, Number, Tensor, op
from onnxscript_nanfix.ops._binding import stock, untraced
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import (
    at_least_1d,
    comparable,
    in_rank_of,
    is_float,
    rank,
    static_size,
    unwrapped,
)

DIAGONAL = declare(
    "diagonal",
    "diagonal, diag and trace multiply by a 0/1 mask, so a NaN or inf off the diagonal leaks in.",
    Witness("x.diagonal()", {"x": [[1.0, NAN], [INF, 2.0]]}),
    ulp=0,
)


def _flattened_matrices(
    x: Tensor, offset: int, dim1: int, dim2: int
) -> tuple[Tensor, Tensor, list[int]]:
    """x with two axes merged into a last one, the diagonal's positions in it, and the order."""
    pair = [dim1 % rank(x), dim2 % rank(x)]
    order = [axis for axis in range(rank(x)) if axis not in pair] + pair
    moved = op.Transpose(x, perm=order)
    rows, columns = size_of(x, pair[0]), size_of(x, pair[1])
    shape = op.Concat(op.Shape(moved, end=-2), rows * columns, axis=0)
    row, column = max(-offset, 0), max(offset, 0)
    positions = (
        arange(op.Min(rows - row, columns - column)) * (columns + 1) + columns * row + column
    )
    return op.Reshape(moved, shape, allowzero=True), positions, order


@translates(DIAGONAL, "diagonal", "diagonal_copy")
def aten_diagonal(self: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    flat, positions, _ = _flattened_matrices(self, offset, dim1, dim2)
    return op.Gather(flat, positions, axis=-1)


@translates(DIAGONAL, "diagonal_scatter")
def aten_diagonal_scatter(
    self: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    flat, positions, order = _flattened_matrices(self, offset, dim1, dim2)
    index = op.Expand(positions, op.Shape(src))
    flat = op.ScatterElements(flat, index, cast(src, self.dtype), axis=-1)
    moved = op.Reshape(flat, op.Gather(op.Shape(self), ints(*order)), allowzero=True)
    return op.Transpose(moved, perm=[order.index(axis) for axis in range(len(order))])


SCATTER = declare(
    "scatter",
    "scatter_reduce overwrites where it should average, and its extrema drop NaN and infinities.",
    Witness(
        "x.scatter_reduce(0, i, s, 'mean', include_self=False)",
        {"x": [0.0, 0.0], "i": [0, 0, 1], "s": [2.0, 6.0, 5.0]},
    ),
    ulp=16,
)

_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


def _neutral(reduction: str, dtype: ir.DataType) -> Number:
    if reduction in ("add", "mul"):
        return reduction == "mul"
    if dtype.is_floating_point():
        return -INF if reduction == "max" else INF
    return int(dtype.min if reduction == "max" else dtype.max)


def _scatter(
    x: Tensor, dim: int, index: Tensor, updates: Tensor, reduce: str | None, include_self: bool
) -> Tensor:
    """Scatter updates of the index's shape into a tensor of rank 1 or more."""

    def into(data: Tensor, values: Any, reduction: str = "none") -> Tensor:
        if isinstance(values, Number):
            values = op.Expand(cast(values, data.dtype), op.Shape(index))
        return op.ScatterElements(data, index, values, axis=dim, reduction=reduction)

    if reduce is None:
        return into(x, updates)
    reduction, data = _REDUCTIONS[reduce], widened(comparable(x))
    if not include_self:
        data = into(data, _neutral(reduction, data.dtype))
    result = into(data, cast(updates, data.dtype), reduction)
    if reduce == "mean":
        counts = into(op.Expand(cast(include_self, INT64), op.Shape(x)), 1, "add")
        counts = cast(op.Max(counts, 1), data.dtype)
        result = result / counts if is_float(x) else signs.floor_divide(result, counts)
    return cast(result, x.dtype)


@translates(SCATTER, "scatter_reduce.two", "scatter.src", "scatter.value")
@translates(SCATTER, "scatter.reduce", "scatter.value_reduce")
def aten_scatter_reduce(
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if 0 in index.shape:
        return self
    index = at_least_1d(unwrapped(index, self, dim))
    if isinstance(src, Number) or rank(src) == 0:
        updates = op.Expand(cast(src, self.dtype), op.Shape(index))
    elif src.shape == index.shape:
        updates = src
    else:
        # Eager reads the corner of src that the index covers.
        updates = op.Slice(src, ints(*[0] * rank(src)), op.Shape(index))
    return in_rank_of(self, _scatter(at_least_1d(self), dim, index, updates, reduce, include_self))


@translates(SCATTER, "scatter_add")
def aten_scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return aten_scatter_reduce(self, dim, index, src, "sum")


@translates(SCATTER, "index_reduce")
def aten_index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    source = at_least_1d(source)
    along_dim = [-1 if axis == dim % rank(source) else 1 for axis in range(rank(source))]
    index = op.Expand(op.Reshape(unwrapped(index, self, dim), ints(*along_dim)), op.Shape(source))
    return in_rank_of(self, _scatter(at_least_1d(self), dim, index, source, reduce, include_self))


def _coordinates(index: Tensor | None) -> list[Tensor | None]:
    """A mask as the positions of its true elements, one vector for each of its axes."""
    if index is None or index.dtype not in (BOOL, ir.DataType.UINT8):
        return [index]
    found = op.NonZero(cast(index, BOOL))
    vectors: list[Any] = [op.Gather(found, cast(axis, INT64)) for axis in range(rank(index))]
    for each in vectors:
        each.shape = ir.Shape([None])
    return vectors


@translates(SCATTER, "index_put", "_unsafe_index_put")
def aten_index_put(
    self: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    put = stock("aten::index_put")
    given = [x for x in indices if x is not None]
    dtypes = [x.dtype for x in given]
    may_be_empty = len(given) > 1 and any(0 in x.shape or not x.shape.is_static() for x in given)
    is_one_mask = len(indices) == 1 and dtypes == [BOOL]
    if is_one_mask or (set(dtypes) <= {INT64} and not may_be_empty):
        return put(self, indices, values, accumulate)
    found = [each for index in indices for each in _coordinates(index)]
    # The stock function broadcasts them by their largest size, which an empty one doesn't have.
    present = [each for each in found if each is not None]
    zeros = functools.reduce(op.Add, [cast(each, INT64) * 0 for each in present])
    shape = ir.Shape([f"index_{axis}" for axis in range(max(map(rank, present)))])
    spread = [None if each is None else cast(each, INT64) + zeros for each in found]
    for each in filter(None, spread):
        each.shape = shape
    result = put(self, spread, values, accumulate)
    for each in filter(None, spread):
        each.shape = ir.Shape([None] * len(shape))
    return result


SEGMENTS = declare(
    "segment_reduce",
    "segment_reduce doesn't export.",
    Witness("torch.segment_reduce(x, 'mean', lengths=n)", {"x": [1.0, 2.0, 6.0], "n": [1, 0, 2]}),
    ulp=16,
    cases=(
        "torch.segment_reduce(x[0, :4], 'max', lengths=torch.tensor([1, 0, 3]))",
        "torch.segment_reduce(x[0], 'mean', offsets=torch.tensor([1, 2, 4]), initial=2)",
    ),
)


@translates(SEGMENTS, "segment_reduce")
def aten_segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Any = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Number | None = None,
) -> Tensor:
    axis, x = axis % rank(data), widened(data)
    bounds = cast(offsets if lengths is None else lengths, INT64)
    if lengths is not None:
        bounds = op.CumSum(padded(bounds, axis, 1, 0), cast(axis, INT64))

    def along(values: Tensor) -> Tensor:
        later = range(axis + 1, rank(data))
        return op.Unsqueeze(values, ints(*later)) if later else values

    # A position's place is the number of bounds up to it. The first and the last place are dropped.
    zeros = op.Expand(ints(0), op.Concat(op.Shape(x, end=axis), size_of(x, axis) + 1, axis=0))
    starts = op.ScatterElements(zeros, bounds, bounds * 0 + 1, axis=axis, reduction="add")
    places = op.Expand(
        along(sliced(op.CumSum(starts, cast(axis, INT64)), axis, 0, -1)), op.Shape(x)
    )
    name = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    first = cast(_neutral(_REDUCTIONS[name], x.dtype) if initial is None else initial, x.dtype)
    shape = (op.Shape(x, end=axis), size_of(bounds, axis) + 1, op.Shape(x, start=axis + 1))
    result = _scatter(op.Expand(first, op.Concat(*shape, axis=0)), axis, places, x, name, True)
    result = sliced(result, axis, 1, -1)
    if reduce == "mean":
        counts = sliced(bounds, axis, 1) - sliced(bounds, axis, 0, -1)
        result = result / along(cast(counts if initial is None else op.Max(counts, 1), x.dtype))
    return cast(result, data.dtype)


EMBEDDING_BAG = declare(
    "embedding_bag",
    "A float64 embedding_bag sums in float32, and a NaN in its maximum is left to the runtime.",
    Witness("F.embedding_bag(i, w)", {"i": [[0, 1]], "w": [[0.1], [0.2]]}, "float64"),
    ulp=16,
)


_MAX = 2


def _bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    indices, starts = cast(indices, INT64), cast(offsets, INT64)
    count = size_of(starts, 0) - int(include_last_offset)
    bags = (
        scans.search_sorted(
            starts, arange(size_of(indices, 0)), static_size(offsets, 0), right=True
        )
        - 1
    )
    if padding_idx is not None:
        # Padding goes to one more bag, which is dropped.
        bags = op.Where(op.Equal(indices, padding_idx), count, bags)
    rows = op.Gather(weight, indices)
    if per_sample_weights is not None:
        rows = rows * op.Unsqueeze(per_sample_weights, ints(1))
    if mode == _MAX:
        # Eager compares each row with the bag's first, and so passes over a later NaN.
        positions = arange(size_of(indices, 0))
        firsts = _scatter(arange(count + 1), 0, bags, positions, "amin", False)
        is_later = op.Unsqueeze(positions > op.Gather(firsts, bags), ints(1))
        rows = op.Where(op.And(is_later, op.IsNaN(rows)), -INF, rows)
    empty = op.Expand(cast(0, weight.dtype), op.Concat(count + 1, size_of(weight, 1), axis=0))
    index = op.Expand(op.Unsqueeze(bags, ints(1)), op.Shape(rows))
    return sliced(_scatter(empty, 0, index, rows, ("sum", "mean", "amax")[mode], False), 0, 0, -1)


def aten_embedding_bag(
    overload: str, weight: Tensor, indices: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    args = (unwrapped(indices, weight, 0), *args)
    output, *others = untraced(stock(f"aten::{overload}"), weight, *args, **kwargs)
    mode = args[3] if len(args) > 3 else kwargs.get("mode")
    is_right = weight.dtype != DOUBLE and mode != _MAX
    return (output if is_right else _bags(weight, *args, **kwargs)), *others


for _overload in ("embedding_bag", "embedding_bag.padding_idx", "_embedding_bag_forward_only"):
    translates(EMBEDDING_BAG, _overload)(functools.partial(aten_embedding_bag, _overload))
