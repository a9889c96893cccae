"""Quantizing and dequantizing. They are in the table only once torch has defined them."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import cast, ints, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, Tensor, immune, op, tracer
from onnxscript_nanfix.ops._declaration import Witness, declare, translates

_QUANTIZE = "torch.ops.quantized_decomposed.quantize_per_tensor"
_DEQUANTIZE = "torch.ops.quantized_decomposed.dequantize_per_tensor"
_PARAMETERS = (
    "0.125, 3, -8, 7",
    "torch.tensor(0.125), torch.tensor(3), -8, 7",
    "torch.tensor([0.125]), *map(torch.tensor, (3, -8, 7))",
)

QUANTIZE = declare(
    "quantize",
    "quantize_per_tensor ignores quant_min and quant_max, and fails on a zero point in a tensor.",
    Witness(f"{_QUANTIZE}(x, 0.5, 0, 0, 127, torch.uint8)", {"x": [-1.0, 3.0, 100.0]}),
    ulp=0,
    cases=tuple(
        f"{_DEQUANTIZE}({_QUANTIZE}(x.float(), {how}, torch.int8), {how}, torch.int8)"
        for how in _PARAMETERS
    ),
)


def _overloads(name: str) -> list[str]:
    return [f"quantized_decomposed::{name}{each}" for each in ("", ".tensor", ".tensor2")]


def _scalar(value: Any, dtype: ir.DataType) -> Tensor:
    """From a number, or from a tensor of one element."""
    is_vector = isinstance(value, ir.Value) and bool(value.shape)
    return cast(op.Reshape(value, ints()) if is_vector else value, dtype)


def _has_node(dtype: ir.DataType) -> bool:
    return dtype.bitwidth == 8 or (dtype.bitwidth == 16 and tracer().opset >= 21)


@translates(QUANTIZE, *_overloads("quantize_per_tensor"))
def quantized_decomposed_quantize_per_tensor(
    input: Tensor, scale: Any, zero_point: Any, quant_min: Any, quant_max: Any, dtype: int
) -> Tensor:
    x, to, step = widened(input), ir.DataType(dtype), _scalar(scale, FLOAT)
    low, high = (
        _scalar(bound, FLOAT) - _scalar(zero_point, FLOAT) for bound in (quant_min, quant_max)
    )
    if not _has_node(to):
        steps = op.Clip(op.Round(x * op.Reciprocal(step)), low, high)
        return cast(steps + _scalar(zero_point, FLOAT), to)
    is_known = isinstance(quant_min, int) and isinstance(quant_max, int)
    if not (is_known and quant_min <= to.min and to.max <= quant_max):
        # Before the node, since runtimes fuse only a dequantize that follows it at once.
        with immune("Clip", "nan"):
            x = op.Clip(x, low * step, high * step)
    result = op.QuantizeLinear(x, step, _scalar(zero_point, to))
    result.dtype = to
    return result


@translates(QUANTIZE, *_overloads("dequantize_per_tensor"))
def quantized_decomposed_dequantize_per_tensor(
    input: Tensor,
    scale: Any,
    zero_point: Any,
    quant_min: Any,
    quant_max: Any,
    dtype: int,
    out_dtype: int | None = None,
) -> Tensor:
    step = _scalar(scale, FLOAT)
    # The node takes int32 too, but only with a zero point of 0.
    if _has_node(input.dtype) or (input.dtype == ir.DataType.INT32 and zero_point == 0):
        result = op.DequantizeLinear(input, step, _scalar(zero_point, input.dtype))
        result.dtype = FLOAT
    else:
        result = (cast(input, FLOAT) - _scalar(zero_point, FLOAT)) * step
    return result if out_dtype in (None, -1) else cast(result, ir.DataType(out_dtype))
