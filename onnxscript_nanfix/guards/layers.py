"""Resizing, transposed convolution and quantizing."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF, NAN, along, cast, ints, select, sliced, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, HALVES, Tensor, immune, op, whole_numbers_of
from onnxscript_nanfix.guards._declaration import Witness, X, guard
from onnxscript_nanfix.guards._tracer import is_an_input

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


@guard("ConvTranspose", "spreads", _WEIGHTS, name="numbers_as_weights")
def numbers_as_weights(
    x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any
) -> Tensor:
    """The kernel gets no NaN weight. Another, with one channel a group, finds what those reach."""
    nans, groups = op.IsNaN(w), attributes.get("group", 1)
    y = op.ConvTranspose(x, op.Where(nans, 0, w), bias, **attributes)
    flags = cast(nans, FLOAT)
    with immune("ReduceSum", "digits empty"):
        if groups == 1:
            flags = op.ReduceSum(flags, ints(0))
        else:
            by_group = op.Concat(ints(groups, -1), sliced(op.Shape(w), 0, 1), axis=0)
            flags = op.ReduceSum(op.Reshape(flags, by_group), ints(1), keepdims=0)
    ones = cast(op.Not(op.Slice(x, ints(0, 0), ints(1, groups), ints(0, 1)) < -INF), FLOAT)
    return y + select(op.ConvTranspose(ones, flags, **attributes) > 0.5, NAN, 0, y.dtype)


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
            clipped = op.Clip(x, -end, end)
            if is_an_input(x):
                # ONNX Runtime 1.20 fails to load a Clip between an input and a QuantizeLinear.
                with immune("Min", "inf"):
                    clipped = op.Min(clipped, end)
            return _quantized(clipped, scale, zero, attributes)
        end = along(x, attributes.get("axis", 1), end)
        return _quantized(op.Min(op.Max(x, -end), end), scale, zero, attributes)
