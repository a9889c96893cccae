"""Scaled dot-product attention, and through it MultiheadAttention and the Transformer layers."""

from __future__ import annotations

import dataclasses
import math

from onnxscript_nanfix.formulas.attention import fused, plain
from onnxscript_nanfix.formulas.attention.problem import PLACEHOLDER, Options, Problem
from onnxscript_nanfix.formulas.basics import cast, ints, size_of, widened
from onnxscript_nanfix.formulas.shortcuts import or_later
from onnxscript_nanfix.formulas.tracing import DOUBLE, Tensor, op, tracer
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


def _is_fused_in_eager(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return rank(query) == rank(key) == rank(value) == 4 and query.shape[-1] == value.shape[-1]


def _scaled(q: Tensor, scale: Tensor | float | None) -> Tensor:
    wide = widened(q)
    if scale is None:
        scale = op.Reciprocal(op.Sqrt(cast(op.Squeeze(size_of(q, -1), ints(0)), wide.dtype)))
    return wide * cast(scale, wide.dtype)


def _shaped_as(given: Tensor, x: Tensor) -> Tensor:
    x.shape = given.shape
    return x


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
    q, k, v, width = query, key, value, query.shape[-1]
    if scale is None and isinstance(width, int):
        scale = 1 / math.sqrt(width or 1)
    if not isinstance(scale, float | int) or q.dtype == DOUBLE:
        # No attribute holds such a scale.
        q, scale = _shaped_as(q, _scaled(q, scale)), 1.0
        k, v = _shaped_as(k, widened(k)), _shaped_as(v, widened(v))
    options = Options(
        float(scale),
        int(is_causal),
        is_grouped=int(enable_gqa),
        skips_later_keys=int(_is_fused_in_eager(query, key, value)),
    )
    problem = Problem(q, k, v, attn_mask, options)
    if dropout_p:
        # Eager drops weights whenever it is given a ratio, in `eval()` too.
        output = plain.attention(problem, lambda weights: sampling.dropped(weights, dropout_p)[0])
        return cast(output, query.dtype)
    takes_a_node = problem.takes_a_node(tracer().opset, is_for_cuda=tracer().is_for_cuda)
    output = fused.attention(problem) if takes_a_node else plain.attention(problem)
    operands = (q, k, v) if attn_mask is None else (q, k, v, attn_mask)
    attributes = dataclasses.asdict(options) | {"ranks": [rank(each) for each in operands]}
    return cast(or_later(output, PLACEHOLDER, attributes, *operands), query.dtype)


@translates(ATTENTION, "_safe_softmax")
def aten__safe_softmax(self: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    """What a program that was decomposed before the export has in place of attention."""
    x = as_dtype(self, dtype)
    scores = widened(at_least_1d(x))
    weights, dead = op.Softmax(scores, axis=dim), op.And(*plain.are_dead(scores, dim))
    return in_rank_of(self, cast(op.Where(dead, 0, weights), x.dtype))
