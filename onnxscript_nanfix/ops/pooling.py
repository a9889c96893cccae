"""Pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from onnxscript_nanfix.formulas import pooling
from onnxscript_nanfix.formulas.basics import INF, NAN, cast, ints, size_of, widened
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, INT64, Tensor, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import is_float, per_axis

MAX_POOL = declare(
    "max_pool",
    "Max pools drop a NaN and turn -inf finite, and most adaptive ones don't export.",
    Witness("F.max_pool1d(x, 2)", {"x": [[[NAN, 3.0, 3.0, NAN, -INF, -INF]]]}),
    ulp=0,
)

AVG_POOL = declare(
    "avg_pool",
    "Average pools ignore divisor_override, and fail in float64 and when adaptive in 3-d.",
    Witness("F.avg_pool2d(x, 2, divisor_override=2)", {"x": [[[[1.0, 2.0], [3.0, 4.0]]]]}),
    ulp=16,
)

Sizes = Sequence[int] | int


def _geometry(
    dims: int, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[list[int]]:
    return [
        per_axis(each, dims) for each in (kernel_size, stride or kernel_size, padding, dilation)
    ]


def _sliding(x: Tensor, geometry: list[list[int]], ceil_mode: bool) -> list[pooling.Windows]:
    axes = enumerate(zip(*geometry, strict=True), start=-len(geometry[0]))
    return [
        pooling.sliding_windows(size_of(x, axis), kernel, stride, padding, dilation, ceil_mode)
        for axis, (kernel, stride, padding, dilation) in axes
    ]


def _adaptive(x: Tensor, output_size: Sequence[Any]) -> list[pooling.Windows]:
    return [
        pooling.adaptive_windows(size_of(x, axis), cast(count, INT64))
        for axis, count in enumerate(output_size, start=-len(output_size))
    ]


def _batched(pool: Callable[[Tensor], Tensor], x: Tensor, dims: int) -> Tensor:
    if len(x.shape) == dims + 2:
        return pool(x)
    return op.Squeeze(pool(op.Unsqueeze(x, ints(0))), ints(0))


def _max_pool(x: Tensor, geometry: list[list[int]], ceil_mode: bool) -> Tensor | None:
    """The maxima by a MaxPool, if there is one with the same windows."""
    kernel, stride, padding, dilation = geometry
    after = list(map(pooling.ceil_padding, *geometry))
    if not ceil_mode or after == [p + s - 1 for p, s in zip(padding, stride, strict=True)]:
        return stock(f"aten::max_pool{len(kernel)}d")(x, *geometry, ceil_mode)
    # Before opset 22, ONNX's ceil_mode keeps a last window that starts in the padding.
    if any(cells >= width for cells, width in zip(after, kernel, strict=True)):
        return None  # ONNX leaves open what a window that may hold only padding gives.
    sizes = {"kernel_shape": kernel, "strides": stride, "dilations": dilation}
    return _batched(lambda x: op.MaxPool(x, pads=padding + after, **sizes)[0], x, len(kernel))


def aten_max_pool(
    dims: int,
    self: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    with_indices: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    geometry = _geometry(dims, kernel_size, stride, padding, dilation)
    values: Any = None
    indices: Any = None
    if is_float(self) or self.dtype.bitwidth == 8:
        values = _max_pool(self, geometry, ceil_mode)
    if with_indices or values is None:
        maxima, indices = pooling.window_maxima(self, _sliding(self, geometry, ceil_mode))
        values = maxima if values is None else values
    return (values, indices) if with_indices else values


@translates(MAX_POOL, "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def aten_adaptive_max_pool(self: Tensor, output_size: Sequence[Any]) -> tuple[Tensor, Tensor]:
    return pooling.window_maxima(self, _adaptive(self, output_size))


def _average(x: Tensor, windows: list[pooling.Windows], divisor: Tensor | int) -> Tensor:
    sums = pooling.window_sums(widened(x), windows)
    return cast(sums / cast(divisor, sums.dtype), x.dtype)


def _average_pool(
    x: Tensor, geometry: list[list[int]], ceil_mode: bool, count_include_pad: bool
) -> Tensor:
    kernel, stride, before, _ = geometry
    dims, after = len(kernel), list(map(pooling.ceil_padding, *geometry))
    if not ceil_mode or after == before:
        return stock(f"aten::avg_pool{dims}d")(x, kernel, stride, before, False, count_include_pad)
    # Runtimes differ on ceil_mode's last window, and on whether the cells that it adds count.
    counts = count_include_pad and any(before)
    sizes = {"kernel_shape": kernel, "strides": stride, "pads": before + after}
    means = _batched(lambda x: op.AveragePool(x, count_include_pad=counts, **sizes), x, dims)
    if not counts:
        return means
    # The added cells were counted too. An explicit Pad could be fused into the pool's own.
    cells = pooling.window_sizes(_sliding(x, geometry, ceil_mode), with_padding=True)
    return cast(widened(means) * op.Div(math.prod(kernel), cast(cells, FLOAT)), x.dtype)


def aten_avg_pool(
    dims: int,
    self: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    geometry = _geometry(dims, kernel_size, stride, padding, 1)
    if is_float(self) and self.dtype != DOUBLE and not divisor_override:
        return _average_pool(self, geometry, ceil_mode, count_include_pad)
    windows = _sliding(self, geometry, ceil_mode)
    divisor = divisor_override or pooling.window_sizes(windows, with_padding=count_include_pad)
    return _average(self, windows, divisor)


@translates(AVG_POOL, "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def aten__adaptive_avg_pool(self: Tensor, output_size: Sequence[Any]) -> Tensor:
    dims = len(output_size)
    sizes = list(zip(self.shape[-dims:], output_size, strict=True))
    if all(isinstance(a, int) and isinstance(b, int) and b and a % b == 0 for a, b in sizes):
        return aten_avg_pool(dims, self, [a // b for a, b in sizes])
    windows = _adaptive(self, output_size)
    return _average(self, windows, pooling.window_sizes(windows, with_padding=False))


for _dims in (1, 2, 3):
    for _suffix in ("", "_with_indices"):
        translates(MAX_POOL, f"max_pool{_dims}d{_suffix}")(
            functools.partial(aten_max_pool, _dims, with_indices=bool(_suffix))
        )
    translates(AVG_POOL, f"avg_pool{_dims}d")(functools.partial(aten_avg_pool, _dims))
