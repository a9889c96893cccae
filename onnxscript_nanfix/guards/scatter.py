"""Scatters with a reduction."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import (
    INF,
    NAN,
    along,
    arange,
    cast,
    ints,
    length_of,
    rounds_once,
    select,
    shape_of,
    sliced,
)
from onnxscript_nanfix.formulas.tracing import (
    FLOAT,
    HALVES,
    INT64,
    Tensor,
    op,
    tracer,
    whole_numbers_of,
)
from onnxscript_nanfix.guards._declaration import Witness, X, examine, guard, limit
from onnxscript_nanfix.guards._tracer import computes_with_shapes
from onnxscript_nanfix.runtimes import hanging

_INT32 = ir.DataType.INT32


def _reduces(*_: Any, reduction: str | None = None, **__: Any) -> bool:
    return reduction not in (None, "none")


def _takes_extrema(*_: Any, reduction: str | None = None, **__: Any) -> bool:
    return reduction in ("max", "min")


def _multiplies(*_: Any, reduction: str | None = None, **__: Any) -> bool:
    return reduction == "mul"


def _can_hang(*_: Any, reduction: str | None = None, **__: Any) -> bool:
    return reduction in hanging.REDUCTIONS


def _doubling(indices: Any, **how: Any) -> Witness:
    return Witness(lambda x: x * 2, {"reduction": "add"}, (X, indices, X), **how)


def _ones_in_one_place(indices: np.ndarray) -> Witness:
    """In float16, their sum stops at 2048."""
    inputs = (X, indices, np.ones(len(indices)))
    how: dict[str, Any] = {"x": [0.0], "dtypes": HALVES[:1], "symptom": "finite"}
    return Witness(lambda x: x + len(indices), {"reduction": "add"}, inputs, **how)


def _extrema(op_type: str, data: Tensor, indices: Tensor, updates: Tensor, **how: Any) -> Tensor:
    """The kernel gets no NaN. The same reduction once more, over a mask, finds where one goes."""
    scatter, winner = getattr(op, op_type), 1 if how["reduction"] == "max" else -1
    into, values = op.IsNaN(data), op.IsNaN(updates)
    masks = (cast(into, FLOAT) * winner, indices, cast(values, FLOAT) * winner)
    numbers = (op.Where(into, 0, data), indices, op.Where(values, 0, updates))
    return op.Where(op.Equal(scatter(*masks, **how), winner), NAN, scatter(*numbers, **how))


for _op_type, _column in (("ScatterND", (-1, 1)), ("ScatterElements", (-1,))):
    _first, _both = np.reshape([0], _column), np.reshape([1, 0], _column)
    guard(
        _op_type,
        "missing finite",
        _doubling(_first, x=[1.0]),
        _ones_in_one_place(_first.repeat(4096, 0)),
        when=_reduces,
        dtypes=HALVES,
        name="widened",
    )(rounds_once(getattr(op, _op_type)))
    _swapped = (X, _both, X)
    guard(
        _op_type,
        "nan hang",
        Witness(lambda x: np.maximum(x, x[::-1]), {"reduction": "max"}, _swapped, [1, NAN]),
        handles=_takes_extrema,
        name="scatter_extrema",
    )(functools.partial(_extrema, _op_type))
    examine(
        _op_type,
        Witness(lambda x: x * x[::-1], {"reduction": "mul"}, _swapped, [1, NAN], symptom="hang"),
    )
    limit(_op_type, "nan", _takes_extrema)
    limit(_op_type, "hang", _can_hang)


def _are_after(is_special: Tensor, like_data: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Of each update, whether it or an earlier one to the same place is special."""
    length = length_of(indices, axis)
    # tract takes int64 for a size.
    line, end = cast(along(indices, axis, arange(length)), _INT32), cast(op.Squeeze(length), _INT32)
    never, marked = cast(like_data, _INT32) + end, op.Where(is_special, line, end)
    first = op.ScatterElements(never, indices, marked, axis=axis, reduction="min")
    return line >= op.GatherElements(first, indices, axis=axis)


@guard("ScatterElements", "hang", handles=_multiplies, name="scatter_products")
@rounds_once
def scatter_products(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, **_: str
) -> Tensor:
    """The kernel gets only finite factors other than 0, so no product becomes NaN in it.

    The others are added up as their logarithms: inf, -inf or NaN. From the first of them on, a
    factor counts only by its sign, as it does in a product that is taken in order.
    """
    size, has_nan = op.Abs(updates), op.IsNaN(data)
    is_special = op.Not(op.And(size > 0, size < INF))
    is_known = indices.shape is not None and indices.shape.is_static()
    # The extrema of scatters come with opset 18.
    can_order = tracer().opset >= 18 and (is_known or computes_with_shapes())
    is_late = _are_after(is_special, has_nan, indices, axis) if can_order else is_special
    signs = select(op.Or(updates < 0, op.Reciprocal(updates) < 0), -1, 1, data.dtype)
    factors = op.Where(is_late, signs, updates)
    product = op.ScatterElements(
        op.Where(has_nan, 1, data), indices, factors, axis=axis, reduction="mul"
    )
    logs = op.Where(is_special, op.Where(op.Equal(size, 0), -INF, size), 0)
    start = select(has_nan, NAN, 0, data.dtype)
    total = op.ScatterElements(start, indices, logs, axis=axis, reduction="add")
    return product * op.Where(total < 0, 0, total + 1)


def _part(shape: Tensor, start: Tensor, end: Tensor) -> Tensor:
    lengths, first, last = map(whole_numbers_of, (shape, start, end))
    if lengths is None or first is None or last is None:
        return sliced(shape, 0, start, end)
    return ints(*lengths[first[0] : last[0]])


def _product(lengths: Tensor) -> Tensor:
    if (known := whole_numbers_of(lengths)) is not None:
        return ints(math.prod(known))
    # The product of no lengths is 1, whatever a kernel makes of it.
    return op.ReduceProd(op.Concat(lengths, ints(1), axis=0))


_WHOLE = _doubling([[0]], x=np.array([1]), dtypes=(_INT32, INT64))


@guard("ScatterND", "race nan hang missing finite", _WHOLE, when=_reduces, name="scatter_rows")
def scatter_rows(data: Tensor, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """By ScatterElements, which takes the updates to one place in turn."""
    shape, depth = shape_of(data), length_of(indices, -1)
    outer, inner = _part(shape, ints(0), depth), _part(shape, depth, ints(2**31))
    count, width = _product(outer), _product(inner)
    # Looked up and not multiplied out, so that a negative index counts from its own axis's end.
    numbers = op.Reshape(arange(count), outer, allowzero=True)
    rows = op.Reshape(op.GatherND(numbers, indices), ints(-1, 1))
    table = op.Reshape(data, op.Concat(count, width, axis=0), allowzero=True)
    extent = op.Concat(_product(_part(shape_of(indices), ints(0), ints(-1))), width, axis=0)
    values = op.Reshape(updates, extent, allowzero=True)
    result = op.ScatterElements(table, op.Expand(rows, extent), values, reduction=reduction)
    return op.Reshape(result, shape, allowzero=True)
