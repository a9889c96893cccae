"""Choosing eager's kernels, whose answers and speed vary with the processor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from onnxscript_nanfix.capture.calls import intercepting, is_pointwise, mutates, packet_name, pytree

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "convolution")
_HALVES = (torch.float16, torch.bfloat16)


def _spread(x: torch.Tensor) -> torch.Tensor:
    """The same values with gaps between them, which no vectorized loop takes."""
    if x.layout != torch.strided or not x.is_floating_point() or x.dim() == 0:
        return x
    strides = [2 * stride for stride in torch.empty_like(x).stride()]
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _on_spread_operands(operator: Any, args: Any, kwargs: Any) -> Any:
    if is_pointwise(operator) and not mutates(operator):
        args = pytree.tree_map_only(torch.Tensor, _spread, args)
    return operator(*args, **kwargs)


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Run eager on its plain kernels: no vector loops, no oneDNN, no fused attention."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        intercepting(_on_spread_operands),
    ):
        yield


def _in_float32(operator: Any, args: Any, kwargs: Any) -> Any:
    is_product = packet_name(operator) in _PRODUCTS and not mutates(operator)
    dtypes = {each.dtype for each in args if torch.is_tensor(each)} if is_product else ()
    if len(dtypes) != 1 or args[0].dtype not in _HALVES or not args[0].is_cpu:
        return operator(*args, **kwargs)
    wide = (each.float() if torch.is_tensor(each) else each for each in args)
    return operator(*wide, **kwargs).to(args[0].dtype)


def fast_products(tensors: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """If any of these has 16 bits, compute such products in float32 and round them once.

    Eager accumulates in float32 too, but on most processors takes a hundred times as long.
    """
    if any(torch.is_tensor(each) and each.dtype in _HALVES for each in tensors):
        return intercepting(_in_float32)
    return contextlib.nullcontext()
