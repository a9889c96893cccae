"""Exp and Log, and the reductions that are built on them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas import logarithms
from onnxscript_nanfix.formulas.basics import INF, NAN, ints, rounds_once
from onnxscript_nanfix.formulas.tracing import FLOAT, Tensor, immune, op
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


def _spoiling_rows(op_type: str, x: Tensor, axis: int = -1) -> Tensor:
    """NaN is added to each row whose maximum is infinite, as x - max would give."""
    with immune("ReduceMax", "nan"):
        top = op.ReduceMax(x, ints(axis))
    return getattr(op, op_type)(x, axis=axis) + (top - top)


for _op_type in ("LogSoftmax", "Softmax"):
    guard(_op_type, "inf", name="spoiling_rows")(functools.partial(_spoiling_rows, _op_type))

guard("LogSoftmax", _ANY, Witness(_log_softmax, {"axis": 2}), name="log_softmax")(
    logarithms.log_softmax
)


@guard(
    "Softmax", "nan inf", Witness(lambda x: np.exp(_log_softmax(x)), {"axis": 2}), name="softmax"
)
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """All NaN unless the row's maximum is finite, as exp(x - max) / sum gives."""
    is_sound = op.Abs(op.ReduceMax(x, ints(axis))) < INF
    return op.Where(is_sound, op.Softmax(x, axis=axis), NAN)


@guard("Softmax", "tail", dtypes=[FLOAT], name="normalized_exp")
@guard("Softmax", _ANY, last=True, name="normalized_exp")
@rounds_once
def normalized_exp(x: Tensor, axis: int = -1) -> Tensor:
    # A NaN reaches the sum without the maximum, and the sum is as long in any kernel.
    with immune("ReduceMax", "nan"), immune("ReduceSum", "digits"):
        powers = op.Exp(x - op.ReduceMax(x, ints(axis)))
        return powers / op.ReduceSum(powers, ints(axis))


_LOG_SUM_EXP = Witness(lambda x: np.logaddexp.reduce(x, 2), {"keepdims": 0}, (X, [2]))


@guard("ReduceLogSumExp", _ANY, _LOG_SUM_EXP, name="log_sum_exp")
@rounds_once
def log_sum_exp(x: Tensor, axes: Any = None, keepdims: int = 1, **attributes: int) -> Tensor:
    top = op.ReduceMax(x, axes, **attributes)
    shift = op.Where(op.Abs(top) < INF, top, 0)
    result = op.Log(op.ReduceSum(op.Exp(x - shift), axes, **attributes)) + shift
    # A sum over axes of length 1 drops them, whether or not they are known here.
    return result if keepdims else op.ReduceSum(result, axes, keepdims=0, **attributes)
