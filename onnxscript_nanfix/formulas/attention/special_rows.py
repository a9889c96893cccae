"""Mend the rows that have no finite score, without the scores and in linear time.

Such a row is NaN if any score is NaN or +inf. Otherwise all are -inf, and its weights are 0.
Kernels give either answer to both. The operands' products must not overflow, as those of float16
don't in float32.
"""

from __future__ import annotations

from onnxscript_nanfix.formulas.attention import masks
from onnxscript_nanfix.formulas.attention.layout import Layout, finite_rows, over_features
from onnxscript_nanfix.formulas.attention.problem import Problem
from onnxscript_nanfix.formulas.basics import INF, NAN, cast, ints, sliced, widened
from onnxscript_nanfix.formulas.tracing import Tensor, immune, op


def _special_part(x: Tensor) -> Tensor:
    """0 in place of every finite element."""
    with immune("Clip", "nan inf bound"):
        return x - op.Clip(x, float(x.dtype.min), float(x.dtype.max))


def _shrinking(problem: Problem) -> float:
    """A factor for the sums of the keys, so that no finite one overflows with a finite query."""
    dtype, bounds = problem.q.dtype, problem.bounds
    room = float(dtype.max) / max(bounds.q.size, 1) / max(bounds.k.size, 1) / 2
    return min(1, max(room, float(dtype.tiny)))


def _common_signs(k: Tensor, layout: Layout) -> Tensor:
    """For each feature, the sign that all keys have there, or else 0."""
    with immune("Sign", "nan"), immune("ReduceSum", "digits"):
        signs, axis = op.Sign(k), layout.length_axis
        # A sum, since there may be no key.
        first = op.ReduceSum(sliced(signs, axis, 0, 1), ints(axis))
    return op.Where(op.Equal(layout.over_earlier_keys(signs - first), 0), first, 0)


def _sees_no_finite_key(problem: Problem, k: Tensor, layout: Layout) -> Tensor:
    are_finite, mask = cast(finite_rows(k), k.dtype), problem.mask
    if mask is None:
        return layout.repeated(op.Equal(layout.over_earlier_keys(are_finite), 0))
    keep, shape = cast(masks.kept(mask), k.dtype), mask.shape
    if not problem.mask_spans(-1):
        keep = op.Expand(keep, op.Concat(ints(1), layout.keys, axis=0))

    def sees_none(flags: Tensor) -> Tensor:
        return layout.swapped(op.Equal(op.MatMul(keep, layout.swapped(flags)), 0))

    if shape is not None and (len(shape) < 3 or shape[-3] == 1):
        return layout.repeated(sees_none(are_finite))
    return sees_none(layout.repeated(are_finite))


def _overflow_downwards(q: Tensor, k: Tensor, layout: Layout) -> Tensor:
    """The rows whose scores are all -inf by the bound that the extremes of each feature give."""
    axes = ints(layout.length_axis)
    # A NaN is found by the other sums, and an infinity needs no bound.
    with immune("ReduceMax ReduceMin Max", "nan inf"), immune("ReduceSum", "digits"):
        q, k = widened(q), widened(k)
        high, low = (layout.repeated(reduce(k, axes)) for reduce in (op.ReduceMax, op.ReduceMin))
        return op.Equal(op.ReduceSum(op.Max(q * high, q * low), ints(-1)), -INF)


def mended(y: Tensor, problem: Problem, layout: Layout) -> Tensor:
    """`y` need be right only in the rows that see a finite score.

    A score that is not finite has a term that isn't. Whether any such term of a row is NaN or +inf
    shows in the query's product with the sum of the keys. For an infinity in the query itself, it
    shows in the product with the signs that all keys have in common.
    """
    bounds = problem.bounds
    q, y = (layout.split(x, layout.q_heads) for x in (problem.q, y))
    k, v = (layout.split(x, layout.k_heads) for x in (problem.k, problem.v))
    with immune("Where", "digits"):
        sums = layout.over_earlier_keys(k)
        is_dead = _sees_no_finite_key(problem, k, layout)
        if bounds.q.inf:
            signs = _common_signs(k, layout)
            own = over_features(q * layout.repeated(signs))
            total = own + over_features(q * layout.repeated(_special_part(sums) + signs))
            is_dead = op.Or(is_dead, op.Equal(own, -INF))
        else:
            total = over_features(q * (layout.repeated(sums) * _shrinking(problem)))
        if bounds.overflows and bounds.q.size > 2**64 and not layout.is_causal:
            is_dead = op.Or(is_dead, _overflow_downwards(q, k, layout))
        # Weights of 0 still let a NaN or an infinity among the values through, as NaN.
        y = op.Where(is_dead, layout.repeated(layout.over_keys(v, 0)), y)
        return layout.merged(op.Where(total < INF, y, NAN))


def with_nan(y: Tensor, problem: Problem, layout: Layout) -> Tensor:
    """The same where no query and no key is infinite."""
    q, y = (layout.split(x, layout.q_heads) for x in (problem.q, y))
    keys = layout.over_earlier_keys(over_features(layout.split(problem.k, layout.k_heads), 0))
    return layout.merged(y + (over_features(q, 0) + layout.repeated(keys)))


def with_later_values(y: Tensor, problem: Problem, layout: Layout) -> Tensor:
    """A weight of 0 lets a NaN through, where a causal kernel may never read the value."""
    values = layout.over_keys(layout.split(problem.v, layout.k_heads), 0)
    return layout.merged(layout.split(y, layout.q_heads) + layout.repeated(values))
