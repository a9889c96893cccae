"""Elementwise operators."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.graphs.intervals import APPROXIMATED, EXACT, NEAREST, UNIT, ZERO, Range
from onnxscript_nanfix.graphs.typing import FLOATS, HALVES
from onnxscript_nanfix.passes.ranges._rule import Call, rule
from onnxscript_nanfix.passes.ranges.norms import normalized

_Function = Callable[..., Any]
_BELOW_ONE = math.nextafter(1, 0)


def _monotonic(op_type: str, function: _Function, *, integers: bool = False, **how: Any) -> None:
    """`function` takes the operands, and the attributes by their names."""

    @rule(op_type, integers=integers)
    def _(call: Call) -> Range:
        given = functools.partial(function, **{k: a.value for k, a in call.node.attributes.items()})
        return call.math.apply(given, *map(call.input, range(len(call.node.inputs))), **how)


_EXACT: dict[str, _Function] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Relu": lambda x: np.maximum(x, 0),
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "IsNaN": np.isnan,
    # Either answer, since the attributes may leave an infinity out.
    "IsInf": lambda x, **_: np.isinf(x) * np.arange(2).reshape(2, 1),
}
for _op_type, _function in _EXACT.items():
    _monotonic(_op_type, _function, integers=True, error=EXACT)

_monotonic("Sub", np.subtract, integers=True, error=NEAREST)
_monotonic("Reciprocal", np.reciprocal, poles=[0.0])
# At 0 a kernel may take either side, and an infinite slope then gives NaN.
_monotonic("PRelu", lambda x, slope: np.where(x > 0, x, x * slope))
_monotonic("LeakyRelu", lambda x, alpha=0.01: np.where(x < 0, x * alpha, x))
for _op_type, _function in {"Exp": np.exp, "Sqrt": np.sqrt, "Cosh": np.cosh}.items():
    _monotonic(_op_type, _function, error=APPROXIMATED)


def _elu(x: Any, alpha: float = 1.0, inner: float = 1.0) -> Any:
    return np.where(x < 0, alpha * np.expm1(x / inner), x)


_APPROXIMATED: dict[str, _Function] = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Sinh": np.sinh,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Elu": _elu,
    "Celu": lambda x, alpha=1.0: _elu(x, alpha, alpha),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * _elu(x, alpha),
}
for _op_type, _function in _APPROXIMATED.items():
    _monotonic(_op_type, _function, error=APPROXIMATED, absolute=True)
_monotonic("Log", np.log, error=APPROXIMATED, absolute=True, poles=[0.0])
for _op_type, _function in {"Asin": np.arcsin, "Acos": np.arccos, "Acosh": np.arccosh}.items():
    _monotonic(_op_type, _function, error=APPROXIMATED, absolute=True, turns=[-1, 1])
_NEAR_POLES = {"turns": [-_BELOW_ONE, _BELOW_ONE], "poles": [-1, 1]}
_monotonic("Atanh", np.arctanh, error=APPROXIMATED, absolute=True, integers=False, **_NEAR_POLES)


@rule("Sin Cos")
def _wave(call: Call) -> Range:
    return call.math.rounded(Range(-1.0, 1.0, not call.x.is_finite), APPROXIMATED)


@rule("HardSigmoid")
def _hard_sigmoid(call: Call) -> Range:
    return UNIT | Range(nan=call.x.nan or (call.x.inf and call.attribute("alpha", 0.2) == 0))


def _times_a_gate(call: Call, x: Range) -> Range:
    """x times a gate between 0 and 1. That is 0 at -inf, which leaves NaN."""
    gate = call.math.rounded(UNIT, APPROXIMATED, absolute=True)
    found = call.math.multiply(x, gate)
    is_closed = call.attribute("alpha", 1) > 0
    return dataclasses.replace(found, minus_inf=False) if is_closed else found


rule("Gelu Mish HardSwish Swish")(lambda call: _times_a_gate(call, call.x))


@rule("ThresholdedRelu")
def _thresholded(call: Call) -> Range:
    return call.x | ZERO


def _operands(call: Call) -> list[Range]:
    return list(map(call.input, range(len(call.node.inputs))))


@rule("Add Sum", integers=True)
def _added(call: Call) -> Range | None:
    """Three or more may be added in any order."""
    first, *others = _operands(call)
    if len(others) > 1:
        return call.math.total(functools.reduce(Range.__or__, others, first), len(others) + 1)
    return functools.reduce(call.math.add, others, first)


@rule("Max Min", integers=True)
def _extremum(call: Call) -> Range:
    function = np.maximum if call.node.op_type == "Max" else np.minimum
    pair = functools.partial(call.math.apply, function, error=EXACT)
    return functools.reduce(pair, _operands(call))


@rule("Clip", integers=True)
def _clipped(call: Call) -> Range:
    x = call.x
    for position, name, beyond in ((1, "min", np.less), (2, "max", np.greater)):
        if call.value(position) is not None or call.attribute(name) is not None:
            bound = call.input(position, Range.of(call.attribute(name, 0.0)))
            x = call.math.apply(
                lambda x, b, beyond=beyond: np.where(beyond(x, b), b, x), x, bound, error=EXACT
            )
    return x


@rule("Mul", integers=True)
def _product(call: Call) -> Range:
    if call.value(0) is call.value(1):
        return call.math.square(call.x)
    for position in (0, 1):
        gate = call.source(position, "Sigmoid")
        if gate and gate.value(0) is call.value(1 - position):
            return _times_a_gate(call, gate.x)
    return normalized(call) or call.math.multiply(call.x, call.input(1))


@rule("Div", integers=True)
def _quotient(call: Call) -> Range:
    return normalized(call) or call.math.divide(call.x, call.input(1))


@rule("Pow")
def _power(call: Call) -> Range | None:
    base, exponent = call.x, call.input(1)
    if exponent.number is not None:
        # It may be computed through a logarithm, whose error the exponent magnifies.
        if not 0 < abs(exponent.number) <= 4:
            return None
        found = call.math.apply(lambda x: x**exponent.low, base, error=APPROXIMATED, poles=[0.0])
        if base.minus_inf and exponent.low % 1:
            # C's pow takes -inf for +inf here, and a kernel that goes through Sqrt gives NaN.
            found |= Range.of([math.inf if exponent.low > 0 else 0.0, math.nan])
        return found
    if base.is_finite and base.low > 0:
        return call.math.apply(np.power, base, exponent, error=APPROXIMATED, turns=[1])
    return None


@rule("Equal", integers=True)
def _equal(call: Call) -> Range:
    a, b = call.x, call.input(1)
    is_one_number = a.number is not None and a.number == b.number and a.size < 2**52
    if is_one_number or (call.value(0) is call.value(1) and not a.nan):
        return Range(1.0, 1.0)
    meet = a.low <= b.high and b.low <= a.high
    return UNIT if meet or (a.plus_inf and b.plus_inf) or (a.minus_inf and b.minus_inf) else ZERO


@rule("Cast CastLike", integers=True)
def _converted(call: Call) -> Range:
    if call.math.dtype == ir.DataType.BOOL:
        return call.math.apply(lambda x: x != 0, call.x, error=EXACT)
    source, to = getattr(call.value(0), "dtype", None), call.math.dtype
    is_wider = to == ir.DataType.DOUBLE or (source in HALVES and to == ir.DataType.FLOAT)
    is_exact = source in (to, ir.DataType.BOOL) or (source in FLOATS and is_wider)
    return call.x if is_exact else call.math.rounded(call.x, NEAREST)


@rule("DequantizeLinear", domains=("", "com.microsoft"))
def _dequantized(call: Call) -> Range | None:
    whole, zero = call.x, call.input(2, ZERO)
    if not (whole.is_finite and zero.is_finite):
        return None
    steps = call.math.rounded(Range(whole.low - zero.high, whole.high - zero.low))
    return call.math.multiply(steps, call.input(1))
