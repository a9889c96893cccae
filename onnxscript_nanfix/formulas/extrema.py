"""Reductions and rankings that see a NaN wherever it stands, and keep the infinities."""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF, NAN, cast, ints, rounds_once, widened
from onnxscript_nanfix.formulas.tracing import BOOL, FLOAT, INT64, Tensor, op, replaces, tracer


def _mask(condition: Tensor) -> Tensor:
    """A condition as 0 and 1, in a dtype that every runtime reduces at every opset."""
    return op.Cast(condition, to=ir.DataType.INT32)


def _any(condition: Tensor, axes: Any, **attributes: int) -> Tensor:
    # Bytes are a quarter of the memory to read, and the kernel for booleans is much slower.
    # TensorRT, which is among the targets without IsNaN, computes nothing in uint8.
    if tracer().opset >= 12 and not tracer().target.symptoms("IsNaN", FLOAT):
        return cast(op.ReduceMax(cast(condition, ir.DataType.UINT8), axes, **attributes), BOOL)
    return op.ReduceMax(_mask(condition), axes, **attributes) > 0


def _reduce(op_type: str, x: Tensor, axes: Any = None, **attributes: int) -> Tensor:
    result = getattr(op, op_type)(x, axes, **attributes)
    if tracer().shows(op_type, "inf", x):
        start = -INF if op_type == "ReduceMax" else INF
        result = op.Where(_any(op.Not(op.Equal(x, start)), axes, **attributes), result, start)
    return op.Where(_any(op.IsNaN(x), axes, **attributes), NAN, result)


def _locate(op_type: str, x: Tensor, axis: int = 0, keepdims: int = 1, **ties: int) -> Tensor:
    if not (tracer().shows("TopK", "nan", x) or any(ties.values())):
        # TopK ranks a NaN first, and of equal elements the earliest.
        keys = widened(x)
        index = op.TopK(keys if op_type == "ArgMax" else -keys, ints(1), axis=axis)[1]
        return index if keepdims else op.Squeeze(index, ints(axis))
    nans = op.IsNaN(x)
    if tracer().shows(op_type, "inf", x):
        # If the extremum is NaN, nothing equals it, and the NaNs alone remain.
        extremum = getattr(op, op_type.replace("Arg", "Reduce"))(x, ints(axis))
        wins = _mask(op.Or(op.Equal(x, extremum), nans))
        return op.ArgMax(wins, axis=axis, keepdims=keepdims, **ties)
    return op.Where(
        _any(nans, ints(axis), keepdims=keepdims),
        op.ArgMax(_mask(nans), axis=axis, keepdims=keepdims, **ties),
        getattr(op, op_type)(x, axis=axis, keepdims=keepdims, **ties),
    )


for _end in ("Max", "Min"):
    replaces(f"Reduce{_end}")(functools.partial(_reduce, f"Reduce{_end}"))
    replaces(f"Arg{_end}")(functools.partial(_locate, f"Arg{_end}"))


@replaces("ReduceLogSumExp")
@rounds_once
def log_sum_exp(x: Tensor, axes: Any = None, keepdims: int = 1, **attributes: int) -> Tensor:
    top = op.ReduceMax(x, axes, **attributes)
    shift = op.Where(op.Abs(top) < INF, top, 0)
    result = op.Log(op.ReduceSum(op.Exp(x - shift), axes, **attributes)) + shift
    # A sum over axes of length 1 drops them, whether or not they are known here.
    return result if keepdims else op.ReduceSum(result, axes, keepdims=0, **attributes)


@replaces("Softmax")
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """All NaN unless the row's maximum is finite, as exp(x - max) / sum gives."""
    is_sound = op.Abs(op.ReduceMax(x, ints(axis))) < INF
    return op.Where(is_sound, op.Softmax(x, axis=axis), NAN)


@replaces("TopK")
def top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, **_: int) -> tuple[Tensor, Tensor]:
    """Rank with each NaN as infinite, then move the NaNs past the true infinities."""
    nans, length = op.IsNaN(x), op.Gather(op.Shape(x), ints(axis))
    order = op.TopK(op.Where(nans, INF, x), length, axis=axis, largest=largest)[1]
    places = op.CumSum(op.Expand(cast(1, INT64), op.Shape(x)), cast(axis, INT64))
    moves = op.GatherElements(cast(nans, INT64), order, axis=axis) * length
    chosen = op.TopK(places - moves if largest else places + moves, k, axis=axis, largest=0)[1]
    indices = op.GatherElements(order, chosen, axis=axis)
    return op.GatherElements(x, indices, axis=axis), indices
