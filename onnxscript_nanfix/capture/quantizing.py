"""The fused form of fake quantization, as the plain one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The rule for the parameters is that of ChooseQuantizationParams, in torch's QuantUtils.h.
_SMALLEST_SCALE = 6.1e-5


def _fused(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Any:
    if observer_on:
        return NotImplemented
    if not fake_quant_on:
        return input.clone()
    scale, zero = _parameters(running_min, running_max, quant_min, quant_max, symmetric_quant)
    if per_row_fake_quant:
        return torch.fake_quantize_per_channel_affine(
            input, scale, zero, ch_axis, quant_min, quant_max
        )
    return torch.fake_quantize_per_tensor_affine(input, scale, zero, quant_min, quant_max)


def _parameters(
    smallest: Tensor, largest: Tensor, low: int, high: int, is_symmetric: bool
) -> tuple[Tensor, Tensor]:
    """The fused kernel works its scale out anew on each call, from the range that it has seen."""
    least, most = (each.reshape(-1).double() for each in (smallest, largest))
    half, is_centred = (high - low) // 2, (least < 0) & (most > 0) & is_symmetric
    step = torch.maximum(-least / (half + 1), most / half)
    least = torch.where(is_centred, step * -(half + 1), least.clamp(max=0)).float().double()
    most = torch.where(is_centred, step * half, most.clamp(min=0)).float().double()
    scale = (most - least) / (high - low)
    scale = torch.where((1 / scale.float()) < torch.inf, scale, 0.1)
    zero = torch.where(is_centred, (low + high) / 2, low - least / scale)
    return scale.clamp(min=_SMALLEST_SCALE).float(), zero.round().clamp(low, high).int()


FUNCTIONS: dict[Any, Callable[..., Any]] = {torch.fused_moving_avg_obs_fake_quant: _fused}
