"""Antialiased interpolation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from onnxscript_nanfix.formulas.basics import INF, arange, cast, ints, polynomial
from onnxscript_nanfix.formulas.signs import times_sign
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, INT64, Tensor, immune, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import translates
from onnxscript_nanfix.ops._operands import is_float
from onnxscript_nanfix.ops.resampling import INTERPOLATE, Axis, axes_of, by_axis


def _triangle(distance: Tensor) -> Tensor:
    return op.Clip(1 - distance, 0, 1)


def _cubic(distance: Tensor) -> Tensor:
    """Keys's cubic convolution kernel (1981), with a = -1/2."""
    near, far = polynomial(distance, [1, 0, -2.5, 1.5]), polynomial(distance, [2, -4, 2.5, -0.5])
    return op.Where(distance < 1, near, op.Where(distance < 2, far, 0))


_FILTERS = {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2)}


def _in_fixed_point(weights: Tensor) -> Tensor:
    """Eager filters bytes with int16 weights, scaled by the largest power of 2 that fits."""
    with immune("ReduceMax Pow", "nan inf finite"):
        bits = op.Ceil(op.Log(cast(32767.5, DOUBLE) / op.ReduceMax(weights)) / math.log(2)) - 1
        scale = op.Round(op.Pow(cast(2, DOUBLE), bits))
    return cast(times_sign(op.Floor(op.Abs(weights) * scale + 0.5), weights) / scale, FLOAT)


def _filtered(x: Tensor, axis: Axis, mode: str, align_corners: bool, *, of_bytes: bool) -> Tensor:
    if axis.is_static and axis.count == axis.length:
        return x
    (kernel, radius), dtype = _FILTERS[mode], DOUBLE if x.dtype == DOUBLE or of_bytes else FLOAT
    step = axis.step(dtype, align_corners)
    step = op.Where(cast(axis.count, INT64) > 1, step, 0) if align_corners else step
    stretch = op.Clip(step, 1, INF)
    centres = op.Unsqueeze((cast(axis.positions(), dtype) + 0.5) * step, ints(1))
    starts = op.Max(cast(centres - stretch * radius + 0.5, INT64), 0)
    ends = op.Min(cast(centres + stretch * radius + 0.5, INT64), axis.last() + 1)
    positions = starts + arange(op.ReduceMax(ends - starts))
    inside = positions < ends
    weights = op.Where(inside, kernel(op.Abs(cast(positions, dtype) + 0.5 - centres) / stretch), 0)
    weights = weights / op.ReduceSum(weights, ints(1))
    weights = _in_fixed_point(weights) if of_bytes else weights

    def trailing(values: Tensor) -> Tensor:
        return values if axis.index == -1 else op.Unsqueeze(values, ints(-1))

    terms = op.Gather(x, op.Min(positions, axis.last()), axis=axis.index) * trailing(weights)
    result = op.ReduceSum(op.Where(trailing(inside), terms, 0), ints(axis.index), keepdims=False)
    if axis.is_static:
        return result
    # Eager leaves an axis alone that keeps its length.
    kept = op.Gather(x, op.Min(axis.positions(), axis.last()), axis=axis.index)
    return op.Where(axis.stays(), kept, result)


def aten__upsample_aa(
    mode: str,
    self: Tensor,
    output_size: Sequence[Any],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    axes = axes_of(self, output_size, (scales_h, scales_w))

    def follows_sizes(axis: Axis) -> bool:
        scale = axis.scale
        return (
            scale is None
            or scale == int(scale)
            or (axis.is_static and axis.length * scale == axis.count)
        )

    fits_node = is_float(self) and self.dtype != DOUBLE and not align_corners
    if fits_node and all(map(follows_sizes, axes)):
        return stock(f"aten::_upsample_{mode}2d_aa")(self, output_size, align_corners)
    how: dict[str, Any] = {
        "mode": mode,
        "align_corners": align_corners,
        "of_bytes": not is_float(self),
    }
    return by_axis(functools.partial(_filtered, **how), self, axes)


for _mode in _FILTERS:
    translates(INTERPOLATE, f"_upsample_{_mode}2d_aa")(functools.partial(aten__upsample_aa, _mode))
