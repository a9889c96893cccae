"""Scaled dot-product attention, and through it MultiheadAttention and the Transformer layers."""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas import attention
from onnxscript_nanfix.formulas.basics import INF, cast, ints, select, size_of, swapped, widened
from onnxscript_nanfix.formulas.shortcuts import or_shorter
from onnxscript_nanfix.formulas.tracing import BOOL, DOUBLE, HALVES, Tensor, immune, op, tracer
from onnxscript_nanfix.ops import sampling
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import as_dtype, at_least_1d, in_rank_of, rank

ATTENTION = declare(
    "attention",
    "A fully masked row comes out as NaN or as the mean of all values, and a real NaN is hidden.",
    Witness(
        "F.scaled_dot_product_attention(x, x, x, attn_mask=mask)",
        {"x": [[[[1.0, 2.0], [3.0, 4.0]]]], "mask": [[False, False], [False, True]]},
    ),
    ulp=16,
)


def _fits_attention_node(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether ONNX's Attention takes these: it doesn't broadcast, and its scale is a float32."""
    if query.dtype == DOUBLE or not rank(query) == rank(key) == rank(value) == 4:
        return False
    batches, heads = ([x.shape[axis] for x in (query, key, value)] for axis in (0, 1))

    def broadcasts(sizes: list[Any]) -> bool:
        return 1 in sizes and any(size != 1 for size in sizes)

    if enable_gqa:
        return not broadcasts(batches) and heads[1] == heads[2]
    return not broadcasts(batches) and not broadcasts(heads)


def _node_mask(mask: Tensor, dtype: ir.DataType) -> tuple[Tensor, Tensor]:
    """An additive mask with no row that the Attention node takes for dead, and the dead rows.

    The node zeroes a row whose mask is all -inf or very low, NaN or not. Eager lets a NaN through,
    and takes a low finite value for a number like any other.
    """
    if mask.dtype == BOOL:
        bias, keep = select(mask, 0, -INF, dtype), mask
    else:
        bias = cast(mask, dtype)
        bias, keep = attention.lifted(bias, centred=dtype in HALVES), op.Not(op.Equal(bias, -INF))
    dead = op.Not(attention.has_any(keep))
    return op.Where(dead, 0, bias), dead


def _attention_node(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    if scale is not None and scale <= 0:
        # The node takes the square root of its scale, and 0 for the default.
        query, scale = query * scale, 1.0
    if mask is None:
        return op.Attention(query, key, value, scale=scale, is_causal=is_causal)[0]

    bias, dead = _node_mask(mask, query.dtype)
    # The node doesn't broadcast a mask along its last two axes.
    bias = op.Expand(bias, op.Concat(size_of(query, -2), size_of(key, -2), axis=0))
    with immune("Attention", "mask"):
        output = op.Attention(query, key, value, bias, scale=scale, is_causal=is_causal)[0]
    # Multiplied, not selected, so that a NaN in a dead row shows.
    return output * cast(op.Not(dead), query.dtype)


def _scale(q: Tensor, given: Tensor | float | None) -> Tensor:
    if given is not None:
        return cast(given, q.dtype)
    return op.Reciprocal(op.Sqrt(cast(op.Squeeze(size_of(q, -1), ints(0)), q.dtype)))


def _is_fused_in_eager(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return rank(query) == rank(key) == rank(value) == 4 and query.shape[-1] == value.shape[-1]


@translates(ATTENTION, "scaled_dot_product_attention")
def aten_scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Tensor | float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if (
        tracer().opset >= 23
        and dropout_p == 0
        and isinstance(scale, float | int | None)
        and _fits_attention_node(query, key, value, enable_gqa)
    ):
        output = _attention_node(query, key, value, attn_mask, is_causal, scale)
        if any(0 in each.shape for each in (query, key, value)):
            return output
        q = widened(query) * _scale(widened(query), scale)
        whole = attention.zero_rows_without_scores(output, q, widened(key), widened(value))
        return or_shorter(whole, attention.bare_node, output, query, key)

    q, k, v = widened(query), widened(key), widened(value)
    if enable_gqa:
        k, v = (
            x if given.shape[-3] == query.shape[-3] else attention.repeat_heads(x, q)
            for x, given in ((k, key), (v, value))
        )
    scores = plain = op.MatMul(q * _scale(q, scale), swapped(k, rank(key), -2, -1))

    if attn_mask is not None:
        as_bias = attention.additive_mask if attn_mask.dtype == BOOL else cast
        scores += as_bias(attn_mask, q.dtype)
    if is_causal:
        visible = attention.causal_mask(q, k)
        # Eager's fused kernel never reads a later key. Its plain one adds -inf to the score.
        if _is_fused_in_eager(query, key, value):
            scores = op.Where(visible, scores, -INF)
        else:
            scores += select(visible, 0, -INF, q.dtype)

    # Eager's fused kernel rounds the weights of 16-bit values, and so has no subnormal ones either.
    with immune("Softmax", "inf tail" if query.dtype in HALVES else "inf"):
        weights = op.Softmax(scores, axis=-1)
    # Eager drops weights whenever it is given a ratio, in `eval()` too.
    dropped = sampling.dropped(weights, dropout_p)[0] if dropout_p else weights
    output = attention.zero_dead_rows(op.MatMul(dropped, v), scores, v)
    masks = ([] if attn_mask is None else [attn_mask]) + ([visible] if is_causal else [])
    if not dropout_p and len(masks) < 2:
        # The first key is visible to every query of a causal mask.
        choose = functools.partial(
            attention.short_form,
            dtype=q.dtype,
            may_be_dead=attn_mask is not None,
            is_boolean=all(each.dtype == BOOL for each in masks),
        )
        output = or_shorter(output, choose, plain, v, *masks)
    return cast(output, query.dtype)


@translates(ATTENTION, "_safe_softmax")
def aten__safe_softmax(self: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    """What a program that was decomposed before the export has in place of attention."""
    x = as_dtype(self, dtype)
    scores = widened(at_least_1d(x))
    weights, dead = op.Softmax(scores, axis=dim), op.And(*attention.are_dead(scores, dim))
    return in_rank_of(self, cast(op.Where(dead, 0, weights), x.dtype))
