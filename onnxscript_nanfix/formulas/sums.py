"""Sums that accumulate in float64, so that their error doesn't grow with their length."""

from __future__ import annotations

import functools
from typing import Any

from onnxscript_nanfix.formulas.basics import cast
from onnxscript_nanfix.formulas.tracing import DOUBLE, Tensor, op, replaces


def _accumulate(op_type: str, x: Tensor, *axes: Any, **attributes: Any) -> Tensor:
    return cast(getattr(op, op_type)(cast(x, DOUBLE), *axes, **attributes), x.dtype)


for _op_type in ("CumSum", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum"):
    replaces(_op_type)(functools.partial(_accumulate, _op_type))
