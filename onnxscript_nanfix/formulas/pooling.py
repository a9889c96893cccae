"""Pooling. Windows are boxes, so each axis is pooled on its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from onnxscript_nanfix.formulas.basics import INF, NAN, arange, cast, ints
from onnxscript_nanfix.formulas.tracing import FLOAT, INT64, Tensor, op, replaces, tracer


def _kinds(x: Tensor) -> tuple[Tensor, bool]:
    """1 for NaN, -1 for -inf and otherwise 0; and whether there can be a -inf."""
    kinds, source = cast(op.IsNaN(x), FLOAT), x.producer()
    if source is not None and source.op_type == "Relu":
        return kinds, False
    return kinds - cast(op.Equal(x, -INF), FLOAT), True


def _restored(pooled: Tensor, kind: Tensor, can_be_minus_inf: bool) -> Tensor:
    pooled = op.Where(kind < 0, -INF, pooled) if can_be_minus_inf else pooled
    return op.Where(kind > 0, NAN, pooled)


def _can_average(x: Tensor, attributes: Mapping[str, Any]) -> bool:
    """Whether AveragePool has the same windows and a kernel, and a clip keeps a NaN."""
    plain = not attributes.get("ceil_mode") and set(attributes.get("dilations") or [1]) == {1}
    return plain and x.dtype == FLOAT and not tracer().shows("Clip", "nan", x)


def _restored_by_average(
    pooled: Tensor, x: Tensor, can_be_minus_inf: bool, attributes: Mapping[str, Any]
) -> Tensor:
    """The same as `_restored` with fewer passes, since an average keeps a NaN by itself."""
    windows = {key: attributes.get(key) for key in ("auto_pad", "kernel_shape", "pads", "strides")}
    if not can_be_minus_inf:
        return pooled + op.Clip(op.AveragePool(x, **windows), 0, 0)
    # HardSigmoid is a scale, a shift and a clip in one pass: 0 for -inf, 1 for every other number.
    share = op.AveragePool(op.HardSigmoid(x, alpha=0.5, beta=float(FLOAT.max)), **windows)
    # A window that is all -inf was pooled to the lowest finite value, and is divided by 0.
    return pooled / op.HardSigmoid(share, alpha=2.0**64, beta=0.0)


@replaces("MaxPool")
def max_pool(x: Tensor, **attributes: Any) -> tuple[Tensor, Tensor]:
    """Pool the kinds too: their maximum is 1 if any element is NaN, and -1 if all are -inf."""
    kinds, can_be_minus_inf = _kinds(x)
    pooled, indices = op.MaxPool(x, **attributes)
    kind, kind_indices = op.MaxPool(kinds, **attributes)
    indices = op.Where(op.Equal(kind, 0), indices, kind_indices)
    if _can_average(x, attributes):
        return _restored_by_average(pooled, x, can_be_minus_inf, attributes), indices
    return _restored(pooled, kind, can_be_minus_inf), indices


@replaces("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    kinds, can_be_minus_inf = _kinds(x)
    kind = op.GlobalMaxPool(kinds)
    if tracer().shows("GlobalMaxPool", "missing", x):
        return op.Reshape(op.ReduceMax(op.Reshape(x, ints(0, 0, -1)), ints(2)), op.Shape(kind))
    return _restored(op.GlobalMaxPool(x), kind, can_be_minus_inf)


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


def adaptive_windows(length: Tensor, count: Tensor) -> Windows:
    starts = _column(arange(count) * length / count)
    ends = _column(((arange(count) + 1) * length + count - 1) / count)
    positions = starts + arange(op.ReduceMax(ends - starts))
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
