"""Cures that keep an elementwise node, and put in the results at NaN, infinity and the poles."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas import whole_numbers
from onnxscript_nanfix.formulas.basics import INF, NAN, cast
from onnxscript_nanfix.formulas.tracing import (
    DOUBLE,
    INT64,
    Tensor,
    constant,
    immune,
    may_be_nan,
    number_of,
    op,
)
from onnxscript_nanfix.guards._declaration import Witness, X, Y, guard

_DOMAINS = {
    **dict.fromkeys(("Acos", "Asin", "Atanh"), (-1, 1)),
    **dict.fromkeys(("Log", "Sqrt"), (0, INF)),
    "Acosh": (1, INF),
}
_POLES = {"Atanh": (-1, 1), "Log": (0,)}


def _passing_nan(op_type: str, *operands: Tensor, **attributes: Any) -> Tensor:
    result = getattr(op, op_type)(*operands, **attributes)
    for x in filter(may_be_nan, operands):
        result = op.Where(op.IsNaN(x), x, result)
    return result


def _at(points: Any, op_type: str, right: Callable[..., Any], x: Tensor) -> Tensor:
    result = getattr(op, op_type)(x)
    for point in points:
        with np.errstate(all="ignore"):
            value = float(right(np.float64(point)))
        result = op.Where(op.Equal(x, point), value, result)
    return result


def _at_infinity(op_type: str, right: Callable[..., Any], x: Tensor) -> Tensor:
    return _at((INF, -INF), op_type, right, x)


def _in_domain(op_type: str, right: Callable[..., Any], x: Tensor) -> Tensor:
    low, high = _DOMAINS[op_type]
    result = op.Where(x < low, NAN, _at(_POLES.get(op_type, ()), op_type, right, x))
    return result if high == INF else op.Where(x > high, NAN, result)


@guard("Sqrt", "inf", name="root_of_finite")
def root_of_finite(x: Tensor) -> Tensor:
    """What the clip takes off is put back. `Where` is slow on the columns that norms have."""
    with immune("Clip", "nan"):
        finite = op.Clip(x, -INF, float(x.dtype.max))
    return op.Sqrt(finite) - (finite - x)


def examine_function(op_type: str, right: Callable[..., Any], *, periodic: bool = False) -> None:
    """Declare a function of one operand and no attribute."""
    # Far from 0, the error of a periodic function is a matter of digits.
    near = (lambda x: np.where(np.isinf(x), x, np.fmod(x, 1.25))) if periodic else None
    guard(op_type, "nan", Witness(right, x=near), name="passing_nan")(
        functools.partial(_passing_nan, op_type)
    )
    guard(op_type, "inf", name="at_infinity")(functools.partial(_at_infinity, op_type, right))
    if op_type in _DOMAINS:
        guard(op_type, "finite", name="in_domain")(functools.partial(_in_domain, op_type, right))


def _at_pairs(op_type: str, right: Callable[..., Any], a: Tensor, b: Tensor) -> Tensor:
    """Where an operand is infinite or a divisor is 0, the operands' classes fix the result."""

    def classes(x: Tensor) -> dict[float, Tensor]:
        is_finite = op.Abs(x) < INF
        found = {value: op.Equal(x, value) for value in (INF, -INF, 0.0)}
        return found | {1.0: op.And(is_finite, x > 0), -1.0: op.And(is_finite, x < 0)}

    result = getattr(op, op_type)(a, b)
    for (p, is_p), (q, is_q) in itertools.product(classes(a).items(), classes(b).items()):
        with np.errstate(all="ignore"):
            value = float(right(np.float64(p), np.float64(q)))
        # The sign of a zero divisor can't be read without a division.
        if q == 0 and np.isinf(value) and op_type == "Div":
            continue
        if not (np.isfinite([p, q, value]).all()):
            result = op.Where(op.And(is_p, is_q), value, result)
    return result


