"""Running products and extrema."""

from __future__ import annotations

from collections.abc import Callable

from onnxscript_nanfix.formulas import scans
from onnxscript_nanfix.formulas.basics import NAN, arange, cast, ints, size_of
from onnxscript_nanfix.formulas.tracing import INT64, Tensor, constant, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import as_accumulator, comparable, is_float, rank, static_size

CUMULATIVE = declare(
    "cumulative",
    "cumprod, cummax and cummin don't export.",
    Witness("x.cummax(0)", {"x": [1.0, 3.0, 2.0, 3.0, NAN, 5.0]}),
    ulp=16,
)


@translates(CUMULATIVE, "cumprod")
def aten_cumprod(self: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    x = as_accumulator(self, dtype)
    if rank(x) == 0:
        return x
    if not is_float(x):
        return scans.scan(op.Mul, x, dim, static_size(x, dim))
    return scans.cumulative_product(x, dim, static_size(x, dim))


def _running(extremum: Callable[..., Tensor], x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if rank(x) == 0:
        return x, constant(0, INT64)
    axis, length, keys = dim % rank(x), static_size(x, dim), comparable(x)
    values = scans.scan(extremum, keys, axis, length)
    # The index is that of the latest element that equals the running value or is NaN.
    sets_record = op.Or(op.Equal(keys, values), op.Not(op.Equal(keys, keys)))
    positions = arange(size_of(x, axis))
    if after := rank(x) - 1 - axis:
        positions = op.Unsqueeze(positions, ints(*range(-after, 0)))
    indices = scans.scan(op.Max, op.Where(sets_record, positions, 0), axis, length)
    return cast(values, x.dtype), indices


@translates(CUMULATIVE, "cummax")
def aten_cummax(self: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running(op.Max, self, dim)


@translates(CUMULATIVE, "cummin")
def aten_cummin(self: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running(op.Min, self, dim)
