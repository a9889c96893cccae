"""Nearest, linear and cubic interpolation, with eager's output size and its choice of pixels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF, arange, cast, ints, polynomial, size_of, widened
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, INT64, Tensor, constant, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import is_float, static_size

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
            ("x[None] / 8", "bilinear", "bilinear2d"),
            ("x[None, None] / 8", "trilinear", "trilinear3d"),
            ("x[None] / 8", "bicubic", "bicubic2d"),
        )
        for call in (
            f"F.interpolate({x}, scale_factor=1.75, mode='{mode}')",
            f"aten.upsample_{name}.default({x}, [8] * {name[-2]}{', False' * (mode != 'nearest')})",
        )
    ),
)


class Axis:
    """One axis of an interpolation. Sizes are Python numbers where they are static."""

    def __init__(self, x: Tensor, index: int, count: Any, scale: Any) -> None:
        self.index, self.scale = index, scale
        self.length: Any = static_size(x, index)
        if self.length is None:
            self.length = op.Squeeze(size_of(x, index))
        if count is None and isinstance(self.length, int) and isinstance(scale, float):
            count = math.floor(self.length * scale)
        elif count is None:
            count = cast(cast(self.length, DOUBLE) * cast(scale, DOUBLE), INT64)
        self.count = count
        self.is_static = isinstance(self.length, int) and isinstance(count, int)

    def step(self, dtype: ir.DataType, align_corners: bool = False) -> Tensor:
        """How far apart the output's samples lie in the input."""
        length, count = cast(self.length, dtype), cast(self.count, dtype)
        if align_corners:
            return (length - 1) / op.Max(count - 1, 1)
        if self.scale is None:
            return length / count
        return cast(op.Reciprocal(cast(self.scale, DOUBLE)), dtype)

    def positions(self) -> Tensor:
        return arange(cast(self.count, INT64))

    def stays(self) -> Tensor:
        return op.Equal(cast(self.count, INT64), cast(self.length, INT64))

    def last(self) -> Tensor:
        return cast(self.length, INT64) - 1

    def source(self, dtype: ir.DataType, align_corners: bool, *, clipped: bool = True) -> Tensor:
        index, step = cast(self.positions(), dtype), self.step(dtype, align_corners)
        source = index * step if align_corners else (index + 0.5) * step - 0.5
        return op.Clip(source, 0, INF) if clipped else source

    def trailing(self, values: Tensor) -> Tensor:
        return op.Reshape(values, ints(-1, *[1] * (-1 - self.index)))


def axes_of(x: Tensor, sizes: Sequence[Any] | None, scales: Sequence[Any] | None) -> list[Axis]:
    dims = len(x.shape) - 2
    pairs = zip(sizes or [None] * dims, scales or [None] * dims, strict=True)
    return [Axis(x, index, *pair) for index, pair in enumerate(pairs, -dims)]


def _nearest(x: Tensor, sizes: Any, scales: Any) -> Tensor:
    axes = axes_of(x, sizes, scales)
    factors = [a.scale or (a.count / a.length if a.is_static else None) for a in axes]
    is_whole = all(isinstance(each, float) and each in (*range(1, 9), 16, 32) for each in factors)
    if is_whole and (sizes is None or scales is None) and x.dtype != DOUBLE:
        # For these factors no rounding can move a sample to the next pixel.
        how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Resize(x, None, constant([1, 1, *factors], FLOAT), mode="nearest", **how)
    for axis in reversed(axes):
        positions = axis.positions()
        source = op.Min(cast(cast(positions, FLOAT) * axis.step(FLOAT), INT64), axis.last())
        # Eager ignores the scale if the length stays or doubles.
        doubles = op.Equal(cast(axis.count, INT64), (axis.last() + 1) * 2)
        source = op.Where(axis.stays(), positions, op.Where(doubles, positions / 2, source))
        x = op.Gather(x, source, axis=axis.index)
    return x


def by_axis(step: Callable[[Tensor, Axis], Tensor], x: Tensor, axes: list[Axis]) -> Tensor:
    if is_float(x):
        return cast(functools.reduce(step, reversed(axes), widened(x)), x.dtype)
    # Eager rounds an image of bytes after each axis.
    result = cast(x, FLOAT)
    for axis in reversed(axes):
        result = op.Clip(op.Floor(step(result, axis) + 0.5), 0, 255)
    return cast(result, x.dtype)


def _blended(x: Tensor, axis: Axis, align_corners: bool, rank: int) -> Tensor:
    source, positions = axis.source(x.dtype, align_corners), axis.positions()
    left = op.Min(cast(source, INT64), axis.last())
    # When the length stays, whatever the scale, eager reads each element as both neighbours.
    share = axis.trailing(op.Where(axis.stays(), 0, op.Clip(source - cast(left, x.dtype), 0, 1)))
    taps = [op.Where(axis.stays(), positions, i) for i in (left, op.Min(left + 1, axis.last()))]
    if rank != 3:
        lower, upper = (op.Gather(x, each, axis=axis.index) for each in taps)
        return lower * (1 - share) + upper * share
    # Gather copies whole rows many times faster than single elements.
    rows, share = op.Transpose(x, perm=[2, 0, 1]), op.Reshape(share, ints(-1, 1, 1))
    lower, upper = (op.Gather(rows, each) for each in taps)
    return op.Transpose(lower * (1 - share) + upper * share, perm=[1, 2, 0])


