"""TopK that takes a NaN for the largest value, and sorts no more than k elements at a time."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import INF, NAN, cast, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, Tensor, immune, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard


def _order(x: np.ndarray, sign: int) -> np.ndarray:
    return np.lexsort((sign * np.where(np.isnan(x), 0, x), sign * np.isnan(x)))


def _two(x: np.ndarray, sign: int = -1, indices: bool = False) -> tuple[Any, Any]:
    order = _order(x, sign)[..., :2]
    return np.take_along_axis(x, order, -1), order if indices else None


_WITNESSES = (
    # Runtimes order equal elements differently, so only the last witness has indices.
    Witness(_two, inputs=(X, [2])),
    Witness(functools.partial(_two, sign=1), {"largest": 0}, (X, [2])),
    Witness(
        functools.partial(_two, indices=True),
        {},
        (X, [2]),
        [[1, NAN, 2], [NAN, INF, 0]],
        symptom="nan",
    ),
)


@guard("TopK", "nan", *_WITNESSES, name="top_k")
def top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, **_: int) -> tuple[Tensor, Tensor]:
    """Rank the numbers, and rank the kinds: a NaN above +inf above the rest. Then pick from both.

    With each NaN taken for +inf, only the places of infinite keys can be wrong. Those are filled
    from the second ranking, in which these keys come in their right order.
    """
    nans, how = op.IsNaN(x), {"axis": axis, "largest": largest}
    with immune("TopK", "nan inf"):
        keys = op.Where(nans, INF, widened(x))
        top, order = op.TopK(keys, k, **how)
        by_kind = op.TopK(cast(nans, FLOAT) + cast(op.Equal(keys, INF), FLOAT), k, **how)[1]
    indices = op.Where(op.Equal(top, INF), by_kind, order)
    return op.GatherElements(x, indices, axis=axis), indices


@guard("TopK", "nan inf", name="top_k_of_finite_keys")
def top_k_of_finite_keys(
    x: Tensor, k: Any, axis: int = -1, largest: int = 1, **_: int
) -> tuple[Tensor, Tensor]:
    """The same at both ends, for a kernel whose padding is finite and goes before an infinity."""
    wide, how = widened(x), {"axis": axis, "largest": largest}
    nans, limit = op.IsNaN(wide), float(wide.dtype.max)
    steps = (op.Equal(wide, each) for each in (INF, limit, -limit, -INF))
    kinds = cast(nans, FLOAT) * 3
    for step, kind in zip(steps, (2, 1, -1, -2), strict=True):
        kinds = kinds + cast(step, FLOAT) * kind
    with immune("TopK Clip", "nan inf"):
        top, order = op.TopK(op.Clip(op.Where(nans, INF, wide), -limit, limit), k, **how)
        by_kind = op.TopK(kinds, k, **how)[1]
    indices = op.Where(op.Abs(top) < limit, order, by_kind)
    return op.GatherElements(x, indices, axis=axis), indices
