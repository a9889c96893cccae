"""What torch's Transformer modules compute where no gradient is wanted.

Eager then takes fused paths with answers of their own, and torch.export never follows them there.
Each function here takes a module's ordinary `forward`, and runs it wherever eager would. The
conditions are those in torch/nn/modules/transformer.py and activation.py.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_RELU = 1


def _may_fuse(module: nn.Module, x: Tensor) -> bool:
    wants_gradient = any(each.requires_grad for each in (x, *module.parameters()))
    return (
        torch.backends.mha.get_fastpath_enabled()
        and x.dim() == 3
        and not module.training
        and not torch.is_autocast_enabled()
        and not (torch.is_grad_enabled() and wants_gradient)
    )


def _has_fused_form(attention: nn.MultiheadAttention) -> bool:
    return (
        attention.batch_first
        and attention._qkv_same_embed_dim
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
    )


def _hidden(mask: Tensor | None) -> Tensor | None:
    """The fused kernels add no mask. They hide a key wherever it is not 0."""
    return mask if mask is None or mask.dtype == torch.bool else mask != 0


def _sees_no_key(heads: int, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    """[batch, queries, 1]: whether all keys are hidden in any head. Axes of 1 broadcast."""
    parts = [] if padding is None else [padding[:, None, None]]
    if mask is not None:
        parts.append(mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (-1, heads)))
    hidden = parts[0] if len(parts) == 1 else parts[0] | parts[1]
    return hidden.all(-1, keepdim=True).any(1)


def attention(
    forward: Callable[..., Any],
    self: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Any:
    """Fused, it ignores `is_causal`, and gives NaN for a query that sees no key."""
    given = query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights
    masks = [each for each in (attn_mask, key_padding_mask) if each is not None]
    is_fused = (
        query is key is value
        and _may_fuse(self, query)
        and _has_fused_form(self)
        and query.dtype == self.in_proj_weight.dtype
        and self.bias_k is None
        and not self.add_zero_attn
        and not any(each.is_floating_point() for each in masks)
    )
    output, weights = forward(self, *given, is_causal and not is_fused)
    if is_fused and masks:
        is_blind = _sees_no_key(self.num_heads, attn_mask, key_padding_mask)
        output = output.masked_fill(is_blind, math.nan)
    return output, weights


def encoder_layer(
    forward: Callable[..., Any],
    self: nn.TransformerEncoderLayer,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """Fused, it takes every mask for a boolean one, and every GELU for the exact one."""
    is_fused = (
        _may_fuse(self, src)
        and _has_fused_form(self.self_attn)
        and self.activation_relu_or_gelu
        and self.norm1.eps == self.norm2.eps
        and not any(each._forward_hooks or each._forward_pre_hooks for each in self.modules())
    )
    if not is_fused:
        return forward(self, src, src_mask, src_key_padding_mask, is_causal)
    mask, padding = _hidden(src_mask), _hidden(src_key_padding_mask)
    activation = F.relu if self.activation_relu_or_gelu == _RELU else F.gelu

    def attend(x: Tensor) -> Tensor:
        return self.self_attn(x, x, x, padding, need_weights=False, attn_mask=mask)[0]

    def feed(x: Tensor) -> Tensor:
        return self.linear2(activation(self.linear1(x)))

    if self.norm_first:
        x = src + attend(self.norm1(src))
        return x + feed(self.norm2(x))
    x = self.norm1(src + attend(src))
    return self.norm2(x + feed(x))


def encoder(
    forward: Callable[..., Any],
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Fused, it cuts the padding off before the layers, and puts zeros in its place after them."""
    may_cut = getattr(self, "use_nested_tensor", False) and _may_fuse(self.layers[0], src)
    padding = _hidden(src_key_padding_mask) if may_cut and mask is None else None
    if padding is None:
        return forward(self, src, mask, src_key_padding_mask, is_causal)
    lengths = (~padding).sum(1, keepdim=True)
    cut = torch.arange(padding.shape[1], device=padding.device) >= lengths
    if getattr(self, "mask_check", True):
        # It cuts nothing unless every row has its padding at the end.
        cut = cut & (cut == padding).all()
    else:
        padding = cut
    x = src.masked_fill(cut[..., None], 0)
    for layer in self.layers:
        x = layer(x, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    x = x.masked_fill(cut[..., None], 0)
    return x if self.norm is None else self.norm(x)


FORWARDS: dict[type[nn.Module], Callable[..., Any]] = {
    nn.MultiheadAttention: attention,
    nn.TransformerEncoderLayer: encoder_layer,
    nn.TransformerEncoder: encoder,
}
