"""Sums that accumulate in float64, so that their error doesn't grow with their length."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import cast
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, HALVES, Tensor, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard

_LONG = np.broadcast_to(0.01, 4_000_000)
_WITNESSES = {
    "CumSum": Witness(np.cumsum, inputs=(X, 0), x=_LONG),
    "ReduceL1": Witness(lambda x: np.abs(x).sum(), {"keepdims": 0}, x=_LONG),
    "ReduceL2": Witness(np.linalg.norm, {"keepdims": 0}, x=_LONG),
    "ReduceMean": Witness(np.mean, {"keepdims": 0}, x=_LONG),
    "ReduceSum": Witness(np.sum, {"keepdims": 0}, x=_LONG),
}


def _accumulate(op_type: str, x: Tensor, *axes: Any, **attributes: Any) -> Tensor:
    return cast(getattr(op, op_type)(cast(x, DOUBLE), *axes, **attributes), x.dtype)


for _op_type, _witness in _WITNESSES.items():
    _cure = functools.partial(_accumulate, _op_type)
    guard(_op_type, "digits", _witness, dtypes=[FLOAT, *HALVES])(_cure)
