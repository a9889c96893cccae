"""Interpolation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import INF, arange, cast, ints, size_of, widened
from onnxscript_nanfix.formulas.tracing import BOOL, DOUBLE, INT64, Tensor, constant, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import is_float

INTERPOLATE = declare(
    "interpolate",
    "Antialiased interpolation ignores scale_factor and misplaces its filter with align_corners.",
    Witness(
        "F.interpolate(x, scale_factor=0.7, mode='bilinear', antialias=True)",
        {"x": [[[[1.0, 2.0, 4.0, 8.0], [3.0, 5.0, 7.0, 9.0]]]]},
    ),
    ulp=16,
)


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(distance: np.ndarray) -> np.ndarray:
    """Keys's cubic convolution kernel (1981), with a = -1/2."""
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


_FILTERS = {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2)}


def _step(length: int, count: int, align_corners: bool, scale: float | None) -> float:
    """How far apart the output's samples lie in the input."""
    if align_corners:
        return (length - 1) / (count - 1) if count > 1 else 0
    return 1 / scale if scale else length / count


def _filtered(x: Tensor, axis: int, length: int, count: int, step: float, mode: str) -> Tensor:
    kernel, radius = _FILTERS[mode]
    stretch = max(step, 1)
    centres = step * (np.arange(count)[:, None] + 0.5)
    starts = np.maximum((centres - radius * stretch + 0.5).astype(int), 0)
    ends = np.minimum((centres + radius * stretch + 0.5).astype(int), length)
    positions = starts + np.arange((ends - starts).max())
    inside = positions < ends
    weights = kernel(np.abs(positions + 0.5 - centres) / stretch) * inside
    weights /= weights.sum(1, keepdims=True)

    shape = (*positions.shape, *[1] * (-1 - axis))
    taps = op.Gather(x, constant(np.minimum(positions, length - 1), INT64), axis=axis)
    terms = taps * constant(weights.reshape(shape), x.dtype)
    return op.ReduceSum(
        op.Where(constant(inside.reshape(shape), BOOL), terms, 0), ints(axis), keepdims=False
    )


def aten__upsample_aa(
    mode: str,
    self: Tensor,
    output_size: Sequence[Any],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    axes = list(zip(self.shape[2:], output_size, (scales_h, scales_w), strict=True))
    is_static = all(isinstance(size, int) for axis in axes for size in axis[:2])

    def follows_sizes(length: Any, count: Any, scale: float | None) -> bool:
        return scale is None or scale == int(scale) or (is_static and length * scale == count)

    by_node = not align_corners and all(follows_sizes(*axis) for axis in axes)
    if not is_float(self) or (by_node and self.dtype != DOUBLE):
        return stock(f"aten::_upsample_{mode}2d_aa")(self, output_size, align_corners)
    if not is_static:
        raise NotImplementedError(
            f"Antialiased {mode} interpolation with align_corners, a fractional scale_factor or "
            "float64 needs a static height and width: ONNX's Resize can't express it."
        )
    x = widened(self)
    for axis, (length, count, scale) in zip((-1, -2), reversed(axes), strict=True):
        if length != count:
            x = _filtered(x, axis, length, count, _step(length, count, align_corners, scale), mode)
    return cast(x, self.dtype)


for _mode in _FILTERS:
    translates(INTERPOLATE, f"_upsample_{_mode}2d_aa")(functools.partial(aten__upsample_aa, _mode))


def _linear1d(
    self: Tensor, output_size: Sequence[Any], align_corners: bool, scales: float | None = None
) -> Tensor:
    x, count = widened(self), cast(output_size[0], INT64)
    last = op.Squeeze(size_of(x, -1)) - 1
    index = cast(arange(count), x.dtype)
    if align_corners:
        source = index * (cast(last, x.dtype) / cast(op.Max(count - 1, 1), x.dtype))
    else:
        step = 1 / scales if scales else cast(last + 1, x.dtype) / cast(count, x.dtype)
        source = op.Clip((index + 0.5) * step - 0.5, 0, INF)
    left = op.Min(cast(source, INT64), last)
    share = op.Clip(source - cast(left, x.dtype), 0, 1)
    # When the length stays, whatever the scale, eager reads each element as both neighbours.
    stays = op.Equal(count, last + 1)
    share = op.Where(stays, 0, share)
    lower, upper = (
        op.Gather(x, op.Where(stays, arange(count), each), axis=-1)
        for each in (left, op.Min(left + 1, last))
    )
    return cast(lower * (1 - share) + upper * share, self.dtype)


@translates(INTERPOLATE, "upsample_linear1d.vec")
def aten_upsample_linear1d_vec(
    input: Tensor,
    output_size: Sequence[Any] | None,
    align_corners: bool,
    scale_factors: Sequence[float] | None,
) -> Tensor:
    if output_size is not None:
        return _linear1d(input, output_size, align_corners)
    assert scale_factors is not None
    count = op.Floor(cast(op.Squeeze(size_of(input, -1)), DOUBLE) * scale_factors[0])
    return _linear1d(input, [count], align_corners, scale_factors[0])
