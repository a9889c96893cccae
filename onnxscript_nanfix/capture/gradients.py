"""Gradients inside `forward`.

torch.export traces above autograd, where it can't see what a backward pass reads. Such a model is
traced below it. Its backward operators have decompositions in torch, but for those here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import get_decompositions

aten = torch.ops.aten
FUNCTIONS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward, torch._make_dual)


class NeedsToGoBelow(BaseException):
    """The model has called one of `FUNCTIONS`, or torch has lost track of it inside `vmap`."""


def below_autograd(original: Any, *args: Any, **kwargs: Any) -> Any:
    """For `make_fx`."""
    return original(
        *args, **kwargs | {"pre_dispatch": False, "decomposition_table": _decompositions()}
    )


def _each(values: Sequence[Any], count: int) -> list[Any]:
    return list(values) * (count // len(values))


def _resized(x: Tensor, starts: Sequence[Any], sizes: Sequence[Any]) -> Tensor:
    """Its last axes from these starts on, and cut or filled with zeros to these sizes."""
    axes = zip(starts, sizes, x.shape[-len(sizes) :], strict=True)
    widths = [(-start, size + start - length) for start, size, length in axes]
    return F.pad(x, [width for pair in reversed(widths) for width in pair])


def _convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    count = x.ndim - 2
    stride, padding, dilation = (_each(each, count) for each in (stride, padding, dilation))
    zeros, found = [0] * count, list[Tensor | None]([None] * 3)
    if wanted[0]:
        # How far a transposed convolution falls short depends on the size, so it is padded apart.
        given, starts = (padding, zeros) if transposed else (zeros, padding)
        back = aten.convolution(
            grad, weight, None, stride, given, dilation, not transposed, zeros, groups
        )
        found[0] = _resized(back, starts, x.shape[2:])
    if wanted[1]:
        # A convolution that sums over the batch, as it otherwise does over channels.
        image, kernel = (grad, x) if transposed else (x, grad)
        image = image.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        sums = aten.convolution(
            image, kernel.transpose(0, 1), None, dilation, padding, stride, False, zeros, groups
        )
        found[1] = _resized(sums, zeros, weight.shape[2:]).transpose(0, 1)
    if wanted[2]:
        found[2] = grad.sum([0, *range(2, grad.ndim)])
    return tuple(found)


def _max_pool_backward(grad: Tensor, x: Tensor, *rest: Any, count: int) -> Tensor:
    flat = torch.zeros_like(x).flatten(-count)
    return flat.scatter_add(-1, rest[-1].flatten(-count), grad.flatten(-count)).reshape(x.shape)


def _transposed_pool(grad: Tensor, x: Tensor, axis: int, starts: Tensor, ends: Tensor) -> Tensor:
    """Along one axis, each result's gradient goes to all the places of its window."""
    places = torch.arange(x.shape[axis], device=x.device)
    inside = (places >= starts[:, None]) & (places < ends[:, None])
    windows, targets = inside.nonzero().unbind(1)
    sizes = [x.shape[axis] if a == axis % x.ndim else n for a, n in enumerate(grad.shape)]
    return grad.new_zeros(sizes).index_add(axis, targets, grad.index_select(axis, windows))


def _along(values: Tensor, axis: int) -> Tensor:
    return values.reshape(-1, *[1] * (-1 - axis))


def _avg_pool_backward(
    grad: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    _ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
    *,
    count: int,
) -> Tensor:
    given = (_each(each, count) for each in (kernel, stride or kernel, padding))
    for axis, width, step, margin in zip(range(-count, 0), *given, strict=True):
        starts = torch.arange(grad.shape[axis], device=x.device) * step - margin
        outside = margin if counts_padding else 0
        ends = (starts + width).clamp(max=x.shape[axis] + outside)
        shares = grad if divisor else grad / _along(ends - starts.clamp(min=-outside), axis)
        grad = _transposed_pool(shares, x, axis, starts, ends)
    return grad / divisor if divisor else grad


def _adaptive_avg_pool_backward(grad: Tensor, x: Tensor, *, count: int) -> Tensor:
    for axis in range(-count, 0):
        length, windows = x.shape[axis], grad.shape[axis]
        numbers = torch.arange(windows, device=x.device)
        starts, ends = numbers * length // windows, ((numbers + 1) * length - 1) // windows + 1
        grad = _transposed_pool(grad / _along(ends - starts, axis), x, axis, starts, ends)
    return grad


def _replication_pad_backward(grad: Tensor, x: Tensor, padding: Sequence[Any]) -> Tensor:
    for number, before in enumerate(padding[::2], 1):
        places = torch.arange(grad.shape[-number], device=x.device) - before
        blank = grad.new_zeros(*grad.shape[:-number], *x.shape[-number:])
        grad = blank.index_add(-number, places.clamp(0, x.shape[-number] - 1), grad)
    return grad


def _cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, distances: Tensor) -> Tensor:
    """Where two points coincide, eager takes the slope for 0."""
    offsets, distances = x1[..., None, :] - x2[..., None, :, :], distances[..., None]
    if p in (0, 1, math.inf):
        slopes = offsets.sign() * (offsets.abs() == distances if p == math.inf else p)
    else:
        slopes = offsets.sign() * (offsets.abs() / distances) ** (p - 1)
        slopes = slopes.masked_fill((distances == 0) | (offsets == 0), 0)
    return (slopes * grad[..., None]).sum(-2)


def _decompositions() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {
        aten.convolution_backward.default: _convolution_backward
    }
    pools: dict[str, Callable[..., Any]] = {
        "max_pool{}d_with_indices_backward": _max_pool_backward,
        "avg_pool{}d_backward": _avg_pool_backward,
        "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
    }
    for name, function in pools.items():
        for count in (2, 3):
            overload = getattr(aten, name.format(count)).default
            found[overload] = functools.partial(function, count=count)
    for count in (1, 2, 3):
        found[getattr(aten, f"replication_pad{count}d_backward").default] = (
            _replication_pad_backward
        )
    found[aten._cdist_backward.default] = _cdist_backward
    # The exporter would pass over torch's own for these, since they have kernels too.
    found |= get_decompositions([aten.silu_backward, aten.mish_backward])
    # Their translations don't compute the total weight, which only a backward pass reads.
    return found | get_decompositions([aten.nll_loss_forward, aten.nll_loss2d_forward])
