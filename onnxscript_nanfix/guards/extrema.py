"""Reductions that see a NaN wherever it stands, and keep the infinities."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import (
    ANY_TIES,
    INF,
    NAN,
    cast,
    ints,
    length_of,
    select,
    widened,
    without_axes,
)
from onnxscript_nanfix.formulas.tracing import FLOAT, INT64, Tensor, immune, op
from onnxscript_nanfix.guards._declaration import Witness, X, examine, guard
from onnxscript_nanfix.guards._tracer import ABOVE_HALF_THE_LIMIT, shows


def _mask(condition: Tensor) -> Tensor:
    """A condition as 0 and 1, in the one dtype that every runtime reduces and ranks."""
    return cast(condition, FLOAT)


def _any(condition: Tensor, axes: Any, **attributes: int) -> Tensor:
    with immune("ReduceMax Greater", "nan inf"):
        return op.ReduceMax(_mask(condition), axes, **attributes) > 0


def _keeping_nan_by_sum(op_type: str, x: Tensor, axes: Any = None, **attributes: int) -> Tensor:
    """A sum of magnitudes is NaN only if one is. A mask of bytes would not run on TensorRT."""
    with immune("ReduceSum", "digits"):
        total = op.ReduceSum(op.Abs(x), axes, **attributes)
    return op.Where(op.IsNaN(total), NAN, getattr(op, op_type)(x, axes, **attributes))


def _keeping_nan(op_type: str, x: Tensor, axes: Any = None, **attributes: int) -> Tensor:
    result = getattr(op, op_type)(x, axes, **attributes)
    return op.Where(_any(op.IsNaN(x), axes, **attributes), NAN, result)


def _keeping_inf(op_type: str, x: Tensor, axes: Any = None, **attributes: int) -> Tensor:
    result, start = getattr(op, op_type)(x, axes, **attributes), -INF if "Max" in op_type else INF
    return op.Where(_any(op.Not(op.Equal(x, start)), axes, **attributes), result, start)


def _can_share(x: Tensor, *_: Any, **__: int) -> bool:
    return x.dtype == FLOAT and not shows("HardSigmoid", "nan inf", FLOAT)


def _keeping_both(op_type: str, x: Tensor, axes: Any = None, **attributes: int) -> Tensor:
    """One more sum, as for the NaN alone. Its terms are 0 at the infinity that gets lost, else 1.

    A kernel that loses it gives the nearest finite value, which is then divided by 0.
    """
    terms = op.HardSigmoid(x, alpha=0.5 if "Max" in op_type else -0.5, beta=ABOVE_HALF_THE_LIMIT)
    with immune("ReduceSum", "digits"):
        is_any = op.HardSigmoid(op.ReduceSum(terms, axes, **attributes), alpha=1.0, beta=0.0)
    return getattr(op, op_type)(x, axes, **attributes) / is_any


def _corrected(op_type: str, x: Tensor, axes: Any = None, keepdims: int = 1, **rest: int) -> Tensor:
    """The extremum of the differences to a first estimate is small, and so exact in a float64."""
    reduce = getattr(op, op_type)
    estimate = reduce(x, axes, **rest)
    # What lies beyond 0 from the estimate can't win, and its difference might wrap.
    if "Max" in op_type:
        near = op.Max(x, select(estimate > 0, 0, INT64.min, INT64))
    else:
        near = op.Min(x, select(estimate < 0, -1, INT64.max, INT64))
    error = reduce(near - estimate, axes, **rest)
    # Over no elements, each is the limit of the dtype.
    result = estimate + op.Where(op.And(error > -(2**16), error < 2**16), error, 0)
    return result if keepdims else without_axes(result, axes, **rest)


def _first(condition: Tensor, **attributes: int) -> Tensor:
    with immune("ArgMax", "nan inf stray"):
        return op.ArgMax(_mask(condition), **attributes)


def _can_rank(x: Tensor, select_last_index: int = 0, **_: int) -> bool:
    return not (shows("TopK", f"nan inf finite missing {ANY_TIES}", x.dtype) or select_last_index)


def _ranking(op_type: str, x: Tensor, axis: int = 0, keepdims: int = 1, **_: int) -> Tensor:
    """TopK ranks a NaN first, and of equal elements the earliest."""
    keys = widened(x)
    index = op.TopK(keys if op_type == "ArgMax" else -keys, ints(1), axis=axis)[1]
    return index if keepdims else op.Squeeze(index, ints(axis))


def _finding_nan(op_type: str, x: Tensor, axis: int = 0, keepdims: int = 1, **ties: int) -> Tensor:
    nans, how = op.IsNaN(x), {"axis": axis, "keepdims": keepdims, **ties}
    has_nan = _any(nans, ints(axis), keepdims=keepdims)
    return op.Where(has_nan, _first(nans, **how), getattr(op, op_type)(x, **how))


def _finding_equal(op_type: str, x: Tensor, axis: int = 0, **attributes: int) -> Tensor:
    # If the extremum is NaN, nothing equals it, and the NaNs alone remain.
    extremum = getattr(op, op_type.replace("Arg", "Reduce"))(x, ints(axis))
    return _first(op.Or(op.Equal(x, extremum), op.IsNaN(x)), axis=axis, **attributes)


def _is_outer(x: Tensor, axis: int = 0, **_: int) -> bool:
    return axis != -1 and (x.shape is None or axis != len(x.shape) - 1)


def _in_range(
    op_type: str, x: Tensor, axis: int = 0, select_last_index: int = 0, **rest: int
) -> Tensor:
    """Only a tie of all elements gives a stray index."""
    index = getattr(op, op_type)(x, axis=axis, select_last_index=select_last_index, **rest)
    length = op.Squeeze(length_of(x, axis))
    return op.Where(
        op.And(index > -1, index < length), index, length - 1 if select_last_index else 0
    )


def _declare(end: str, value: Any, index: Any) -> None:
    reduce, locate = f"Reduce{end}", f"Arg{end}"
    last = Witness(lambda x: value(x, 2, keepdims=True), inputs=(X, [-1]))
    outer = Witness(lambda x: value(x, 1), {"keepdims": 0}, (X, [1]), lambda x: x.swapaxes(1, 2))
    examine(reduce, last, outer, Witness(value, {"keepdims": 0}))
    guard(reduce, "nan", name="keeping_nan_by_sum")(functools.partial(_keeping_nan_by_sum, reduce))
    guard(reduce, "nan", name="keeping_nan")(functools.partial(_keeping_nan, reduce))
    guard(reduce, "nan inf", handles=_can_share, name="keeping_both")(
        functools.partial(_keeping_both, reduce)
    )
    guard(reduce, "inf", name="keeping_inf")(functools.partial(_keeping_inf, reduce))
    large = np.array([2**53 + 1, 2**53 + 3])
    whole = Witness(value, {"keepdims": 0}, x=large, dtypes=[INT64])
    guard(reduce, "digits", whole, dtypes=[INT64], name="corrected")(
        functools.partial(_corrected, reduce)
    )
    dropped = Witness(lambda x: index(x, 2), {"axis": 2, "keepdims": 0})
    examine(locate, dropped, Witness(lambda x: index(x, 2, keepdims=True), {"axis": -1}))
    guard(locate, "nan", handles=_can_rank, name="ranking")(functools.partial(_ranking, locate))
    guard(locate, "nan", name="finding_nan")(functools.partial(_finding_nan, locate))
    guard(locate, "nan inf", name="finding_equal")(functools.partial(_finding_equal, locate))
    lost = np.full((2, 3), -INF if end == "Max" else INF)
    tie = Witness(lambda x: index(x, 0), {"axis": 0, "keepdims": 0}, x=lost, symptom="stray")
    guard(locate, "stray", tie, when=_is_outer, name="in_range")(
        functools.partial(_in_range, locate)
    )


_declare("Max", np.max, np.argmax)
_declare("Min", np.min, np.argmin)


@guard(
    "Hardmax",
    "nan inf",
    Witness(lambda x: np.eye(x.shape[2])[x.argmax(2)], {"axis": 2}),
    name="hardmax",
)
def hardmax(x: Tensor, axis: int = -1) -> Tensor:
    keys = widened(x)
    is_top = op.Or(op.Equal(keys, op.ReduceMax(keys, ints(axis))), op.IsNaN(keys))
    with immune("CumSum", "digits"):
        is_first = op.CumSum(_mask(is_top), cast(axis, INT64)) < 1.5
    return cast(op.And(is_top, is_first), x.dtype)
