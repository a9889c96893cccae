"""Attention as two products and a Softmax, in the shape that other tools fuse where it can be."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.attention import masks, special_rows
from onnxscript_nanfix.formulas.attention.layout import Layout, repeat_heads
from onnxscript_nanfix.formulas.attention.problem import Problem
from onnxscript_nanfix.formulas.basics import INF, cast, ints, select, swapped
from onnxscript_nanfix.formulas.tracing import BOOL, FLOAT, HALVES, Tensor, immune, op
from onnxscript_nanfix.graphs.typing import are_equal

# Marks the product that zeroes the dead rows, which `passes.attention.sinking.py` moves on.
ROW_FACTOR = "pkg.onnxscript_nanfix.row_factor"


def are_dead(scores: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Which rows have an infinite maximum, and which of those are all -inf or empty.

    Softmax is not asked, since kernels differ on such rows. A maximum may stop at the lowest finite
    value, so it is taken of scores that are too small to reach that. It may also pass over a NaN,
    and a sum doesn't.
    """
    with immune("ReduceSum", "digits"), immune("ReduceMax", "nan inf"):
        top = op.ReduceMax(scores * 0.25, ints(axis))
        return op.Abs(top) > float(scores.dtype.max) / 2, op.ReduceSum(scores, ints(axis)) <= 0


def _zero_dead_rows(output: Tensor, scores: Tensor, value: Tensor) -> Tensor:
    """Replace the rows of `output` whose scores are all -inf by what zero weights would give.

    A row with +inf is NaN. The selection is made on the output, which is much smaller.
    """
    is_infinite, is_dead = are_dead(scores, -1)
    with immune("ReduceSum Where", "digits"):
        # Zero weights still let a NaN or an infinity among the values through, as NaN.
        zeros = op.ReduceSum(value * 0.0, ints(-2))
        return op.Where(is_infinite, zeros / cast(is_dead, zeros.dtype), output)


def _in_dtype(problem: Problem, dtype: ir.DataType) -> Problem:
    def converted(x: Tensor) -> Tensor:
        result = cast(x, dtype)
        result.shape = x.shape
        return result

    q, k, v = map(converted, (problem.q, problem.k, problem.v))
    return dataclasses.replace(problem, q=q, k=k, v=v)


def _for_each_query_head(x: Tensor, problem: Problem) -> Tensor:
    is_short = problem.options.is_grouped and not are_equal(x.shape[-3], problem.q.shape[-3])
    return repeat_heads(x, problem.q) if is_short else x


def _scores(problem: Problem) -> Tensor:
    keys = swapped(_for_each_query_head(problem.k, problem), len(problem.k.shape), -2, -1)
    scale = problem.options.scale
    return op.MatMul(problem.q if scale == 1 else problem.q * scale, keys)


def _short_dtype(problem: Problem) -> ir.DataType | None:
    """The narrowest in which the scores are finite or NaN, so that only a mask can kill a row."""
    bounds, mask, own = problem.bounds, problem.mask, problem.q.dtype
    if mask is not None and problem.options.is_causal:
        return None
    if own in HALVES and bounds.has_finite_scores(own) and (mask is None or mask.dtype != FLOAT):
        return own
    # A subnormal weight that a kernel takes for 0 shows on an infinite value. Eager's fused kernel
    # rounds the weights of 16-bit values, and so has none either.
    if bounds.v.inf and own not in HALVES:
        return None
    return problem.wide_dtype if bounds.has_finite_scores(problem.wide_dtype) else None


