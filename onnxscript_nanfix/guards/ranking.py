"""TopK that is stable, takes a NaN for the largest value, and sorts only k elements at a time."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import (
    ANY_TIES,
    INF,
    NAN,
    along,
    arange,
    cast,
    length_of,
    sliced,
    widened,
)
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, INT64, Tensor, immune, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard
from onnxscript_nanfix.guards._tracer import shows


def _order(x: np.ndarray, sign: int) -> np.ndarray:
    return np.lexsort((sign * np.where(np.isnan(x), 0, x), sign * np.isnan(x)))


def _two(x: np.ndarray, sign: int = -1, indices: bool = False) -> tuple[Any, Any]:
    order = _order(x, sign)[..., :2]
    return np.take_along_axis(x, order, -1), order if indices else None


_WITNESSES = (
    # Runtimes order equal elements differently, so only the last of these has indices.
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


# Up to this length, the CUDA kernel sorts in one block, and is stable.
_ONE_BLOCK = 256


def _tied(length: int, symptom: str) -> Witness:
    k = length // 2 - 12
    return Witness(
        lambda x: (-np.sort(-x)[:k], np.argsort(-x, kind="stable")[:k]),
        inputs=(X, [k]),
        x=np.arange(length) * 7 % 3,
        symptom=symptom,
    )


def _is_long(x: Tensor, *_: Any, axis: int = -1, **__: int) -> bool:
    length = None if x.shape is None else x.shape[axis]
    return not isinstance(length, int) or length > _ONE_BLOCK


def _differ(a: Tensor, b: Tensor) -> Tensor:
    """1 or 0. Two NaNs don't differ."""
    same = op.Equal(a, b)
    if a.dtype.is_floating_point():
        same = op.Or(same, op.And(op.IsNaN(a), op.IsNaN(b)))
    return cast(op.Not(same), DOUBLE)


def _fractions(x: Tensor, axis: int) -> Tensor:
    """Numbers that rise from 0 to below 1/2 along an axis, and broadcast against x."""
    length = length_of(x, axis)
    return along(x, axis, cast(arange(length), DOUBLE) / cast(length * 2, DOUBLE))


@guard("TopK", "long_ties", _tied(4 * _ONE_BLOCK, "long_ties"), when=_is_long, name="stable_top_k")
@guard("TopK", "ties", _tied(_ONE_BLOCK, "ties"), name="stable_top_k")
def stable_top_k(
    x: Tensor, k: Any, axis: int = -1, largest: int = 1, **_: int
) -> tuple[Tensor, ...]:
    """Number the runs of equal values, and rank again by run and position.

    A runtime that narrows float64 loses some positions, and falls back on its own order of ties.
    """
    with immune("TopK", ANY_TIES):
        values, order = op.TopK(x, k, axis=axis, largest=largest)
    # With one element in front, so that there is a last one if k is 0.
    first = widened(sliced(x, axis, 0, 1))
    chain = op.Concat(first, widened(values), axis=axis)
    with immune("TopK CumSum", f"nan inf digits {ANY_TIES}"):
        steps = _differ(chain, op.Concat(first, sliced(chain, axis, 0, -1), axis=axis))
        numbers = op.CumSum(steps, cast(axis, INT64))
        # Of those that were left out, some may be equal to the last that was taken.
        others = _differ(widened(x), sliced(chain, axis, -1)) + sliced(numbers, axis, -1)
        runs = op.ScatterElements(others, order, sliced(numbers, axis, 1), axis=axis)
        return values, op.TopK(runs + _fractions(x, axis), k, axis=axis, largest=0)[1]


@guard(
    "TopK",
    "nan",
    *_WITNESSES,
    last=True,
    handles=lambda x, *_, **__: not shows("TopK", "inf", x.dtype),
    name="top_k",
)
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


@guard("TopK", "nan inf", last=True, name="top_k_of_finite_keys")
def top_k_of_finite_keys(
    x: Tensor, k: Any, axis: int = -1, largest: int = 1, **_: int
) -> tuple[Tensor, Tensor]:
    """The same at both ends, for a kernel whose padding is finite and goes before an infinity."""
    wide, how = widened(x), {"axis": axis, "largest": largest}
    nans, limit = op.IsNaN(wide), float(wide.dtype.max)
    inner = float(np.nextafter(wide.dtype.max, 0, dtype=wide.dtype.numpy()))
    # Where a long axis needs it, `stable_top_k` stands around this cure.
    with immune("TopK", "nan inf long_ties"), immune("Clip", "nan"):
        top, order = op.TopK(op.Clip(op.Where(nans, INF, wide), -limit, limit), k, **how)
        # 0 for all but the limits and the infinities.
        beyond = op.Clip(wide - op.Clip(wide, -inner, inner), -limit / 2, limit / 2)
        by_kind = op.TopK(op.Where(nans, limit * 0.75, beyond), k, **how)[1]
    indices = op.Where(op.Abs(top) < limit, order, by_kind)
    return op.GatherElements(x, indices, axis=axis), indices
