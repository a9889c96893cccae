"""Exp and Log, and the reductions that are built on them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas import logarithms
from onnxscript_nanfix.formulas.basics import INF, NAN, ints, rounds_once
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, HALVES, Tensor, immune, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard

_ANY = "nan inf finite missing"


@guard("Exp", "finite", name="saturating_exp")
def saturating_exp(x: Tensor) -> Tensor:
    """For a kernel that stops at a largest result, or goes astray far from 0."""
    top = math.log(float(x.dtype.max))
    return op.Where(x > top, INF, op.Where(x < -2 * top, 0, op.Exp(x)))


_NEAR_ONE = Witness(np.log, x=[1 + 2.0**-20, 1 - 2.0**-20, 1 + 2.0**-10], dtypes=[FLOAT])


@guard("Log", "digits", _NEAR_ONE, dtypes=[FLOAT], name="log_near_one")
def log_near_one(x: Tensor) -> Tensor:
    """In [0.5, 2], WGSL bounds only the absolute error of log (its section on accuracy)."""
    # Where the clip acts, its result is not selected.
    with immune("Clip", "nan inf"):
        near = logarithms.log1p_series(op.Clip(x, 0.5, 2) - 1)
    return op.Where(op.Abs(x - 1.25) < 0.75, near, op.Log(x))


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _softmax(x: np.ndarray) -> np.ndarray:
    return np.exp(_log_softmax(x))


def _top(x: Tensor, axis: int) -> Tensor:
    """The kernel passes a NaN on. One whose maximum stops short of -inf makes its own NaN there."""
    with immune("ReduceMax", "nan inf"):
        return op.ReduceMax(x, ints(axis))


@guard("Softmax", "inf", name="spoiling_rows")
def spoiling_rows(x: Tensor, axis: int = -1) -> Tensor:
    """NaN is added to each row whose maximum is infinite, as x - max would give."""
    top = _top(x, axis)
    return op.Softmax(x, axis=axis) + (top - top)


_FAR_ROW = Witness(_log_softmax, x=[-(2.0**100)] * 2, dtypes=[FLOAT, DOUBLE], symptom="offset")


@guard("LogSoftmax", "inf offset", _FAR_ROW, name="spoiling_rows")
@rounds_once
def centred(x: Tensor, axis: int = -1) -> Tensor:
    """A kernel may add the logarithm to the maximum first, which swallows it."""
    return op.LogSoftmax(x - _top(x, axis), axis=axis)


_ROW = [0.3, 1.7, 0.9]
guard(
    "LogSoftmax",
    f"{_ANY} digits offset",
    Witness(_log_softmax, {"axis": 2}),
    Witness(_log_softmax, x=_ROW, dtypes=[DOUBLE]),
    name="log_softmax",
)(logarithms.log_softmax)


@guard("Softmax", "nan inf", Witness(_softmax, {"axis": 2}), name="softmax")
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """All NaN unless the row's maximum is finite, as exp(x - max) / sum gives."""
    is_sound = op.Abs(op.ReduceMax(x, ints(axis))) < INF
    return op.Where(is_sound, op.Softmax(x, axis=axis), NAN)


@guard("Softmax", "tail", dtypes=[FLOAT], name="normalized_exp")
@guard("Softmax", "digits", Witness(_softmax, x=_ROW, dtypes=[DOUBLE]), name="normalized_exp")
@guard("Softmax", _ANY, last=True, name="normalized_exp")
@rounds_once
def normalized_exp(x: Tensor, axis: int = -1) -> Tensor:
    # A NaN reaches the sum without the maximum, a row of -inf gives NaN with any, and the sum is as
    # long in any kernel.
    with immune("ReduceSum", "digits"):
        powers = op.Exp(x - _top(x, axis))
        return powers / op.ReduceSum(powers, ints(axis))


_LOG_SUM_EXP = Witness(lambda x: np.logaddexp.reduce(x, 2), {"keepdims": 0}, (X, [2]))


# Its sum is beyond float16.
_MANY = Witness(
    np.logaddexp.reduce, {"keepdims": 0}, x=np.zeros(2**17), dtypes=HALVES[:1], symptom="finite"
)


@guard("ReduceLogSumExp", _ANY, _LOG_SUM_EXP, _MANY, name="log_sum_exp")
@rounds_once
def log_sum_exp(x: Tensor, axes: Any = None, keepdims: int = 1, **attributes: int) -> Tensor:
    # Any shift will do for a row of -inf.
    with immune("ReduceMax", "inf"):
        top = op.ReduceMax(x, axes, **attributes)
    shift = op.Where(op.Abs(top) < INF, top, 0)
    result = op.Log(op.ReduceSum(op.Exp(x - shift), axes, **attributes)) + shift
    # A sum over axes of length 1 drops them, whether or not they are known here.
    return result if keepdims else op.ReduceSum(result, axes, keepdims=0, **attributes)