def _bias_and_factor(problem: Problem, mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """What to add to the scores, and what to multiply the result's rows by."""
    dtype, known = problem.q.dtype, problem.bounds.mask
    is_wide, far_below = dtype not in HALVES, float(dtype.min) / 2
    # With no infinity in the graph, the ranges of what follows stay finite.
    if mask.dtype == BOOL and (is_wide or problem.bounds.has_room(dtype)):
        return select(mask, 0, far_below, dtype), cast(masks.has_any(mask), dtype)
    mask = mask if mask.dtype == BOOL else cast(mask, dtype)
    if is_wide and not known.minus_inf:
        return mask, None
    if is_wide and known.size < -far_below / 4:
        keep = masks.kept(mask)
        return op.Where(keep, mask, far_below), cast(masks.has_any(keep), dtype)
    # Softmax passes a NaN on by itself.
    prepared = masks.prepared(mask, dataclasses.replace(known, nan=False), dtype)
    return prepared.bias, prepared.factor(0)


def _short(problem: Problem) -> Tensor:
    scores, mask, factor = _scores(problem), problem.mask, None
    if problem.options.is_causal:
        # Every row sees the first key.
        visible = masks.causal_mask(problem.q, problem.k)
        has_room = scores.dtype not in HALVES or problem.bounds.has_room(scores.dtype)
        hidden = float(scores.dtype.min) / 2 if has_room else -INF
        if problem.options.skips_later_keys and problem.bounds.may_hide_nan:
            scores = op.Where(visible, scores, hidden)
        else:
            scores += select(visible, 0, hidden, scores.dtype)
    elif mask is not None:
        bias, factor = _bias_and_factor(problem, mask)
        scores += bias
    # Only a mask brings +inf.
    is_tame = mask is None or mask.dtype == BOOL or not problem.bounds.mask.plus_inf
    with immune("Softmax", "inf tail" if is_tame else "tail"):
        output = op.MatMul(op.Softmax(scores, axis=-1), _for_each_query_head(problem.v, problem))
    if factor is None or mask is None:
        return output
    if mask.shape is not None:
        factor.shape = ir.Shape([*mask.shape[:-1], 1])
    result = output * factor
    product: Any = result.producer()
    product.meta[ROW_FACTOR] = True
    return result


def _long(given: Problem, drop: Callable[[Tensor], Tensor] | None) -> Tensor:
    """Right for any operands."""
    problem = _in_dtype(given, given.wide_dtype)
    scores, options = _scores(problem), problem.options
    if problem.mask is not None:
        scores += masks.additive(problem.mask, scores.dtype)
    if options.is_causal:
        visible = masks.causal_mask(problem.q, problem.k)
        if options.skips_later_keys:
            scores = op.Where(visible, scores, -INF)
        else:
            scores += select(visible, 0, -INF, scores.dtype)
    with immune("Softmax", "inf tail" if given.q.dtype in HALVES else "inf"):
        weights = op.Softmax(scores, axis=-1)
    values = _for_each_query_head(problem.v, problem)
    output = op.MatMul(drop(weights) if drop else weights, values)

    mask, bounds = problem.mask, problem.bounds
    is_mask_tame = mask is None or mask.dtype == BOOL or not bounds.mask.plus_inf
    if given.q.dtype != ir.DataType.FLOAT16 or options.is_causal or not is_mask_tame:
        return _zero_dead_rows(output, scores, values)
    # These scores can't overflow, so they need not be read again, and other tools can fuse them.
    q = problem.q * options.scale if options.scale <= 0 else problem.q
    bounds = dataclasses.replace(bounds, overflows=False)
    problem = dataclasses.replace(problem, q=q, bounds=bounds)
    layout = Layout(q, problem.count_keys(), is_grouped=bool(options.is_grouped))
    return special_rows.mended(output, problem, layout)


def holds_wide_scores(problem: Problem) -> bool:
    """Whether those of 16-bit operands take twice their memory, and a GPU twice its time."""
    return problem.q.dtype in HALVES and _short_dtype(problem) != problem.q.dtype


def attention(problem: Problem, drop: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """`drop` is applied to the weights."""
    dtype = None if drop else _short_dtype(problem)
    output = _long(problem, drop) if dtype is None else _short(_in_dtype(problem, dtype))
    return cast(output, problem.q.dtype)
