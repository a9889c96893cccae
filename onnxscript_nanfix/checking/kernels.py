"""A second opinion from eager, whose answers vary with its kernel and the processor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from onnxscript_nanfix import _upstream


def _spread(x: torch.Tensor) -> torch.Tensor:
    """The same values with gaps between them, which no vectorized loop takes."""
    if x.layout != torch.strided or not x.is_floating_point() or x.dim() == 0:
        return x
    strides = [2 * stride for stride in torch.empty_like(x).stride()]
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _on_spread_operands(operator: Any, args: Any, kwargs: Any) -> Any:
    if _upstream.is_pointwise(operator) and not _upstream.mutates(operator):
        args = _upstream.pytree().tree_map_only(torch.Tensor, _spread, args)
    return operator(*args, **kwargs)


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Run eager on its plain kernels: no vector loops, no oneDNN, no fused attention."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        _upstream.intercepting(_on_spread_operands),
    ):
        yield
