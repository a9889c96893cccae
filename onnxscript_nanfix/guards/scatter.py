"""Scatters with a reduction."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import NAN, cast, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, HALVES, Tensor, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard


def _widened(op_type: str, data: Tensor, indices: Tensor, updates: Tensor, **how: Any) -> Tensor:
    return cast(getattr(op, op_type)(widened(data), indices, widened(updates), **how), data.dtype)


for _op_type, _indices in (("ScatterND", [[0]]), ("ScatterElements", [0])):
    guard(
        _op_type,
        "missing",
        Witness(lambda x: x * 2, {"reduction": "add"}, (X, _indices, X), [1.0]),
        when=lambda *_, reduction=None, **__: reduction not in (None, "none"),
        dtypes=HALVES,
    )(functools.partial(_widened, _op_type))


@guard(
    "ScatterElements",
    "nan",
    Witness(lambda x: np.maximum(x, x[::-1]), {"reduction": "max"}, (X, [1, 0], X), [1, NAN]),
    when=lambda *_, reduction=None, **__: reduction in ("max", "min"),
)
def scatter_extrema(data: Tensor, indices: Tensor, updates: Tensor, **how: Any) -> Tensor:
    """The same reduction once more, over a mask in which NaN wins."""
    winner = 1 if how["reduction"] == "max" else -1
    into, values = (cast(op.IsNaN(each), FLOAT) * winner for each in (data, updates))
    has_nan = op.Equal(op.ScatterElements(into, indices, values, **how), winner)
    return op.Where(has_nan, NAN, op.ScatterElements(data, indices, updates, **how))
