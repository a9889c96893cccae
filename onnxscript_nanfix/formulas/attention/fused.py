"""Attention as an Attention node, with as little around it as the operands' ranges allow."""

from __future__ import annotations

from onnxscript_nanfix.formulas.attention import masks, special_rows
from onnxscript_nanfix.formulas.attention.layout import Layout
from onnxscript_nanfix.formulas.attention.problem import Problem
from onnxscript_nanfix.formulas.basics import INF, NAN, cast, ints, size_of
from onnxscript_nanfix.formulas.tracing import FLOAT, Tensor, immune, op, tracer

_FACTORS_OF_DEAD_ROWS = {"zero": 0.0, "nan": NAN, "mean": 1.0}
_KEYS = 4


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


def _needs_aligning(problem: Problem) -> bool:
    """With a mask, CUDA's fused kernel takes only a multiple of 4 keys.

    The other is several times slower, but a few queries cost less there than a copy of the keys.
    """
    q, keys = problem.q, problem.k.shape[-2]
    queries, width = q.shape[-2], q.shape[-1]
    is_aligned = isinstance(keys, int) and keys % _KEYS == 0
    if not tracer().is_for_cuda or is_aligned or (isinstance(queries, int) and queries <= _KEYS):
        return False
    is_fusible = isinstance(width, int) and width // (problem.options.q_num_heads or 1) % 8 == 0
    return is_fusible and not (q.dtype == FLOAT and problem.options.is_grouped)


def _aligned(problem: Problem, bias: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """The keys, the values and the bias, with hidden keys added."""
    extra = op.Mod(0 - layout.keys, _KEYS)

    def padded(x: Tensor, rank: int, axis: int, value: float) -> Tensor:
        pads = op.Concat(ints(*[0] * (2 * rank + axis)), extra, *[ints(0)] * (-1 - axis), axis=0)
        return op.Pad(x, pads, cast(value, x.dtype))

    k, v = (padded(x, len(x.shape), -2, 0) for x in (problem.k, problem.v))
    if layout.q_heads:
        # Shape inference loses the width, and then takes it for 0.
        v = op.Reshape(v, ints(0, 0, problem.v.shape[-1]))  # type: ignore[arg-type]
    return k, v, padded(bias, max(len(problem.mask.shape), 2), -1, -INF)  # type: ignore[union-attr]


def attention(problem: Problem) -> Tensor:
    """For a problem that `takes_a_node`."""
    q, options, bounds = problem.q, problem.options, problem.bounds
    heads, is_tame = (
        (options.q_num_heads, options.kv_num_heads),
        bounds.has_finite_scores(problem.wide_dtype),
    )
    layout = Layout(
        q, problem.count_keys(), *heads, bool(options.is_grouped), bool(options.is_causal)
    )
    k, v, mask, bias = problem.k, problem.v, None, None
    if problem.mask is not None:
        # Where scores may be infinite, the rows with none are found afterwards, hidden ones too.
        mask = masks.prepared(problem.mask, bounds.mask, q.dtype, opens_dead_rows=is_tame)
        bias = mask.bias
        if not (problem.mask_spans(-2) and problem.mask_spans(-1)):
            # The node doesn't broadcast a mask along these.
            bias = op.Expand(bias, op.Concat(size_of(q, -2), layout.keys, axis=0))
        if _needs_aligning(problem):
            k, v, bias = _aligned(problem, bias, layout)
    if mask and mask.is_alive is not None and options.dead_rows == "mean":
        q = _times_rows(q, cast(mask.is_alive, q.dtype), problem, layout)

    packed = {"q_num_heads": heads[0], "kv_num_heads": heads[1]} if layout.q_heads else {}
    with immune("Attention", "mask nan"):
        y = op.Attention(q, k, v, bias, scale=options.scale, is_causal=options.is_causal, **packed)[
            0
        ]

    if not is_tame:
        y = special_rows.mended(y, problem, layout)
    elif bounds.may_hide_nan:
        y = special_rows.with_nan(y, problem, layout)
    if options.is_causal and not options.skips_later_keys and bounds.v.nan:
        y = special_rows.with_later_values(y, problem, layout)
    factor = mask.factor(_FACTORS_OF_DEAD_ROWS[options.dead_rows]) if mask else None
    return _times_rows(y, factor, problem, layout)
