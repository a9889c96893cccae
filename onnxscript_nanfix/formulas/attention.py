"""Scaled dot-product attention whose fully masked rows are 0."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF, arange, cast, ints, select, size_of
from onnxscript_nanfix.formulas.tracing import BOOL, FLOAT, Tensor, immune, op
from onnxscript_nanfix.graphs.intervals import Range

# Marks the product that zeroes the dead rows, which `passes/sinking.py` moves on.
ROW_FACTOR = "pkg.onnxscript_nanfix.row_factor"
# ONNX Runtime's CUDA kernel hides a key whose mask is below -1e30.
_LOWEST_MASK = -(2.0**98)


def causal_mask(query: Tensor, key: Tensor) -> Tensor:
    """True where a query may see a key, aligned at the top left."""
    rows = op.Unsqueeze(arange(size_of(query, -2)), ints(1))
    return rows >= arange(size_of(key, -2))


def additive_mask(mask: Tensor, dtype: ir.DataType) -> Tensor:
    """0 where a boolean mask is true and -inf elsewhere, in a fraction of the time of `Where`."""
    return 1 - op.Reciprocal(cast(mask, dtype))


def repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    """Repeat each head of x, so that a group of query heads shares it."""
    heads = size_of(query, -3)
    return op.Gather(x, op.Div(arange(heads), op.Div(heads, size_of(x, -3))), axis=-3)


def has_any(keep: Tensor) -> Tensor:
    """Of each row. A sum, since the maximum of an empty row is -inf."""
    with immune("ReduceSum", "digits"):
        return op.ReduceSum(cast(keep, FLOAT), ints(-1)) > 0


def are_dead(scores: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Which rows have an infinite maximum, and which of those are all -inf or empty.

    Softmax is not asked, since kernels differ on such rows. A maximum may stop at the lowest finite
    value, so it is taken of scores that are too small to reach that. It may also pass over a NaN,
    and a sum doesn't.
    """
    with immune("ReduceSum", "digits"), immune("ReduceMax", "nan inf"):
        top = op.ReduceMax(scores * 0.25, ints(axis))
        return op.Abs(top) > float(scores.dtype.max) / 2, op.ReduceSum(scores, ints(axis)) <= 0


def lifted(bias: Tensor, *, centred: bool = False) -> Tensor:
    """A float mask with no finite row that an Attention node takes for hidden.

    Softmax ignores a shift. A row that swallowed the scores stays low enough to do so.

    Args:
        centred: Whether every other row is shifted to 0, so that a 16-bit sum keeps the scores.
    """
    # Neither changes the result: a NaN stays in its row, and so does -inf.
    with immune("ReduceMax", "nan inf"):
        top = op.ReduceMax(bias, ints(-1))
    top = op.Where(op.Abs(top) < INF, top, 0)
    if bias.dtype == ir.DataType.FLOAT16:
        return bias - top
    is_low = top < _LOWEST_MASK
    shift = top if centred else op.Where(is_low, top, 0)
    return bias - shift + select(is_low, _LOWEST_MASK, 0, bias.dtype)


def zero_dead_rows(output: Tensor, scores: Tensor, value: Tensor) -> Tensor:
    """Replace the rows of `output` whose scores are all -inf by what zero weights would give.

    A row with +inf is NaN. The selection is made on the output, which is much smaller.
    """
    is_infinite, is_dead = are_dead(scores, -1)
    with immune("ReduceSum Where", "digits"):
        # Zero weights still let a NaN or an infinity among the values through, as NaN.
        zeros = op.ReduceSum(value * 0.0, ints(-2))
        return op.Where(is_infinite, zeros / cast(is_dead, zeros.dtype), output)


def zero_rows_without_scores(output: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`zero_dead_rows` for a fused node, whose scores are never held, in linear time.

    The extremes of each feature over the keys bound a query's scores from above. All are -inf if
    that bound is. They are too if every key has an infinity, and none of those makes +inf or NaN.
    """

    def over_keys(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
        return repeat_heads(reduce(x, ints(-2)), q)

    with immune("ReduceSum Where", "digits"):
        terms = op.Max(q * over_keys(op.ReduceMax, k), q * over_keys(op.ReduceMin, k))
        bound = op.ReduceSum(terms, ints(-1))
        are_infinite = op.Equal(over_keys(op.ReduceMin, op.ReduceMax(op.Abs(k), ints(-1))), INF)
        dead = op.Or(op.Equal(bound, -INF), op.And(are_infinite, bound < INF))
        return op.Where(dead, cast(over_keys(op.ReduceSum, v * 0.0), output.dtype), output)


def bare_node(_output: Range, q: Range, k: Range) -> Callable[..., Tensor] | None:
    # Only `assume_finite` puts a finite value at the very limit.
    largest = float(FLOAT.max)
    is_small = q.size * k.size < largest * float(FLOAT.eps) or largest in (q.size, k.size)
    return (lambda output, *_: output) if is_small and not (q.inf or k.inf) else None


def _with_finite_mask(
    scores: Tensor, value: Tensor, mask: Tensor | None = None, *, may_be_dead: bool
) -> Tensor:
    """The graph that other tools fuse, with no NaN or infinity in it. Dead rows are zeroed last."""
    # A bias that leaves a score no weight, and that overflows with none.
    keep, far_below = None, float(scores.dtype.min) / 2
    if mask is not None and mask.dtype == BOOL:
        keep, scores = mask, scores + select(mask, 0, far_below, scores.dtype)
    elif mask is not None and may_be_dead:
        keep = mask > -INF
        scores += op.Where(keep, cast(mask, scores.dtype), far_below)
    elif mask is not None:
        scores += cast(mask, scores.dtype)
    output = op.MatMul(op.Softmax(scores, axis=-1), value)
    if keep is None or not may_be_dead:
        return output
    factor = cast(has_any(keep), output.dtype)
    if mask is not None and mask.shape is not None:
        factor.shape = ir.Shape([*mask.shape[:-1], 1])
    result = output * factor
    product: Any = result.producer()
    product.meta[ROW_FACTOR] = True
    return result


def short_form(
    scores: Range,
    value: Range,
    mask: Range | None = None,
    *,
    dtype: ir.DataType,
    may_be_dead: bool,
    is_boolean: bool,
) -> Callable[..., Tensor] | None:
    if mask is None:
        # Only scores of -inf make a dead row, and the plain graph passes a NaN on.
        is_plain = not scores.minus_inf and not value.inf
        return functools.partial(_with_finite_mask, may_be_dead=False) if is_plain else None
    largest = float(dtype.max)
    # No mask makes such a score overflow. Only `assume_finite` puts a finite one at the very limit.
    is_small = scores.size < largest * float(dtype.eps) / 8 or scores.size == largest
    if not (scores.is_finite and is_small and value.is_finite) or mask.nan or mask.plus_inf:
        return None
    if not is_boolean:
        # A finite mask stays as it is. One with -inf must leave room below its other values.
        may_be_dead = mask.minus_inf
        if may_be_dead and mask.size > largest / 8:
            return None
    return functools.partial(_with_finite_mask, may_be_dead=may_be_dead)
