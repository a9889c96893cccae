"""Attention as an Attention node, with as little around it as the operands' ranges allow."""

from __future__ import annotations

from onnxscript_nanfix.formulas.attention import masks, special_rows
from onnxscript_nanfix.formulas.attention.layout import Layout
from onnxscript_nanfix.formulas.attention.problem import Problem
from onnxscript_nanfix.formulas.basics import NAN, cast, ints, size_of
from onnxscript_nanfix.formulas.tracing import Tensor, immune, op
from onnxscript_nanfix.graphs.typing import are_equal

_FACTORS_OF_DEAD_ROWS = {"zero": 0.0, "nan": NAN, "mean": 1.0}


def _times_rows(x: Tensor, factor: Tensor | None, problem: Problem, layout: Layout) -> Tensor:
    """`factor` has the axes of the mask."""
    if factor is None:
        return x
    shape = None if problem.mask is None else problem.mask.shape
    if not layout.q_heads or (shape is not None and len(shape) < 3):
        return x * factor
    if shape is not None and shape[-3] == 1:
        return x * op.Squeeze(factor, ints(-3))
    return layout.merged(layout.split(x, layout.q_heads) * layout.swapped(factor))


def _over_all_pairs(bias: Tensor, problem: Problem) -> Tensor:
    """The node doesn't broadcast a mask along its last two axes."""
    q, k, shape = problem.q, problem.k, problem.mask.shape  # type: ignore[union-attr]
    lengths = q.shape[-2], k.shape[-2]
    if shape is not None and len(shape) > 1 and all(map(are_equal, shape[-2:], lengths)):
        return bias
    return op.Expand(bias, op.Concat(size_of(q, -2), size_of(k, -2), axis=0))


def attention(problem: Problem) -> Tensor:
    """For a problem that `takes_a_node`."""
    q, options, bounds = problem.q, problem.options, problem.bounds
    heads = options.q_num_heads, options.kv_num_heads
    layout = Layout(q, problem.k, *heads, bool(options.is_grouped), bool(options.is_causal))
    mask = bias = None
    if problem.mask is not None:
        mask = masks.opened(problem.mask, bounds.mask, q.dtype)
        bias = _over_all_pairs(mask.bias, problem)
    if mask and mask.is_alive is not None and options.dead_rows == "mean":
        q = _times_rows(q, cast(mask.is_alive, q.dtype), problem, layout)

    packed = {"q_num_heads": heads[0], "kv_num_heads": heads[1]} if layout.q_heads else {}
    with immune("Attention", "mask nan"):
        y = op.Attention(
            q,
            problem.k,
            problem.v,
            bias,
            scale=options.scale,
            is_causal=options.is_causal,
            **packed,
        )[0]

    dead = _FACTORS_OF_DEAD_ROWS[options.dead_rows]
    if not bounds.has_finite_scores(problem.wide_dtype):
        # This finds the rows that the mask hides too.
        y, dead = special_rows.mended(y, problem, layout), 1.0
    elif bounds.may_hide_nan:
        y = special_rows.with_nan(y, problem, layout)
    if options.is_causal and not options.skips_later_keys and bounds.v.nan:
        y = special_rows.with_later_values(y, problem, layout)
    return _times_rows(y, mask.factor(dead) if mask else None, problem, layout)
