"""Pooling. Windows are boxes, so each axis is pooled on its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxscript_nanfix.formulas.basics import arange, cast, ints
from onnxscript_nanfix.formulas.tracing import INT64, Tensor, op


@dataclasses.dataclass
class Windows:
    """The windows along one axis."""

    # [windows, width]. A position outside its window or the input repeats one inside.
    positions: Tensor
    # [windows, width]: which positions count.
    inside: Tensor
    # [windows, width]: which positions would count if padding did.
    inside_padding: Tensor


def _column(values: Tensor) -> Tensor:
    return op.Unsqueeze(values, ints(1))


def sliding_windows(
    length: Tensor, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool
) -> Windows:
    span = length + (2 * padding - dilation * (kernel - 1) - 1)
    count = (span + (2 * stride - 1 if ceil_mode else stride)) / stride
    if ceil_mode:
        # The last window must start before the padding on the right.
        count = op.Min(count, (length + (padding + stride - 1)) / stride)
    positions = _column(arange(count) * stride - padding) + ints(*range(kernel)) * dilation
    inside = op.And(positions >= 0, positions < length)
    first = op.ReduceMin(op.Where(inside, positions, length - 1), ints(1))
    return Windows(op.Where(inside, positions, first), inside, positions < length + padding)


def ceil_padding(kernel: int, stride: int, padding: int, dilation: int) -> int:
    """The padding on the right that gives, at any length, the windows of PyTorch's ceil_mode.

    Another stride - 1 cells round the count up, but no window may start in the padding.
    """
    return min(padding + stride - 1, dilation * (kernel - 1))


def adaptive_windows(length: Tensor, count: Tensor) -> Windows:
    divisor = op.Max(count, 1)
    starts = _column(arange(count) * length / divisor)
    ends = _column(((arange(count) + 1) * length + count - 1) / divisor)
    positions = starts + arange(op.Max(op.ReduceMax(ends - starts), 1))
    inside = positions < ends
    return Windows(op.Where(inside, positions, starts), inside, inside)


def _trailing(x: Tensor, axes: int) -> Tensor:
    """x with axes of length 1 appended, to broadcast along an inner axis."""
    return op.Unsqueeze(x, ints(*range(-axes, 0))) if axes else x


def window_sums(x: Tensor, windows: Sequence[Windows]) -> Tensor:
    """The sum over each window of the last axes."""
    for after, each in enumerate(reversed(windows)):
        axis = -1 - after
        gathered = op.Gather(x, each.positions, axis=axis)
        counted = op.Where(_trailing(each.inside, after), gathered, 0)
        x = op.ReduceSum(counted, ints(axis), keepdims=False)
    return x


def window_sizes(windows: Sequence[Windows], *, with_padding: bool) -> Tensor:
    sizes = cast(1, INT64)
    for after, each in enumerate(reversed(windows)):
        counts = cast(each.inside_padding if with_padding else each.inside, INT64)
        sizes = sizes * _trailing(op.ReduceSum(counts, ints(1), keepdims=False), after)
    return sizes


def window_maxima(x: Tensor, windows: Sequence[Windows]) -> tuple[Tensor, Tensor]:
    """Each window's maximum and its flat index in the last axes: the last NaN or first maximum."""
    plane = op.Shape(x, start=-len(windows))
    indices = op.Expand(op.Reshape(arange(op.ReduceProd(plane)), plane), op.Shape(x))
    for after, each in enumerate(reversed(windows)):
        axis = -1 - after
        x, indices = (op.Gather(part, each.positions, axis=axis) for part in (x, indices))
        # A repeated position may stand out of order, so the choice goes by index.
        top = op.ReduceMax(x, ints(axis))
        first = op.ReduceMin(op.Where(op.Equal(x, top), indices, 2**31 - 1), ints(axis))
        if x.dtype.is_floating_point():
            last_nan = op.ReduceMax(op.Where(op.IsNaN(x), indices, 0), ints(axis))
            first = op.Where(op.IsNaN(top), last_nan, first)
        x, indices = op.Squeeze(top, ints(axis)), op.Squeeze(first, ints(axis))
    return x, indices
