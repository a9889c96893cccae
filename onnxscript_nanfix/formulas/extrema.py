"""Extrema that keep a NaN and the infinities."""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF
from onnxscript_nanfix.formulas.tracing import BOOL, Tensor, op, replaces


@replaces("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return op.Clip(x, -INF if low is None else low, INF if high is None else high)


def nan_mask(x: Tensor) -> Tensor:
    """1 where x is NaN and 0 elsewhere, in a dtype that every reduction takes."""
    return op.Cast(op.IsNaN(x), to=ir.DataType.UINT8)


def _reduce(op_type: str, x: Tensor, axes: Any = None, **attributes: int) -> Tensor:
    # Clipped, the elements can't sum to inf - inf: the sum is NaN only if one of them is.
    probe = op.ReduceSum(op.Clip(x, -1.0, 1.0), axes, **attributes)
    return op.Where(op.IsNaN(probe), probe, getattr(op, op_type)(x, axes, **attributes))


def _locate(op_type: str, x: Tensor, axis: int = 0, keepdims: int = 1, **ties: int) -> Tensor:
    mask = nan_mask(x)
    has_nan = op.Cast(op.ReduceMax(mask, [axis], keepdims=keepdims), to=BOOL)
    return op.Where(
        has_nan,
        op.ArgMax(mask, axis=axis, keepdims=keepdims, **ties),
        getattr(op, op_type)(x, axis=axis, keepdims=keepdims, **ties),
    )


for _end in ("Max", "Min"):
    replaces(f"Reduce{_end}")(functools.partial(_reduce, f"Reduce{_end}"))
    replaces(f"Arg{_end}")(functools.partial(_locate, f"Arg{_end}"))
