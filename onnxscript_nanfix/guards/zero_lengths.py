"""Reductions over an axis that turns out to be empty."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import INF, cast, without_axes
from onnxscript_nanfix.formulas.tracing import (
    FLOAT,
    Tensor,
    immune,
    known_lengths,
    op,
    whole_numbers_of,
)
from onnxscript_nanfix.guards._declaration import Witness, X, guard


def _over_nothing(result: np.ndarray, keepdims: int, **how: Any) -> Witness:
    x = np.zeros((len(result), 0))
    return Witness(lambda _: result, {"keepdims": keepdims}, (X, [1]), x, symptom="empty", **how)


_KEPT = _over_nothing(np.zeros((0, 1)), 1)
_DROPPED = _over_nothing(np.zeros(0), 0, control=_KEPT)
_LOG_OF_ZERO = _over_nothing(np.full((2, 1), -INF), 1)
_LOG_OF_ZERO = dataclasses.replace(_LOG_OF_ZERO, control=_LOG_OF_ZERO)


def _may_be_empty(x: Tensor, axes: Any = None, **_: int) -> bool:
    lengths, reduced = known_lengths(x), whole_numbers_of(axes)
    if lengths is None:
        return True
    return not all(lengths[axis] for axis in reduced) if reduced and lengths else not all(lengths)


def _drops_an_empty_axis(x: Tensor, axes: Any = None, keepdims: int = 1, **_: int) -> bool:
    return not keepdims and _may_be_empty(x, axes)


def _keeping_axes(
    op_type: str, x: Tensor, axes: Any = None, keepdims: int = 0, **rest: int
) -> Tensor:
    """The axes are kept at first, and dropped once their length is 1."""
    return without_axes(getattr(op, op_type)(x, axes, **rest), axes, **rest)


for _op_type in "L1 L2 Max Mean Min Prod Sum SumSquare".split():
    _op_type = f"Reduce{_op_type}"
    guard(_op_type, "empty", _DROPPED, when=_drops_an_empty_axis, name="keeping_axes")(
        functools.partial(_keeping_axes, _op_type)
    )


def _logarithm_of_nothing(
    op_type: str, x: Tensor, axes: Any = None, keepdims: int = 1, **rest: int
) -> Tensor:
    """The terms are counted from the data, since a size would have to be copied to a GPU."""
    with immune("ReduceSum", "digits"):
        count = op.ReduceSum(cast(op.Not(x < -INF), FLOAT), axes, keepdims=keepdims, **rest)
    reduce = getattr(op, op_type) if keepdims else functools.partial(_keeping_axes, op_type)
    return op.Where(count > 0, reduce(x, axes, **rest), -INF)


for _op_type in ("ReduceLogSum", "ReduceLogSumExp"):
    guard(_op_type, "empty", _LOG_OF_ZERO, when=_may_be_empty, name="logarithm_of_nothing")(
        functools.partial(_logarithm_of_nothing, _op_type)
    )
