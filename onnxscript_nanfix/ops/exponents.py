"""The parts of a float, by arithmetic, since ONNX can't read its bits."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas import signs
from onnxscript_nanfix.formulas.basics import INF, cast
from onnxscript_nanfix.formulas.tracing import DOUBLE, INT64, Tensor, constant, immune, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import promoted

EXPONENTS = declare(
    "exponents",
    "frexp and nextafter don't export.",
    Witness("x.frexp()", {"x": [0.0, 1e-40, -8.0, INF]}),
    ulp=0,
    cases=("x.frexp()", "x.nextafter(y)"),
)


def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """x 2^exponent, exactly. In two steps, since the power alone may leave the range."""
    powers, half = constant(np.ldexp(1.0, np.arange(-540, 541)), DOUBLE), exponent / 2
    return x * op.Gather(powers, half + 540) * op.Gather(powers, exponent - half + 540)


def _is_ordinary(x: Tensor) -> Tensor:
    return op.And(cast(0, DOUBLE) < op.Abs(x), op.Abs(x) < INF)


def _exponent(x: Tensor) -> Tensor:
    """Of a float64: that for which the mantissa is from 1/2 up to 1, or else 0."""
    size = op.Where(_is_ordinary(x), op.Abs(x), 0.5)
    with immune("Log", "digits"):
        guess = cast(op.Floor(op.Log(size) / math.log(2)), INT64) + 1
    mantissa = _scaled(size, -guess)
    return guess + cast(op.Not(mantissa < 1), INT64) - cast(mantissa < 0.5, INT64)


@translates(EXPONENTS, "frexp.Tensor")
def aten_frexp(self: Tensor) -> tuple[Tensor, Tensor]:
    exponent = _exponent(x := cast(self, DOUBLE))
    return cast(_scaled(x, -exponent), self.dtype), cast(exponent, ir.DataType.INT32)


@translates(EXPONENTS, "nextafter")
def aten_nextafter(self: Tensor, other: Tensor) -> Tensor:
    operands = promoted(self, other)
    dtype, (x, goal) = operands[0].dtype, (cast(each, DOUBLE) for each in operands)
    direction = cast(x < goal, DOUBLE) - cast(goal < x, DOUBLE)
    exponent, lowest = _exponent(x), math.frexp(float(dtype.tiny))[1]
    # Below a power of 2 the floats lie twice as close.
    is_closer = op.And(op.Equal(op.Abs(_scaled(x, -exponent)), 0.5), x * direction < 0)
    exponent = op.Where(op.Equal(x, 0), lowest, op.Max(exponent - cast(is_closer, INT64), lowest))
    moved = x + _scaled(direction, exponent - (dtype.mantissa_bitwidth + 1))
    moved = op.Where(signs.is_infinite(x), direction * -float(dtype.max), moved)
    moved = op.Where(op.Equal(moved, 0), x * 0, moved)
    result = op.Where(op.Equal(direction, 0), op.Where(op.IsNaN(x), x, goal), moved)
    return cast(result, dtype)
