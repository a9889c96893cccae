"""Kernels that keep the axes dynamic which torch's own would fix for no reason.

Its `max_pool1d` reads the length as a plain number, unless a gradient is wanted. `gradient` and
`embedding_bag` read a size in that way only to check an argument, and `cross_entropy_loss` for a
factor that its translation works out anew. Fake quantization takes no dynamic shape at all.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.utils._pytree import tree_map

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _without_guards(overload: Any, *args: Any, **kwargs: Any) -> Any:
    sizes = getattr(detect_fake_mode(args), "shape_env", None)
    with sizes.suppress_guards() if sizes else contextlib.nullcontext():
        return overload._op_dk(COMPOSITE, *args, **kwargs)


def _max_pool1d(*args: Any, **kwargs: Any) -> Any:
    return aten.max_pool1d_with_indices(*args, **kwargs)[0]


def _fake_quantize(x: Any, scale: Any, zero_point: Any, low: int, high: int) -> Any:
    steps = (x * (1 / scale)).round() + zero_point
    return ((steps.clamp(low, high) - zero_point) * scale).to(x.dtype).reshape(x.shape)


def _fake_quantize_per_channel(x: Any, scale: Any, zero_point: Any, axis: int, *ends: int) -> Any:
    shape = [-1 if each == axis % x.ndim else 1 for each in range(x.ndim)]
    return _fake_quantize(x, scale.view(shape), zero_point.view(shape), *ends)


def recurrent_layer(original: Any, x: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    """torch 2.11 can't compile the loop for a state that is a view into that of all layers."""
    return original(x, tree_map(torch.clone, state), *args, **kwargs)


def lstm_layer(original: Any, *args: Any, **kwargs: Any) -> Any:
    """torch 2.11 squeezes the wrong axis of the last state, which so has one too many."""
    output, state = recurrent_layer(original, *args, **kwargs)
    return output, tuple(each[0] if each.ndim == 3 else each for each in state)


def for_dynamic_axes() -> dict[Any, Callable[..., Any]]:
    """By overload, its kernel for the dispatch key `COMPOSITE`."""
    checking = [aten.embedding_bag.padding_idx, aten.cross_entropy_loss.default]
    # An older torch can't size the slices in `gradient` unless the axis is fixed.
    if torch.__version__ >= "2.13":
        checking += [getattr(aten.gradient, name) for name in aten.gradient.overloads()]
    kernels: dict[Any, Callable[..., Any]]
    kernels = {overload: functools.partial(_without_guards, overload) for overload in checking}
    kernels[aten.fake_quantize_per_tensor_affine.default] = _fake_quantize
    kernels[aten.fake_quantize_per_tensor_affine.tensor_qparams] = _fake_quantize
    kernels[aten.fake_quantize_per_channel_affine.default] = _fake_quantize_per_channel
    return {**kernels, aten.max_pool1d.default: _max_pool1d}
