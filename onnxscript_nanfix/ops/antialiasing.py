"""Antialiased interpolation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import cast, ints, widened
from onnxscript_nanfix.formulas.tracing import BOOL, DOUBLE, INT64, Tensor, constant, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import is_float

INTERPOLATE = declare(
    "interpolate",
    "interpolate gets sizes and nearest pixels wrong, and antialiasing ignores scale_factor.",
    Witness(
        "F.interpolate(x, scale_factor=0.7, mode='bilinear', antialias=True)",
        {"x": [[[[1.0, 2.0, 4.0, 8.0], [3.0, 5.0, 7.0, 9.0]]]]},
    ),
    ulp=16,
    cases=tuple(
        call
        for x, mode, name in (
            ("x", "nearest", "nearest1d"),
            ("x[None]", "nearest", "nearest2d"),
            ("x[None, None]", "nearest", "nearest3d"),
            ("x", "linear", "linear1d"),
            ("x[None]", "bilinear", "bilinear2d"),
            ("x[None, None]", "trilinear", "trilinear3d"),
            ("x[None] / 8", "bicubic", "bicubic2d"),
        )
        for call in (
            f"F.interpolate({x}, scale_factor=1.75, mode='{mode}')",
            f"aten.upsample_{name}.default({x}, [8] * {name[-2]}{', False' * (mode != 'nearest')})",
        )
    ),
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
