"""Fourier transforms. Spectra are in ONNX's form here, with the two parts along a last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import arange, cast, ints, size_of, sliced, vector, widened
from onnxscript_nanfix.formulas.tracing import DOUBLE, Tensor, constant, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import rank, static_size

SPECTRA = declare(
    "spectra",
    "A Fourier transform loses three digits unless its length is a power of 2, and istft fails.",
    Witness("torch.view_as_real(torch.fft.rfft(x.repeat(1001)))[1001]", {"x": [1.0, 2.0, 4.0]}),
    ulp=64,
    cases=(
        "torch.view_as_real(torch.fft.rfft(x, norm='forward'))",
        "torch.view_as_real(x.flatten(1).stft(6, 2, 4, x.new_ones(4) / 8, return_complex=True))",
        "aten.unfold_backward(x[:, :3, :4], [x.shape[0], 8], 1, 4, 2)",
    ),
)


def _working(x: Tensor, lengths: Sequence[Any]) -> Tensor:
    """x in float64 unless all lengths are powers of 2. Others go through chirps, which err more."""
    are_powers = all(isinstance(n, int) and n & (n - 1) == 0 for n in lengths)
    return widened(x) if are_powers else cast(x, DOUBLE)


def _transformed(
    z: Tensor, axis: int, normalization: int, *, inverse: bool = False, onesided: bool = False
) -> Tensor:
    """Along one axis. `normalization` divides by 1, by the root of the length or by the length."""

    def swapped(pairs: Tensor) -> Tensor:
        # Swapping the parts around a transform inverts it. DFT's own inverse scales in float32.
        return op.Gather(pairs, ints(1, 0), axis=-1) if inverse else pairs

    # DFT takes the first axis for the batch.
    batch = op.DFT(op.Unsqueeze(swapped(z), ints(0)), axis=axis + 1, onesided=onesided)
    result, length = swapped(op.Squeeze(batch, ints(0))), cast(size_of(z, axis), z.dtype)
    return result / (op.Sqrt(length) if normalization == 1 else length) if normalization else result


def _narrowed(result: Tensor, dtype: ir.DataType) -> Tensor:
    """With no dtype declared, for the exporter then takes the last axis for the two parts."""
    result = op.Cast(result, to=dtype)
    result.type = None
    return result


def fft_c2c(z: Tensor, dim: Sequence[int], normalization: int, forward: bool) -> Tensor:
    result = _working(z, [static_size(z, axis) for axis in dim])
    for axis in dim:
        result = _transformed(result, axis, normalization, inverse=not forward)
    return cast(result, z.dtype)


def fft_c2r(z: Tensor, dim: Sequence[int], normalization: int, last_dim_size: Any) -> Tensor:
    *others, last = dim
    result = _working(z, [last_dim_size, *(static_size(z, axis) for axis in others)])
    for axis in others:
        result = _transformed(result, axis, normalization, inverse=True)
    # The upper half of the spectrum mirrors the lower, conjugated.
    length = vector(last_dim_size)
    mirrored = op.Gather(result, (length - 1) / 2 - arange((length - 1) / 2), axis=last)
    halves = sliced(result, last, 0, length / 2 + 1), mirrored * constant([1, -1], result.dtype)
    result = _transformed(op.Concat(*halves, axis=last), last, normalization, inverse=True)
    return cast(op.Gather(result, 0, axis=-1), z.dtype)


@translates(SPECTRA, "_fft_r2c")
def aten__fft_r2c(self: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    *others, last = dim
    x = op.Unsqueeze(_working(self, [static_size(self, axis) for axis in dim]), ints(-1))
    result = _transformed(x, last, normalization, onesided=onesided)
    for axis in others:
        result = _transformed(result, axis, normalization)
    return _narrowed(result, self.dtype)


@translates(SPECTRA, "stft")
def aten_stft(
    self: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    x, width = _working(self, [n_fft]), win_length or n_fft
    margins = ints((n_fft - width) // 2, n_fft - width - (n_fft - width) // 2)
    weights = op.Pad(
        constant([1] * width, x.dtype) if window is None else cast(window, x.dtype), margins
    )
    x = op.Unsqueeze(x, ints(-1) if rank(self) == 2 else ints(0, -1))
    if align_to_window:
        x = op.Pad(x, ints(*[0, (n_fft - width) // 2, 0] * 2))
    hop = ints(hop_length or n_fft // 4)
    frames = op.STFT(
        x, op.Squeeze(hop), weights, op.Squeeze(ints(n_fft)), onesided=onesided is not False
    )
    result = op.Transpose(frames * n_fft**-0.5 if normalized else frames, perm=[0, 2, 1, 3])
    result = result if rank(self) == 2 else op.Squeeze(result, ints(0))
    return _narrowed(result, self.dtype) if return_complex else cast(result, self.dtype)


@translates(SPECTRA, "unfold_backward")
def aten_unfold_backward(
    grad_in: Tensor, input_sizes: Sequence[Any], dim: int, size: int, step: int
) -> Tensor:
    """Overlap and add, which is the heart of istft."""
    if not input_sizes:
        return op.ReduceSum(grad_in, keepdims=False)
    axis, last = dim % len(input_sizes), len(input_sizes)
    starts = op.Unsqueeze(arange(size_of(grad_in, axis)) * step, ints(1))
    positions = op.Reshape(starts + arange(vector(size)), ints(-1, *[1] * (last - 1 - axis)))
    frames = op.Transpose(widened(grad_in), perm=[*range(axis + 1), last, *range(axis + 1, last)])
    sizes = [vector(each) for each in input_sizes]
    merged = op.Concat(*sizes[:axis], size_of(positions, 0), *sizes[axis + 1 :], axis=0)
    zeros = op.Expand(cast(0, frames.dtype), op.Concat(*sizes, axis=0))
    # istft gives one window for the whole batch.
    frames = op.Expand(frames, op.Concat(*sizes[:axis], ints(1, 1), *sizes[axis + 1 :], axis=0))
    updates = op.Reshape(frames, merged, allowzero=True)
    result = op.ScatterElements(
        zeros, op.Expand(positions, merged), updates, axis=axis, reduction="add"
    )
    return cast(result, grad_in.dtype)
