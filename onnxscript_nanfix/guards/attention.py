"""The Attention node, whose kernels give 0 for some rows that aren't hidden."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas.attention import layout, masks
from onnxscript_nanfix.formulas.basics import (
    INF,
    NAN,
    arange,
    cast,
    ints,
    padded,
    select,
    size_of,
    sliced,
)
from onnxscript_nanfix.formulas.tracing import BOOL, FLOAT, HALVES, INT64, Tensor, immune, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard

_ONE_ROW = np.ones((1, 1, 1, 4))
_NAN_ROW = [[[[NAN, 1.0, 1.0, 1.0]]]]


def _all_or_nothing(x: np.ndarray) -> np.ndarray:
    return _ONE_ROW + 0 * x.sum()


def _low_mask(dtype: ir.DataType) -> Witness:
    inputs = (X, _ONE_ROW, _ONE_ROW, [[float(dtype.min)]])
    return Witness(_all_or_nothing, inputs=inputs, x=_ONE_ROW, dtypes=[dtype], symptom="mask")


def _has_float_mask(*inputs: Tensor | None, **_: Any) -> bool:
    mask = (*inputs, None)[3]
    return mask is not None and mask.dtype != BOOL


@guard("Attention", "mask", *map(_low_mask, (FLOAT, *HALVES)), when=_has_float_mask, name="lifted")
def lifted(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *others: Any, **attributes: Any) -> Any:
    return op.Attention(q, k, v, masks.lifted(mask), *others, **attributes)


def _by_head(x: Tensor, heads: int) -> Tensor:
    return op.Reshape(x, op.Concat(ints(0, 0, heads), size_of(x, -1) / heads, axis=0))


def _finite_rows(x: Tensor, heads: int | None) -> Tensor:
    """1 or 0, of the shape [batch, heads, length, 1]."""
    rows = cast(layout.finite_rows(_by_head(x, heads) if heads else x), FLOAT)
    return op.Transpose(rows, perm=[0, 2, 1, 3]) if heads else rows


def _count_seen(keys: Tensor, last: Tensor | None, keep: Tensor | None) -> Tensor:
    """For each query, the sum of `keys` over those that it sees.

    Args:
        last: If the attention is causal, the last position that each query sees.
        keep: The mask, which hides the keys beyond its end.
    """
    with immune("ReduceSum CumSum", "digits"):
        if keep is not None:
            if last is not None:
                keep = op.And(keep, op.Unsqueeze(last, ints(1)) >= arange(size_of(keep, -1)))
            return op.MatMul(cast(keep, FLOAT), sliced(keys, 2, 0, size_of(keep, -1)))
        if last is None:
            return op.ReduceSum(keys, ints(2))
        running, length = op.CumSum(padded(keys, 2, 1, 0), cast(2, INT64)), size_of(keys, 2)
        return op.Gather(running, op.Where(last < length, last + 1, length), axis=2)


@guard(
    "Attention",
    "nan",
    Witness(_all_or_nothing, inputs=(X, _ONE_ROW, _ONE_ROW), x=_NAN_ROW, symptom="nan"),
    Witness(_all_or_nothing, inputs=(_ONE_ROW, X, _ONE_ROW), x=_NAN_ROW, symptom="nan"),
    name="spoiling_rows",
)
def spoiling_rows(
    q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None, **attributes: Any
) -> Any:
    """A kernel may take a row with no finite score for a hidden one.

    Such a row has a query that isn't finite, or sees no key that is.
    """
    y, *rest = op.Attention(q, k, v, *others, **attributes)
    mask, past, _, lengths = (*others, None, None, None, None)[:4]
    is_packed = q.shape is None or len(q.shape) == 3
    heads, key_heads = (
        attributes.get(f"{x}_num_heads") if is_packed else None for x in ("q", "kv")
    )
    queries, keys = _finite_rows(q, heads), _finite_rows(k, key_heads)
    last = arange(size_of(queries, 2)) if attributes.get("is_causal") else None
    if past is not None:
        keys = op.Concat(_finite_rows(past, None), keys, axis=2)
        last = None if last is None else last + size_of(past, 2)
    keys = layout.repeat_heads(keys, queries)
    present = op.Expand(cast(1, FLOAT), op.Concat(ints(1, 1), size_of(keys, 2), ints(1), axis=0))
    if lengths is not None:
        # Each item of the batch has its own keys. A causal query is taken to see them all.
        positions = op.Unsqueeze(arange(size_of(keys, 2)), ints(1))
        present, last = cast(positions < op.Reshape(lengths, ints(-1, 1, 1, 1)), FLOAT), None
    keep = mask if mask is None or mask.dtype == BOOL else op.Not(op.Equal(mask, -INF))
    has_score = _count_seen(keys * present, last, keep) * queries > 0
    is_spoilt = op.And(_count_seen(present, last, keep) > 0, op.Not(has_score))
    factor = select(is_spoilt, NAN, 1, y.dtype)
    if not heads:
        return y * factor, *rest
    by_head = _by_head(y, heads) * op.Transpose(factor, perm=[0, 2, 1, 3])
    return op.Reshape(by_head, op.Shape(y)), *rest