def _is_exact(scale: Any) -> bool:
    """Whether float32 holds its product with any ordinary length."""
    return isinstance(scale, float) and (scale * 8).is_integer()


def _fits_node(x: Tensor, axes: list[Axis], align_corners: bool) -> bool:
    """Resize works out sizes in float32, copies what keeps its size, and has no float64 kernel."""
    keeps_an_axis = any(axis.is_static and axis.count == axis.length for axis in axes)
    is_odd = not align_corners and not all(_is_exact(axis.scale or 1.0) for axis in axes)
    return is_float(x) and not (x.dtype == DOUBLE or keeps_an_axis or is_odd)


def _resized(x: Tensor, axes: list[Axis], align_corners: bool, mode: str) -> Tensor:
    how = {
        "mode": mode,
        "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
    }
    counts = op.Concat(*(op.Reshape(cast(a.count, INT64), ints(1)) for a in axes), axis=0)
    scales = [axis.scale for axis in axes]
    if align_corners or any(scale is None for scale in scales):
        return op.Resize(x, None, None, op.Concat(op.Shape(x, end=2), counts, axis=0), **how)
    return op.Resize(x, None, constant([1, 1, *scales], FLOAT), **how)


def _ends_on_the_last_pixel(axis: Axis, align_corners: bool) -> bool:
    """Whether some sample may lie exactly on it."""
    if align_corners:
        return True
    factor = axis.scale or (axis.count / axis.length if axis.is_static else None)
    if not isinstance(factor, float):
        return False
    if not axis.is_static:
        return factor % 2 == 1
    sources = np.maximum((np.arange(axis.count) + 0.5) / factor - 0.5, 0)
    return bool(np.isclose(sources, axis.length - 1, 0, 1e-7).any())


def _linear(x: Tensor, sizes: Any, align_corners: bool, scales: Any) -> Tensor:
    axes = axes_of(x, sizes, scales)
    if len(axes) == 1 or not _fits_node(x, axes, align_corners):
        blend = functools.partial(_blended, align_corners=align_corners, rank=len(x.shape))
        return by_axis(blend, x, axes)
    result = _resized(x, axes, align_corners, "linear")
    # There, eager reads the pixel twice, once with the weight 0, so an infinity becomes NaN.
    edges = [
        axis.trailing(op.Equal(axis.source(FLOAT, align_corners), cast(axis.last(), FLOAT)))
        for axis in axes
        if _ends_on_the_last_pixel(axis, align_corners)
    ]
    if not edges:
        return result
    return result + op.Where(functools.reduce(op.Or, edges), result, 0) * 0


def _convolved(x: Tensor, axis: Axis, align_corners: bool) -> Tensor:
    """With Keys's cubic kernel (1981), for a = -3/4."""
    source = axis.source(x.dtype, align_corners, clipped=False)
    left, terms = op.Floor(source), []
    for offset in (-1, 0, 1, 2):
        distance = op.Abs(source - left - offset)
        weight = polynomial(
            distance, [1, 0, -2.25, 1.25] if offset in (0, 1) else [3, -6, 3.75, -0.75]
        )
        taps = op.Max(op.Min(cast(left, INT64) + offset, axis.last()), 0)
        terms.append(op.Gather(x, taps, axis=axis.index) * axis.trailing(weight))
    return op.Sum(*terms)


def _cubic(x: Tensor, sizes: Any, align_corners: bool, scales: Any) -> Tensor:
    axes = axes_of(x, sizes, scales)
    if _fits_node(x, axes, align_corners):
        return _resized(x, axes, align_corners, "cubic")
    convolve = functools.partial(_convolved, align_corners=align_corners)
    return by_axis(convolve, x, axes)


def _with_single_scales(translation: Any, arguments: int, self: Tensor, *args: Any) -> Tensor:
    """The overloads that take a scale for each axis."""
    scales = args[arguments:]
    is_given = len(scales) == len(args[0]) and not any(each is None for each in scales)
    return translation(self, *args[:arguments], scales if is_given else None)


_TRANSLATIONS: dict[tuple[str, ...], Any] = {
    ("nearest1d", "nearest2d", "nearest3d"): _nearest,
    ("linear1d", "bilinear2d", "trilinear3d"): _linear,
    ("bicubic2d",): _cubic,
}
for _names, _translation in _TRANSLATIONS.items():
    translates(INTERPOLATE, *(f"upsample_{name}.vec" for name in _names))(_translation)
    _plain = functools.partial(
        _with_single_scales, _translation, 1 + (_translation is not _nearest)
    )
    translates(INTERPOLATE, *(f"upsample_{name}" for name in _names))(_plain)
