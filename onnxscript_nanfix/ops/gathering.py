"""Selecting elements by an index or a mask."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas import scans
from onnxscript_nanfix.formulas.basics import arange, cast, ints, size_of, sliced, vector
from onnxscript_nanfix.formulas.tracing import BOOL, INT64, Tensor, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import at_least_1d, in_rank_of, rank, static_size, unwrapped

GATHER = declare(
    "gather",
    "masked_select, put and nonzero_static don't export, nor does gather with an empty index. "
    "A negative index that eager rejects counts from the end, and one_hot takes any class.",
    Witness("x.masked_select(x > 1)", {"x": [1.0, 2.0, 3.0]}),
    ulp=1,
    cases=(
        *("x.gather(-1, y.argsort(-1))", "x.masked_select(y > 0)"),
        *(
            "F.embedding(y.argsort(-1), x.flatten()[:, None])",
            "x.index_select(-1, y.argmax(-1).flatten())",
        ),
        "F.one_hot((y > 0).long(), 3)",
        "x.put(torch.tensor([0, -1]), y.flatten()[:2], accumulate=True)",
        "x.flatten()[:3].repeat_interleave(torch.tensor([2, 0, 1]), output_size=3)",
        *(
            "x.repeat_interleave(3, -1)",
            "x.repeat_interleave(x.shape[1], 0)",
            "x.repeat_interleave(2)",
        ),
        "torch.nonzero_static(x > y, size=30, fill_value=-2)",
    ),
)


def _flat(x: Tensor) -> Tensor:
    return op.Reshape(x, ints(-1))


@translates(GATHER, "gather")
def aten_gather(self: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if 0 in index.shape:
        return op.Expand(cast(0, self.dtype), op.Shape(index))
    positions = at_least_1d(unwrapped(index, self, dim))
    return in_rank_of(index, op.GatherElements(at_least_1d(self), positions, axis=dim))


@translates(GATHER, "embedding")
def aten_embedding(weight: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return stock("aten::embedding")(weight, unwrapped(indices, weight, 0), *args, **kwargs)


@translates(GATHER, "index_select")
def aten_index_select(self: Tensor, dim: int, index: Tensor) -> Tensor:
    return stock("aten::index_select")(self, dim, unwrapped(index, self, dim))


@translates(GATHER, "one_hot")
def aten_one_hot(self: Tensor, num_classes: Any = -1) -> Tensor:
    """Each class is looked up first, so that the runtime rejects one that is out of range."""
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = op.ReduceMax(self, keepdims=False) + 1
    classes = arange(vector(num_classes))
    classes.shape = ir.Shape([num_classes if isinstance(num_classes, int) else None])
    known = op.Gather(classes, unwrapped(self, classes, 0))
    return cast(op.Equal(op.Unsqueeze(known, ints(-1)), classes), INT64)


@translates(GATHER, "masked_select")
def aten_masked_select(self: Tensor, mask: Tensor) -> Tensor:
    x, mask = op.Expand(self, op.Shape(mask)), op.Expand(mask, op.Shape(self))
    return op.Gather(_flat(x), _flat(op.NonZero(_flat(mask))))


@translates(GATHER, "put")
def aten_put(self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if 0 in index.shape:
        return self
    reduction = "add" if accumulate else "none"
    result = op.ScatterElements(_flat(self), _flat(index), _flat(source), reduction=reduction)
    return op.Reshape(result, op.Shape(self))


@translates(GATHER, "repeat_interleave.Tensor")
def aten_repeat_interleave(repeats: Tensor, output_size: Any = None) -> Tensor:
    """For each element of the result, the index of the element that it repeats."""
    counts = cast(repeats, INT64)
    positions = arange(op.ReduceSum(counts) if output_size is None else vector(output_size))
    ends = op.CumSum(counts, 0)
    return cast(
        scans.search_sorted(ends, positions, static_size(repeats, 0), right=True), repeats.dtype
    )


@translates(GATHER, "repeat_interleave.self_int")
def aten_repeat_interleave_self_int(
    self: Tensor, repeats: Any, dim: int | None = None, output_size: Any = None
) -> Tensor:
    """With every size spelled out, since Reshape can't infer one of an empty tensor."""
    x, axis = (_flat(self), 0) if dim is None else (self, dim % rank(self))
    before, after = op.Shape(x, end=axis), op.Shape(x, start=axis + 1)
    length, times = size_of(x, axis), vector(repeats)
    copies = op.Expand(
        op.Unsqueeze(x, ints(axis + 1)), op.Concat(before, length, times, after, axis=0)
    )
    return op.Reshape(copies, op.Concat(before, length * times, after, axis=0), allowzero=True)


@translates(GATHER, "nonzero_static")
def aten_nonzero_static(self: Tensor, size: Any, fill_value: int = -1) -> Tensor:
    found = op.Transpose(op.NonZero(cast(at_least_1d(self), BOOL)), perm=[1, 0])
    filler = op.Expand(cast(fill_value, INT64), op.Concat(vector(size), size_of(found, 1), axis=0))
    rows = sliced(op.Concat(found, filler, axis=0), 0, 0, vector(size))
    return rows if rank(self) else sliced(rows, 1, 0, 0)
