"""Quantizing. quantized_decomposed is in the table only once torch has defined it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import cast, ints, widened
from onnxscript_nanfix.formulas.shortcuts import or_shorter
from onnxscript_nanfix.formulas.tracing import FLOAT, Tensor, immune, op, tracer
from onnxscript_nanfix.graphs.intervals import Range
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import rank

_QUANTIZE = "torch.ops.quantized_decomposed.quantize_per_tensor"
_DEQUANTIZE = "torch.ops.quantized_decomposed.dequantize_per_tensor"
_QUANTIZED = [ir.DataType[name] for name in ("UINT8", "INT8", "UINT16", "INT16")]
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
    is_clipped = not (is_known and quant_min <= to.min and to.max <= quant_max)
    if is_clipped:
        # Before the node, since runtimes fuse only a dequantize that follows it at once.
        with immune("Clip", "nan"):
            x = op.Clip(x, low * step, high * step)
    # Eager casts a NaN to an integer here, which leaves it unspecified.
    with immune("QuantizeLinear", "nan wraps" if is_clipped else "nan"):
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


FAKE_QUANTIZE = declare(
    "fake_quantize",
    "fake_quantize takes only three ranges, and fails on a scale or a zero point of one element.",
    Witness("torch.fake_quantize_per_tensor_affine(x, 0.5, 1, 0, 15)", {"x": [-1.0, 3.1, 100.0]}),
    ulp=1,
    cases=(
        "torch.fake_quantize_per_tensor_affine(x.amax(), 0.125, 3, -8, 7)",
        "torch.fake_quantize_per_tensor_affine(x.amin(), 0.125, 3, -1000, 1000)",
        "torch.fake_quantize_per_tensor_affine(x.amax(), torch.ones(1), torch.ones(1).int(), 0, 9)",
        "torch.fake_quantize_per_channel_affine("
        "x.amax().expand(3, 2), torch.tensor([0.5, 2]), torch.arange(2).int(), 1, -127, 127)",
    ),
)


def _as_it_is(x: Range) -> Callable[[Tensor], Tensor] | None:
    return None if x.nan else lambda x: x


def _faked(x: Tensor, step: Tensor, zero: Tensor, low: int, high: int, axis: int | None) -> Tensor:
    """The scale and the zero point are 0-d, or vectors along an axis."""

    def along(values: Tensor) -> Tensor:
        return values if axis is None else op.Reshape(values, ints(-1, *[1] * (rank(x) - 1 - axis)))

    def clamped(values: Tensor, least: Any, most: Any) -> Tensor:
        """Eager takes a NaN for the lowest value."""
        return op.Where(least < values, op.Where(most < values, most, values), least)

    wide, offset = widened(x), along(cast(zero, FLOAT))
    dtypes = (
        each for each in _QUANTIZED if _has_node(each) and each.min <= low and high <= each.max
    )
    to = next(dtypes, None)
    if to is None or wide.dtype != FLOAT or zero.dtype.is_floating_point():
        scale, offset = cast(along(step), wide.dtype), cast(offset, wide.dtype)
        steps = wide * cast(op.Reciprocal(along(step)), wide.dtype)
        steps = (
            op.Round(steps + offset) if zero.dtype.is_floating_point() else op.Round(steps) + offset
        )
        steps = clamped(steps, cast(low, wide.dtype), cast(high, wide.dtype))
        return cast((steps - offset) * scale, x.dtype)
    is_clamped = (low, high) != (to.min, to.max)
    if is_clamped:
        wide = clamped(wide, (-offset + low) * along(step), (-offset + high) * along(step))
    else:
        wide = or_shorter(op.Where(op.IsNaN(wide), -float(FLOAT.max), wide), _as_it_is, wide)
    per_axis = {} if axis is None else {"axis": axis}
    with immune("QuantizeLinear", "nan wraps" if is_clamped else "nan"):
        quantized = op.QuantizeLinear(wide, step, cast(zero, to), **per_axis)
    quantized.dtype = to
    result = op.DequantizeLinear(quantized, step, cast(zero, to), **per_axis)
    result.dtype = FLOAT
    return cast(result, x.dtype)


@translates(FAKE_QUANTIZE, "fake_quantize_per_tensor_affine")
@translates(FAKE_QUANTIZE, "fake_quantize_per_tensor_affine.tensor_qparams")
def aten_fake_quantize_per_tensor_affine(
    self: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    zero = _scalar(zero_point, ir.DataType.INT32)
    return _faked(self, _scalar(scale, FLOAT), zero, quant_min, quant_max, None)


@translates(FAKE_QUANTIZE, "fake_quantize_per_channel_affine")
def aten_fake_quantize_per_channel_affine(
    self: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    return _faked(self, cast(scale, FLOAT), zero_point, quant_min, quant_max, axis % rank(self))
