"""Signs, infinities and the rounding of quotients."""

from __future__ import annotations

from onnxscript_nanfix.formulas import signs
from onnxscript_nanfix.formulas.basics import INF, cast, rounded_to, rounds_once, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, Number, Tensor, op
from onnxscript_nanfix.ops._declaration import Witness, declare, retraces, translates
from onnxscript_nanfix.ops._operands import comparable, is_float, promoted
from onnxscript_nanfix.ops.constants import aten_div, aten_where

SIGNBIT = declare(
    "signbit",
    "signbit takes -0.0 for positive, heaviside takes NaN for positive, copysign doesn't export.",
    Witness("torch.signbit(x)", {"x": [-0.0, 0.0, -1.0]}),
    ulp=0,
)


@translates(SIGNBIT, "signbit")
def aten_signbit(self: Tensor) -> Tensor:
    return signs.signbit(self) if is_float(self) else comparable(self) < 0


@translates(SIGNBIT, "copysign.Tensor", "copysign.Scalar")
def aten_copysign(self: Tensor, other: Tensor | Number) -> Tensor:
    a, b = promoted(self, other, to_float=True)
    return signs.with_sign_of(op.Abs(a), b)


@translates(SIGNBIT, "heaviside")
def aten_heaviside(self: Tensor, values: Tensor) -> Tensor:
    x = comparable(self)
    return cast(op.Where(op.Equal(x, 0), comparable(values), cast(x > 0, x.dtype)), self.dtype)


ISINF = declare(
    "isinf",
    "isinf, and so nan_to_num, takes a large float64 for infinite; isclose loses its tolerance.",
    Witness("torch.isinf(x)", {"x": [1e200, INF]}, "float64"),
    ulp=0,
)


def _as_float(x: Tensor) -> Tensor:
    return x if is_float(x) else cast(x, FLOAT)


@translates(ISINF, "isinf")
def aten_isinf(self: Tensor) -> Tensor:
    return signs.is_infinite(_as_float(self))


@translates(ISINF, "isposinf")
def aten_isposinf(self: Tensor) -> Tensor:
    return op.Equal(_as_float(self), INF)


@translates(ISINF, "isneginf")
def aten_isneginf(self: Tensor) -> Tensor:
    return op.Equal(_as_float(self), -INF)


@translates(ISINF, "isfinite")
def aten_isfinite(self: Tensor) -> Tensor:
    return op.Abs(_as_float(self)) < INF


@translates(ISINF, "isclose")
def aten_isclose(
    self: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    a, b = _as_float(self), _as_float(other)
    error = op.Abs(a - b)
    within = op.And(error < INF, error <= op.Abs(b * rtol) + atol)
    close = op.Or(op.Equal(self, other), within)
    return op.Or(close, op.And(op.IsNaN(a), op.IsNaN(b))) if equal_nan else close


DIVISION = declare(
    "division",
    "Floor division and remainder round the quotient first: 1 // 0.1 is 10, and 3 % inf is NaN.",
    Witness("x // y", {"x": [1.0, -3.0], "y": [0.1, INF]}),
    ulp=1,
)


@translates(DIVISION, "floor_divide", "floor_divide.Scalar")
def aten_floor_divide(self: Tensor, other: Tensor | Number, *, wide: bool = True) -> Tensor:
    return rounds_once(signs.floor_divide)(*promoted(self, other), in_float64=wide)


@translates(DIVISION, "div.Tensor_mode", "div.Scalar_mode")
def aten_div_mode(
    self: Tensor, other: Tensor | Number, rounding_mode: str | None = None, *, wide: bool = True
) -> Tensor:
    if rounding_mode == "floor":
        return aten_floor_divide(self, other, wide=wide)
    if rounding_mode is None:
        return aten_div(self, other)
    a, b = promoted(self, other)
    if not is_float(a):
        return a / b
    quotient = widened(a) / widened(b)
    # Eager rounds a 16-bit quotient before it truncates, unless the divisor has one element.
    if any(size != 1 for size in getattr(other, "shape", ())):
        quotient = rounded_to(quotient, a.dtype)
    return cast(signs.truncate(quotient), a.dtype)


@translates(DIVISION, "remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def aten_remainder(self: Tensor | Number, other: Tensor | Number) -> Tensor:
    return rounds_once(signs.remainder)(*promoted(self, other))


@translates(DIVISION, "fmod.Tensor", "fmod.Scalar")
def aten_fmod(self: Tensor, other: Tensor | Number) -> Tensor:
    return signs.fmod(*promoted(self, other))


NEGATIVE_ZERO = declare(
    "negative_zero",
    "where turns -0.0 into 0.0, so that its reciprocal changes sign.",
    Witness("1 / torch.where(x < 1, x, 1.0)", {"x": [-0.0, 2.0]}),
    ulp=0,
    exact=True,
)

retraces(NEGATIVE_ZERO, "where.self", "masked_fill.Scalar", "masked_fill.Tensor")
translates(NEGATIVE_ZERO, "where.Scalar", "where.ScalarSelf", "where.ScalarOther")(aten_where)
