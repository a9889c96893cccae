"""Scatters with a reduction."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import NAN, arange, cast, ints, rounds_once, size_of, sliced
from onnxscript_nanfix.formulas.tracing import FLOAT, HALVES, Tensor, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard


def _reduces(*_: Any, reduction: str | None = None, **__: Any) -> bool:
    return reduction not in (None, "none")


for _op_type, _indices in (("ScatterND", [[0]]), ("ScatterElements", [0])):
    guard(
        _op_type,
        "missing",
        Witness(lambda x: x * 2, {"reduction": "add"}, (X, _indices, X), [1.0]),
        when=_reduces,
        dtypes=HALVES,
        name="widened",
    )(rounds_once(getattr(op, _op_type)))


def _extrema(op_type: str, data: Tensor, indices: Tensor, updates: Tensor, **how: Any) -> Tensor:
    """The same reduction once more, over a mask in which NaN wins."""
    scatter, winner = getattr(op, op_type), 1 if how["reduction"] == "max" else -1
    into, values = (cast(op.IsNaN(each), FLOAT) * winner for each in (data, updates))
    has_nan = op.Equal(scatter(into, indices, values, **how), winner)
    return op.Where(has_nan, NAN, scatter(data, indices, updates, **how))


for _op_type, _indices in (("ScatterND", [[1], [0]]), ("ScatterElements", [1, 0])):
    guard(
        _op_type,
        "nan",
        Witness(lambda x: np.maximum(x, x[::-1]), {"reduction": "max"}, (X, _indices, X), [1, NAN]),
        when=lambda *_, reduction=None, **__: reduction in ("max", "min"),
        name="scatter_extrema",
    )(functools.partial(_extrema, _op_type))


@guard("ScatterND", "race nan", when=_reduces, name="scatter_rows")
def scatter_rows(data: Tensor, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """By ScatterElements, which takes the updates to one place in turn."""
    shape, depth = op.Shape(data), size_of(indices, -1)
    outer, inner = sliced(shape, 0, 0, depth), sliced(shape, 0, depth)
    # The product of no lengths is 1, whatever a kernel makes of it.
    count, width = (op.ReduceProd(op.Concat(each, ints(1), axis=0)) for each in (outer, inner))
    # Looked up and not multiplied out, so that a negative index counts from its own axis's end.
    numbers = op.Reshape(arange(count), outer, allowzero=True)
    rows = op.Reshape(op.GatherND(numbers, indices), ints(-1, 1))
    table = op.Reshape(data, op.Concat(count, width, axis=0), allowzero=True)
    extent = op.Concat(size_of(rows, 0), width, axis=0)
    values = op.Reshape(updates, extent, allowzero=True)
    result = op.ScatterElements(table, op.Expand(rows, extent), values, reduction=reduction)
    return op.Reshape(result, shape, allowzero=True)
