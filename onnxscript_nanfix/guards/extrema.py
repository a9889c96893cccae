"""Reductions and rankings that see a NaN wherever it stands, and keep the infinities."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF, NAN, cast, ints, widened
from onnxscript_nanfix.formulas.tracing import BOOL, FLOAT, INT64, Tensor, op, tracer
from onnxscript_nanfix.guards._declaration import Witness, X, guard
from onnxscript_nanfix.guards._tracer import shows


def _mask(condition: Tensor) -> Tensor:
    """A condition as 0 and 1, in a dtype that every runtime reduces at every opset."""
    return op.Cast(condition, to=ir.DataType.INT32)


def _any(condition: Tensor, axes: Any, **attributes: int) -> Tensor:
    # Bytes are a quarter of the memory to read, and the kernel for booleans is much slower.
    # TensorRT, which is among the targets without IsNaN, computes nothing in uint8.
    if tracer().opset >= 12 and not shows("IsNaN", "missing", FLOAT):
        return cast(op.ReduceMax(cast(condition, ir.DataType.UINT8), axes, **attributes), BOOL)
    return op.ReduceMax(_mask(condition), axes, **attributes) > 0


def _keeping_nan(op_type: str, x: Tensor, axes: Any = None, **attributes: int) -> Tensor:
    result = getattr(op, op_type)(x, axes, **attributes)
    return op.Where(_any(op.IsNaN(x), axes, **attributes), NAN, result)


def _keeping_inf(op_type: str, x: Tensor, axes: Any = None, **attributes: int) -> Tensor:
    result, start = getattr(op, op_type)(x, axes, **attributes), -INF if "Max" in op_type else INF
    return op.Where(_any(op.Not(op.Equal(x, start)), axes, **attributes), result, start)


def _finding_nan(op_type: str, x: Tensor, axis: int = 0, keepdims: int = 1, **ties: int) -> Tensor:
    if not (shows("TopK", "nan", x.dtype) or any(ties.values())):
        # TopK ranks a NaN first, and of equal elements the earliest.
        keys = widened(x)
        index = op.TopK(keys if op_type == "ArgMax" else -keys, ints(1), axis=axis)[1]
        return index if keepdims else op.Squeeze(index, ints(axis))
    nans = op.IsNaN(x)
    return op.Where(
        _any(nans, ints(axis), keepdims=keepdims),
        op.ArgMax(_mask(nans), axis=axis, keepdims=keepdims, **ties),
        getattr(op, op_type)(x, axis=axis, keepdims=keepdims, **ties),
    )


def _finding_equal(op_type: str, x: Tensor, axis: int = 0, **attributes: int) -> Tensor:
    # If the extremum is NaN, nothing equals it, and the NaNs alone remain.
    extremum = getattr(op, op_type.replace("Arg", "Reduce"))(x, ints(axis))
    return op.ArgMax(_mask(op.Or(op.Equal(x, extremum), op.IsNaN(x))), axis=axis, **attributes)


def _declare(end: str, value: Any, index: Any) -> None:
    reduce, locate = f"Reduce{end}", f"Arg{end}"
    last = Witness(lambda x: value(x, 2, keepdims=True), inputs=(X, [-1]))
    outer = Witness(lambda x: value(x, 1), {"keepdims": 0}, (X, [1]))
    whole = Witness(value, {"keepdims": 0})
    guard(reduce, "nan", last, outer, whole)(functools.partial(_keeping_nan, reduce))
    guard(reduce, "inf", last)(functools.partial(_keeping_inf, reduce))
    dropped = Witness(lambda x: index(x, 2), {"axis": 2, "keepdims": 0})
    kept = Witness(lambda x: index(x, 2, keepdims=True), {"axis": -1})
    guard(locate, "nan", dropped, kept)(functools.partial(_finding_nan, locate))
    guard(locate, "nan inf", dropped, kept)(functools.partial(_finding_equal, locate))


_declare("Max", np.max, np.argmax)
_declare("Min", np.min, np.argmin)


def _two_largest(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((-np.where(np.isnan(x), 0, x), ~np.isnan(x)))[..., :2]
    return np.take_along_axis(x, order, -1), order


@guard("TopK", "nan", Witness(_two_largest, inputs=(X, [2]), x=[[1, NAN, 2], [NAN, INF, 0]]))
def top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, **_: int) -> tuple[Tensor, Tensor]:
    """Rank with each NaN as infinite, then move the NaNs past the true infinities."""
    # A constant where it can be, since a compiler may take no other k.
    is_static = x.shape is not None and x.shape.is_static()
    shape = ints(*x.shape.numpy()) if is_static else op.Shape(x)
    length = ints(x.shape.numpy()[axis]) if is_static else op.Gather(shape, ints(axis))
    nans = op.IsNaN(x)
    order = op.TopK(op.Where(nans, INF, x), length, axis=axis, largest=largest)[1]
    places = op.CumSum(op.Expand(cast(1, INT64), shape), cast(axis, INT64))
    moves = op.GatherElements(cast(nans, INT64), order, axis=axis) * length
    chosen = op.TopK(places - moves if largest else places + moves, k, axis=axis, largest=0)[1]
    indices = op.GatherElements(order, chosen, axis=axis)
    return op.GatherElements(x, indices, axis=axis), indices
