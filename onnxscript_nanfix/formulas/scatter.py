"""Scatters with a reduction."""

from __future__ import annotations

from typing import Any

from onnxscript_nanfix.formulas.basics import NAN, cast, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, Tensor, op, replaces


@replaces("ScatterND")
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, reduction: Any = None) -> Tensor:
    if reduction in (None, "none"):
        return op.ScatterND(data, indices, updates)
    result = op.ScatterND(widened(data), indices, widened(updates), reduction=reduction)
    return cast(result, data.dtype)


@replaces("ScatterElements")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    if reduction == "none":
        return op.ScatterElements(data, indices, updates, axis=axis)

    def scatter(into: Tensor, values: Tensor) -> Tensor:
        return op.ScatterElements(into, indices, values, axis=axis, reduction=reduction)

    result = scatter(widened(data), widened(updates))
    if reduction in ("max", "min"):
        # The same reduction over a mask in which NaN wins.
        winner = 1 if reduction == "max" else -1
        masks = (cast(op.IsNaN(each), FLOAT) * winner for each in (data, updates))
        result = op.Where(op.Equal(scatter(*masks), winner), NAN, result)
    return cast(result, data.dtype)
