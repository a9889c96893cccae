"""Circular and hyperbolic functions, and angles."""

from __future__ import annotations

import math

from onnxscript_nanfix.formulas import trigonometry
from onnxscript_nanfix.formulas.basics import INF, NAN, select
from onnxscript_nanfix.formulas.tracing import Tensor, op
from onnxscript_nanfix.ops._declaration import Witness, declare, retraces, translates
from onnxscript_nanfix.ops._operands import elementwise, promoted

FLOAT64_FUNCTIONS = declare(
    "float64_functions",
    "In float64, erf, tan, sinh and their inverses don't load, and others lose digits.",
    Witness("torch.atan(x)", {"x": [-INF, 0.3, 7.0]}, "float64"),
    ulp=4,
)

retraces(
    FLOAT64_FUNCTIONS,
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan"),
    *("tanh", "erf", "deg2rad", "rad2deg"),
)


@translates(FLOAT64_FUNCTIONS, "special_erf")
def aten_special_erf(self: Tensor) -> Tensor:
    return elementwise(op.Erf, self)


@translates(FLOAT64_FUNCTIONS, "sinc", "special_sinc")
def aten_sinc(self: Tensor) -> Tensor:
    return elementwise(trigonometry.sinc, self)


ATAN2 = declare(
    "atan2",
    "atan2 and angle turn NaN into 0, and atan2 takes the wrong quadrant on the axes.",
    Witness("torch.atan2(y, x)", {"y": [-0.0, NAN, INF], "x": [-2.0, 3.0, INF]}),
    ulp=4,
)


@translates(ATAN2, "atan2")
def aten_atan2(self: Tensor, other: Tensor) -> Tensor:
    return elementwise(trigonometry.atan2, self, other)


@translates(ATAN2, "angle")
def aten_angle(self: Tensor) -> Tensor:
    (x,) = promoted(self, to_float=True)
    return op.Where(op.IsNaN(x), x, select(x < 0, math.pi, 0, x.dtype))


HYPOT = declare(
    "hypot",
    "hypot doesn't export.",
    Witness("torch.hypot(x, y)", {"x": [3.0, 1e30, NAN], "y": [4.0, 1e30, INF]}),
    ulp=4,
    cases=("x.hypot(y)",),
)


@translates(HYPOT, "hypot")
def aten_hypot(self: Tensor, other: Tensor) -> Tensor:
    return elementwise(trigonometry.hypot, self, other)