for _op_type, _right in {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
}.items():
    _constant = Witness(lambda x, right=_right: right(x, 0.5), inputs=(X, 0.5))
    guard(_op_type, "nan", Witness(_right, inputs=(X, Y)), _constant, name="passing_nan")(
        functools.partial(_passing_nan, _op_type)
    )
    guard(_op_type, "inf finite", name="at_pairs")(functools.partial(_at_pairs, _op_type, _right))


@guard("Sum", "nan inf finite missing", Witness(np.add, inputs=(X, Y)), name="added")
def added(*operands: Tensor) -> Tensor:
    return functools.reduce(op.Add, operands)


@guard(
    "Mean", "nan inf finite missing", Witness(lambda x, y: (x + y) / 2, inputs=(X, Y)), name="mean"
)
def mean(*operands: Tensor) -> Tensor:
    return added(*operands) / len(operands)


@guard("Mod", "nan inf finite", Witness(np.fmod, {"fmod": 1}, (X, Y)), name="fmod")
def fmod(a: Tensor, b: Tensor, **attributes: int) -> Tensor:
    small = a
    if not attributes.get("fmod"):
        # The result has the divisor's sign.
        small = op.Where(op.Or(op.And(a < 0, b > 0), op.And(a > 0, b < 0)), a + b, a)
    rest = op.Where(op.Abs(a) < op.Abs(b), small, op.Mod(a, b, **attributes))
    return op.Where(op.And(op.Abs(a) < INF, op.Abs(b) > 0), rest, NAN)


_POWERS = [
    Witness(lambda x, exponent=exponent: x**exponent, inputs=(X, exponent))
    for exponent in (2.0, 3.0)
]


@guard("Pow", "nan inf finite", Witness(np.power, inputs=(X, Y)), *_POWERS, name="power")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    """C's special cases, around the power of a positive finite base."""
    if number_of(exponent) in (1, 2, 3):
        return functools.reduce(op.Mul, [base] * int(number_of(exponent) or 1))
    y, size = cast(exponent, base.dtype), op.Abs(base)
    grows = op.Not(op.Xor(size > 1, y > 0))
    is_extreme = op.Or(op.Equal(op.Abs(y), INF), op.Or(op.Equal(size, 0), op.Equal(size, INF)))
    extreme = op.Where(grows, cast(INF, base.dtype), 0)
    result = op.Where(is_extreme, extreme, op.Pow(size, y))
    result = op.Where(op.Equal(size, 1), 1, result)
    is_whole = op.Equal(op.Floor(y), y)
    is_odd = op.And(is_whole, op.Floor(y * 0.5) < y * 0.5)
    result = op.Where(op.And(base < 0, is_odd), -result, result)
    is_complex = op.And(op.And(base < 0, size < INF), op.Not(is_whole))
    result = op.Where(op.Or(is_complex, op.Or(op.IsNaN(base), op.IsNaN(y))), NAN, result)
    return op.Where(op.Or(op.Equal(y, 0), op.Equal(base, 1)), 1, result)


_INTEGERS = (ir.DataType.INT32, INT64)
_FIRST_POWER = Witness(lambda x: x, inputs=(X, [1.0]), x=np.arange(20), dtypes=_INTEGERS)


@guard("Pow", "digits", _FIRST_POWER, dtypes=_INTEGERS, name="whole_power")
def whole_power(base: Tensor, exponent: Tensor) -> Tensor:
    """A power in floats may fall just short of a whole number, and is then cut to the one below."""
    if exponent.dtype.is_integer():
        return whole_numbers.exact_power(base, exponent)
    if (number := number_of(exponent)) and float(number).is_integer():
        return whole_numbers.exact_power(base, constant(number, INT64))
    y = cast(exponent, DOUBLE)
    result = op.Pow(cast(base, DOUBLE), y)
    is_whole = op.And(op.Equal(op.Floor(y), y), y > 0)
    return cast(op.Where(is_whole, op.Round(result), result), base.dtype)
