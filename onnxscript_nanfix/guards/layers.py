"""Resizing, transposed convolution and quantizing."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import (
    INF,
    NAN,
    along,
    cast,
    ints,
    rounds_once,
    select,
    widened,
)
from onnxscript_nanfix.formulas.tracing import FLOAT, HALVES, Tensor, immune, op, whole_numbers_of
from onnxscript_nanfix.guards._declaration import Witness, X, guard

# A quarter of one and three quarters of the other cancel.
_CANCELLING = Witness(
    lambda x: x @ [[1, 0.75, 0.25, 0], [0, 0.25, 0.75, 1]],
    {"mode": "linear"},
    (X, None, None, [1, 1, 1, 4]),
    [[[[-683.0, 2050.0]]]],
    dtypes=HALVES[:1],
)


@guard(
    "Resize",
    "digits",
    _CANCELLING,
    when=lambda *_, mode="nearest", **__: mode == "linear",
    dtypes=HALVES,
    name="widened",
)
def resize(x: Tensor, *others: Tensor | None, **attributes: Any) -> Tensor:
    return cast(op.Resize(widened(x), *others, **attributes), x.dtype)


# Only the first output is a product with the first weight.
_WEIGHTS = Witness(lambda x: x * 1, inputs=([[[1.0]]], X), x=[[[NAN, 1.0, 2.0]]], symptom="spreads")


@guard("ConvTranspose", "spreads", _WEIGHTS, name="finite_weights")
@rounds_once
def finite_weights(x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    """The kernel gets finite weights. Two more count the terms of the others, and their signs."""

    def sign(values: Tensor) -> Tensor:
        return cast(values > 0, FLOAT) - cast(values < 0, FLOAT)

    is_finite = op.Abs(w) < INF
    signs = op.Where(is_finite, 0, sign(w))
    y = op.ConvTranspose(x, op.Where(is_finite, w, cast(signs, w.dtype)), bias, **attributes)
    ones = cast(op.Not(x < -INF), FLOAT)
    count = op.ConvTranspose(ones, cast(op.Not(is_finite), FLOAT), **attributes)
    balance = op.ConvTranspose(sign(x), signs, **attributes)
    infinity = select(balance > 0, INF, -INF, y.dtype)
    special = op.Where(op.Abs(balance) + 0.5 < count, NAN, infinity)
    return y + op.Where(count > 0.5, special, 0)


_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


def _quantizing(x: float, right: int, symptom: str) -> Witness:
    inputs = (X, 1.0, np.uint8(128))
    return Witness(
        lambda x: np.where(x == 1, 129, right).astype(np.uint8),
        inputs=inputs,
        x=[x, 1.0],
        symptom=symptom,
    )


def _gives_bytes(
    _: Tensor, __: Tensor, zero: Tensor | None = None, output_dtype: int = 0, **attributes: int
) -> bool:
    dtype = zero.dtype if zero is not None else output_dtype or ir.DataType.UINT8
    return dtype in _BYTES and not attributes.get("block_size")


def _quantized(x: Tensor, scale: Tensor, zero: Tensor | None, attributes: dict[str, int]) -> Tensor:
    result = op.QuantizeLinear(x, scale, zero, **attributes)
    default = ir.DataType(attributes.get("output_dtype") or ir.DataType.UINT8)
    result.dtype = default if zero is None else zero.dtype
    return result


@guard("QuantizeLinear", "nan", _quantizing(NAN, 0, "nan"), when=_gives_bytes, name="nan_as_lowest")
def nan_as_lowest(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, **attributes: int
) -> Tensor:
    """The specification is silent. This is ONNX Runtime's answer on the CPU, and eager's."""
    numbers = op.Where(op.IsNaN(x), -float(x.dtype.max), x)
    numbers.shape = x.shape
    return _quantized(numbers, scale, zero, attributes)


def _can_wrap(x: Tensor, scale: Tensor, zero: Tensor | None = None, **attributes: int) -> bool:
    is_shifted = zero is not None and any(whole_numbers_of(zero) or [1])
    return is_shifted and _gives_bytes(x, scale, zero, **attributes)


@guard("QuantizeLinear", "wraps", _quantizing(INF, 255, "wraps"), when=_can_wrap, name="bounded")
def bounded(x: Tensor, scale: Tensor, zero: Tensor | None = None, **attributes: int) -> Tensor:
    """A kernel may add the zero point before it saturates. From 512 steps on, all is saturated."""
    end = cast(op.Abs(scale), x.dtype) * 512
    # What becomes of a NaN is another symptom.
    with immune("Clip Max Min", "nan bound"):
        if scale.shape in ([], [1]):
            end = op.Reshape(end, ints())
            return _quantized(op.Clip(x, -end, end), scale, zero, attributes)
        end = along(x, attributes.get("axis", 1), end)
        return _quantized(op.Min(op.Max(x, -end), end), scale, zero, attributes)
