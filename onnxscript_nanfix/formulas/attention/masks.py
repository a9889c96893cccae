"""Masks, as a bias to add and as the rows that they leave alive."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF, NAN, arange, cast, ints, select, size_of
from onnxscript_nanfix.formulas.tracing import BOOL, FLOAT, HALVES, Tensor, immune, op
from onnxscript_nanfix.graphs.intervals import Range

# ONNX Runtime's CUDA kernel hides a key whose mask is below -1e30.
_LOWEST_MASK = -(2.0**98)
# A bias up to this size is added as it is, since it rounds a score no more than its own size does.
MODEST_BIAS = 64


def causal_mask(query: Tensor, key: Tensor) -> Tensor:
    """True where a query may see a key, aligned at the top left."""
    rows = op.Unsqueeze(arange(size_of(query, -2)), ints(1))
    return rows >= arange(size_of(key, -2))


def additive(mask: Tensor, dtype: ir.DataType) -> Tensor:
    """For a boolean mask 0 or -inf, in a fraction of the time of `Where`."""
    return 1 - op.Reciprocal(cast(mask, dtype)) if mask.dtype == BOOL else cast(mask, dtype)


def kept(mask: Tensor) -> Tensor:
    return mask if mask.dtype == BOOL else op.Not(op.Equal(mask, -INF))


def has_any(keep: Tensor) -> Tensor:
    """Of each row. A sum, since the maximum of an empty row is -inf."""
    with immune("ReduceSum", "digits"):
        return op.ReduceSum(cast(keep, FLOAT), ints(-1)) > 0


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


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A mask as a bias in 16 bits or for a node. Layers that have one mask share all of this."""

    bias: Tensor
    # Of each row. None if all are alive, and if none has a NaN.
    is_alive: Tensor | None
    has_nan: Tensor | None

    def factor(self, dead: float) -> Tensor | None:
        """For each row of the result. Multiplied, not selected, so that a NaN there shows."""
        dtype, factor = self.bias.dtype, None
        if self.is_alive is not None and dead == 0:
            factor = cast(self.is_alive, dtype)
        elif self.is_alive is not None and dead != 1:
            factor = select(self.is_alive, 1, dead, dtype)
        if self.has_nan is None:
            return factor
        return select(self.has_nan, NAN, 1 if factor is None else factor, dtype)


def prepared(
    mask: Tensor, known: Range, dtype: ir.DataType, *, opens_dead_rows: bool = True
) -> Prepared:
    """Kernels differ on a row whose mask is all -inf or very low, so they are given none."""
    is_boolean = mask.dtype == BOOL
    is_alive = has_any(kept(mask)) if opens_dead_rows and (is_boolean or known.minus_inf) else None
    with immune("Where", "digits"):
        if is_boolean:
            hidden = -INF if is_alive is None else select(is_alive, -INF, 0, dtype)
            return Prepared(select(mask, 0, hidden, dtype), is_alive, None)
        bias = lifted(mask, centred=dtype in HALVES) if known.size > MODEST_BIAS else mask
        bias = bias if is_alive is None else op.Where(is_alive, bias, 0)
    return Prepared(bias, is_alive, has_any(op.IsNaN(mask)) if known.nan else None)
