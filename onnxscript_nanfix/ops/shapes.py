"""Views, splits, copies and pads whose stock translation fails on some sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import arange, cast, ints, size_of, sliced, vector
from onnxscript_nanfix.formulas.tracing import BOOL, FLOAT, INT64, Number, Tensor, constant, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import is_float, rank, static_size

SHAPES = declare(
    "shapes",
    "chunk of a dynamic axis, squeeze of a long one, and views of 0-d or empty tensors fail.",
    Witness("x.sum().flip(0)", {"x": [1.0, 2.0]}),
    ulp=0,
    cases=(
        *("x.chunk(2, -1)", "x.split((x.shape[0] + 1) // 2)", "x.flip(0)", "x[:1].squeeze(-1)"),
        *("x[:1].squeeze((0, 1))", "aten.squeeze.dims(x, [])"),
        *("x.roll((x.shape[0], -9), (1, -1))", "x.roll(3)", "x.unsafe_chunk(2)"),
        *("x.narrow(-1, -3, 2)", "F.pixel_unshuffle(x.round().sum(0, True)[:, :4, :6], 2)"),
        *("F.pixel_shuffle(x[:, :4].transpose(0, 1), 2)", "F.unfold(x, 2, 2, 1, (1, 2))"),
        "torch.as_strided_scatter(x.flatten()[:9], y.flatten()[:4].view(2, 2), (2, 2), (1, 3), 1)",
    ),
)


def pieces(x: Tensor, dim: int, size: Any, count: int) -> list[Tensor]:
    size = vector(size)
    return [sliced(x, dim, size * piece, size * (piece + 1)) for piece in range(count)]


@translates(SHAPES, "chunk")
def aten_chunk(self: Tensor, chunks: int, dim: int = 0) -> Sequence[Tensor]:
    length = static_size(self, dim)
    if length is not None and length % chunks == 0 and length and chunks > 1:
        return op.Split(self, axis=dim, num_outputs=chunks)
    # The exporter takes as many as the example had.
    count = math.ceil(length / math.ceil(length / chunks)) if length else chunks
    return pieces(self, dim, (size_of(self, dim) + (chunks - 1)) / chunks, count)


@translates(SHAPES, "split.Tensor", "unsafe_split.Tensor")
def aten_split(self: Tensor, split_size: Any, dim: int = 0) -> Any:
    return stock("aten::split.Tensor")(self, split_size, dim)


@translates(SHAPES, "flip")
def aten_flip(self: Tensor, dims: Sequence[int]) -> Tensor:
    return stock("aten::flip")(self, dims) if rank(self) and dims else self


@translates(SHAPES, "roll")
def aten_roll(self: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Tensor:
    x = self if dims and rank(self) else op.Reshape(self, ints(-1))
    for shift, axis in zip(shifts, dims or [0], strict=True):
        cut = op.Mod(-vector(shift), op.Max(size_of(x, axis), 1))
        x = op.Concat(sliced(x, axis, cut), sliced(x, axis, 0, cut), axis=axis)
    return x if dims and rank(self) else op.Reshape(x, op.Shape(self), allowzero=True)


@translates(SHAPES, "squeeze.dim", "squeeze.dims")
def aten_squeeze(self: Tensor, dim: int | Sequence[int]) -> Tensor:
    """A dynamic axis that is named is taken to be 1. At another length the node fails."""
    named = [dim] if isinstance(dim, int) else dim
    axes = [axis for axis in named if rank(self) and static_size(self, axis) in (1, None)]
    return op.Squeeze(self, ints(*axes)) if axes else self


@translates(SHAPES, "narrow")
def aten_narrow(self: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    first = vector(start)
    if not (isinstance(start, int) and start >= 0):
        first = op.Where(first < 0, first + size_of(self, dim), first)
    return sliced(self, dim, first, first + vector(length))


def _rearranged(x: Tensor, split: list[Any], order: list[int], merged: list[Any]) -> Tensor:
    """Split the last three axes into five, reorder those and merge them again."""
    lead = rank(x) - 3

    def reshaped(value: Tensor, sizes: list[Any]) -> Tensor:
        shape = op.Concat(op.Shape(x, end=-3), *map(vector, sizes), axis=0)
        return op.Reshape(value, shape, allowzero=True)

    perm = [*range(lead), *(lead + axis for axis in order)]
    return reshaped(op.Transpose(reshaped(x, split), perm=perm), merged)


@translates(SHAPES, "pixel_shuffle")
def aten_pixel_shuffle(self: Tensor, upscale_factor: int) -> Tensor:
    if is_float(self) and rank(self) == 4 and 0 not in self.shape:
        return stock("aten::pixel_shuffle")(self, upscale_factor)
    (c, h, w), r = (size_of(self, axis) for axis in (-3, -2, -1)), upscale_factor
    return _rearranged(self, [c / r**2, r, r, h, w], [0, 3, 1, 4, 2], [c / r**2, h * r, w * r])


@translates(SHAPES, "pixel_unshuffle")
def aten_pixel_unshuffle(self: Tensor, downscale_factor: int) -> Tensor:
    (c, h, w), r = (size_of(self, axis) for axis in (-3, -2, -1)), downscale_factor
    return _rearranged(self, [c, h / r, r, w / r, r], [0, 2, 4, 1, 3], [c * r**2, h / r, w / r])


@translates(SHAPES, "im2col")
def aten_im2col(
    self: Tensor,
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    geometry = [list(each) * (3 - len(each)) for each in (kernel_size, dilation, padding, stride)]
    lead = rank(self) - 2
    x, counts = op.Pad(self, ints(*([0] * lead + geometry[2]) * 2)), []
    for axis, (kernel, spacing, pad, step) in zip(
        (-2, -1), zip(*geometry, strict=True), strict=True
    ):
        counts.append((size_of(self, axis) + (2 * pad - spacing * (kernel - 1) - 1)) / step + 1)
        taps = constant(np.arange(kernel)[:, None] * spacing, INT64)
        x = op.Gather(x, taps + arange(counts[-1]) * step, axis=axis)
    x = op.Transpose(x, perm=[*range(lead), lead, lead + 2, lead + 1, lead + 3])
    channels = size_of(self, -3) * (geometry[0][0] * geometry[0][1])
    shape = op.Concat(op.Shape(self, end=-3), channels, counts[0] * counts[1], axis=0)
    return op.Reshape(x, shape, allowzero=True)


@translates(SHAPES, "prims::as_strided_scatter")
def prims_as_strided_scatter(
    self: Tensor, src: Tensor, size: Sequence[Any], stride: Sequence[Any], storage_offset: Any
) -> Tensor:
    def spread(positions: Tensor, axis: tuple[Any, Any]) -> Tensor:
        return op.Unsqueeze(positions, ints(-1)) + arange(vector(axis[0])) * cast(axis[1], INT64)

    positions = functools.reduce(
        spread, zip(size, stride, strict=True), cast(storage_offset, INT64)
    )
    flat = (op.Reshape(each, ints(-1)) for each in (self, positions, src))
    return op.Reshape(op.ScatterElements(*flat), op.Shape(self), allowzero=True)


COPY = declare(
    "copy",
    "copy_ doesn't broadcast a smaller tensor or a number, so the result has the wrong shape.",
    Witness("x.clone().copy_(x[0])", {"x": [[1.0, 2.0], [3.0, 4.0]]}),
    ulp=0,
    cases=("x.clone().copy_(y)", "x.clone().copy_(y[..., :1])", "x.clone().copy_(2)"),
)


@translates(COPY, "copy")
def aten_copy(self: Tensor, src: Tensor | Number, non_blocking: bool = False) -> Tensor:
    copied = cast(src, self.dtype)
    # Two dynamic axes that the example ties may still broadcast at other sizes.
    if self.shape.is_static() and self.shape == getattr(src, "shape", None):
        return copied
    return op.Expand(copied, op.Shape(self))


PAD = declare(
    "pad",
    "Circular padding fails below opset 19, and replicate and reflect padding fail if they crop.",
    Witness("F.pad(x, (-3, 2), mode='replicate')", {"x": [[1.0, 2.0, 3.0]]}),
    ulp=0,
    cases=tuple(
        f"F.pad(x, {widths}, mode='{mode}')"
        for mode in ("circular", "reflect", "replicate")
        for widths in ((1, 2, 2, 0), (-1, 2))
    ),
)


@translates(PAD, "pad")
def aten_pad(self: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Tensor:
    if self.dtype == BOOL and mode == "constant":
        # TensorRT pads no booleans, and CUDA no integers.
        numbers = cast(self, FLOAT)
        numbers.shape = self.shape
        return cast(stock("aten::pad")(numbers, pad, mode, float(bool(value))), BOOL)
    only_grows = all(isinstance(width, int) and width >= 0 for width in pad)
    if mode == "constant" or (only_grows and mode != "circular" and 0 not in self.shape):
        return stock("aten::pad")(self, pad, mode, value)
    x = self
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        length, before, after = size_of(self, -number), vector(before), vector(after)
        source = arange(length + before + after) - before
        if mode == "circular":
            # What is cropped doesn't wrap around.
            first = op.Max(-before, 0)
            source = op.Mod(source - first, length - first + op.Min(after, 0)) + first
        elif mode == "reflect":
            source = length - 1 - op.Abs(length - 1 - op.Abs(source))
        else:
            source = op.Max(op.Min(source, length - 1), 0)
        x = op.Gather(x, source, axis=-number)
    return x
