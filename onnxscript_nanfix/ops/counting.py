"""Histograms."""

from __future__ import annotations

import math
from typing import Any

from onnxscript_nanfix.formulas.basics import (
    INF,
    NAN,
    cast,
    ints,
    rounded_to,
    sliced,
    vector,
    widened,
)
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, INT64, Number, Tensor, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates

HISTC = declare(
    "histc",
    "histc puts values on an edge into the wrong bin, and needs memory for bins times elements.",
    Witness("x.histc(10, -1, 1)", {"x": [-0.8, -0.6]}),
    ulp=0,
    cases=("x.histc(7, -2, 3)", "x.histc(5)", "x.round().histc(4, 1, 1)"),
)


def _range_of(x: Tensor) -> tuple[Tensor, Tensor]:
    """That of the data, widened by 1 on each side if all elements are equal, or there is none."""
    is_empty = op.Equal(op.Shape(x), 0)
    x = op.Concat(x, op.Expand(cast(0, x.dtype), cast(is_empty, INT64)), axis=0)
    low, high = op.ReduceMin(x, keepdims=False), op.ReduceMax(x, keepdims=False)
    margin = cast(op.Equal(low, high), x.dtype)
    return low - margin, high + margin


@translates(HISTC, "histc")
def aten_histc(self: Tensor, bins: Any = 100, min: Number = 0, max: Number = 0) -> Tensor:
    def rounded(value: Tensor) -> Tensor:
        return rounded_to(value, self.dtype)

    x, count = op.Reshape(widened(self), ints(-1)), vector(bins)
    if min == max:
        low, high = _range_of(x)
    else:
        low, high = (widened(cast(end, self.dtype)) for end in (min, max))
    # Eager's own steps, each rounded as it is there, since they decide where an edge falls.
    scaled = rounded(rounded(x - low) * rounded(cast(count, x.dtype)))
    place = rounded(scaled / rounded(high - low))
    is_counted = op.And(op.And(x >= low, x <= high), place < INF)
    last = op.Min(cast(op.Where(is_counted, place, 0), INT64), count - 1)
    # What is not counted goes to one more bin, which is dropped.
    index = op.Where(is_counted, last, count)
    zeros, ones = op.Expand(ints(0), count + 1), op.Expand(ints(1), op.Shape(index))
    counts = cast(
        sliced(op.ScatterElements(zeros, index, ones, reduction="add"), 0, 0, -1), x.dtype
    )
    if min == max or not math.isfinite(max - min):
        # Eager raises on a range that is not finite.
        counts = op.Where(op.And(op.Abs(low) < INF, op.Abs(high) < INF), counts, NAN)
    return cast(counts, self.dtype)


BINCOUNT = declare(
    "bincount",
    "bincount fails with weights or minlength.",
    Witness("i.bincount(w, 4)", {"i": [2, 0, 2], "w": [0.5, 1.0, 2.0]}),
    ulp=4,
    cases=(
        "x.long().abs().flatten().bincount()",
        "(x > 0).long().flatten().bincount(y.round().flatten(), 3).double()",
    ),
)


@translates(BINCOUNT, "bincount")
def aten_bincount(self: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    index = cast(self, INT64)
    count = op.ReduceMax(op.Concat(index + 1, vector(minlength), axis=0))
    if weights is None:
        return op.ScatterElements(
            op.Expand(ints(0), count), index, op.Expand(ints(1), op.Shape(index)), reduction="add"
        )
    zeros = op.Expand(cast(0, DOUBLE), count)
    sums = op.ScatterElements(zeros, index, cast(weights, DOUBLE), reduction="add")
    return cast(sums, FLOAT) if weights.dtype == FLOAT else sums
