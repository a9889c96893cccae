"""Scaled dot-product attention whose fully masked rows are 0."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import arange, cast, ints, size_of, sliced
from onnxscript_nanfix.formulas.tracing import Tensor, immune, op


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


def zero_dead_rows(output: Tensor, scores: Tensor, weights: Tensor, value: Tensor) -> Tensor:
    """Replace the rows of `output` whose scores are all -inf by what zero weights would give.

    Softmax gives NaN for a row that holds a NaN, holds +inf, or is all -inf. Only in the last
    case is the row's sum -inf, so one read of the scores tells a dead row from a real NaN, and the
    selection is made on the much smaller output.
    """
    with immune("ReduceSum Where", "digits"):
        dead = op.And(
            # Equal would broadcast its constant row by row, 15 times slower.
            op.IsInf(op.ReduceSum(scores, ints(-1)), detect_positive=0),
            op.IsNaN(op.ReduceSum(sliced(weights, -1, 0, 1), ints(-1))),
        )
        # Zero weights still let a NaN or an infinity among the values through, as NaN.
        return op.Where(dead, op.ReduceSum(value * 0.0, ints(-2)), output)
