"""Arithmetic on sizes, which follows Python: integers round down, and floats have 64 bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from onnxscript_nanfix.formulas import logarithms, signs
from onnxscript_nanfix.formulas.basics import cast, ints
from onnxscript_nanfix.formulas.shortcuts import or_shorter
from onnxscript_nanfix.formulas.tracing import BOOL, DOUBLE, FLOAT, INT64, WIDE, Tensor, op
from onnxscript_nanfix.graphs.intervals import Range
from onnxscript_nanfix.ops._declaration import Witness, declare, translates

SIZES = declare(
    "sizes",
    "On dynamic sizes, floor division rounds toward zero and true division is done in float32.",
    Witness("x * -(-(x > 0).sum().item() // 4)", {"x": [1.0, 2.0]}),
    ulp=1,
    cases=("x * -(-x.numel() // 5)",),
)


def _is_float(number: Any) -> bool:
    return isinstance(number, float) or getattr(number, "dtype", BOOL).is_floating_point()


def _common(*numbers: Any) -> list[Tensor]:
    dtype = DOUBLE if any(map(_is_float, numbers)) else INT64
    return [cast(each, dtype) for each in numbers]


def _returned(result: Tensor) -> Tensor:
    """The exporter declares every float a float32. The full value goes along for a later cast."""
    if result.dtype != DOUBLE:
        return result
    single = op.Cast(result, to=FLOAT)
    single.meta[WIDE] = result
    return single


def _lone_division(a: Range, b: Range) -> Callable[..., Tensor] | None:
    """Shape inference follows that."""
    return op.Div if a.at_least(0) and b.at_least(0) else None


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == DOUBLE:
        return signs.floor_divide(a, b)
    return or_shorter((a - op.Mod(a, b)) / b, _lone_division, a, b)


def _whole(rounding: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return cast(rounding(x), INT64) if x.dtype == DOUBLE else x


_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "operator::add": op.Add,
    "operator::sub": op.Sub,
    "operator::mul": op.Mul,
    "operator::truediv": lambda a, b: cast(a, DOUBLE) / cast(b, DOUBLE),
    "operator::floordiv": _floor_divide,
    # From `capture/rewrites.py`, where neither is negative.
    "operator::ifloordiv": op.Div,
    "operator::mod": signs.remainder,
    "operator::pow": op.Pow,
    "operator::neg": op.Neg,
    "operator::pos": op.Identity,
    "operator::abs": op.Abs,
    "operator::lshift": lambda a, b: a * op.Pow(cast(2, INT64), b),
    "operator::rshift": lambda a, b: _floor_divide(a, op.Pow(cast(2, INT64), b)),
    "operator::eq": op.Equal,
    "operator::ne": lambda a, b: op.Not(op.Equal(a, b)),
    "operator::lt": op.Less,
    "operator::le": op.LessOrEqual,
    "operator::gt": op.Greater,
    "operator::ge": op.GreaterOrEqual,
    "math::floor": functools.partial(_whole, op.Floor),
    "math::ceil": functools.partial(_whole, op.Ceil),
    "math::trunc": functools.partial(_whole, lambda x: x),
    "math::pow": lambda a, b: op.Pow(cast(a, DOUBLE), cast(b, DOUBLE)),
    "torch::sym_int": functools.partial(_whole, lambda x: x),
    "torch::sym_float": lambda x: cast(x, DOUBLE),
    "torch::sym_max": op.Max,
    "torch::sym_min": op.Min,
    "torch::_sym_log2": lambda x: logarithms.log_to_base(cast(x, DOUBLE), 2),
    **{
        f"torch::_sym_{name.lower()}": lambda x, name=name: getattr(op, name)(cast(x, DOUBLE))
        for name in "Sqrt Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan".split()
    },
}


def _apply(formula: Callable[..., Tensor], *numbers: Any) -> Tensor:
    return _returned(formula(*_common(*numbers)))


def _logical(on_booleans: Callable[..., Tensor], on_integers: Any, a: Any, b: Any) -> Tensor:
    if all(isinstance(each, bool) or getattr(each, "dtype", None) == BOOL for each in (a, b)):
        return on_booleans(cast(a, BOOL), cast(b, BOOL))
    return on_integers(*_common(a, b))


for _name, _formula in _ARITHMETIC.items():
    translates(SIZES, _name)(functools.partial(_apply, _formula))
for _name, _node in {"and_": "And", "or_": "Or", "xor": "Xor"}.items():
    _nodes = getattr(op, _node), getattr(op, f"Bitwise{_node}")
    translates(SIZES, f"operator::{_name}")(functools.partial(_logical, *_nodes))


@translates(SIZES, "builtins::round")
def builtin_round(number: Any, ndigits: int | None = None) -> Tensor:
    (x,) = _common(number)
    if ndigits is None:
        return _whole(op.Round, x)
    scale = math.pow(10, ndigits)
    return _returned(cast(op.Round(cast(x, DOUBLE) * scale) / scale, x.dtype))


@translates(SIZES, "torch::sym_sum")
def sym_sum(numbers: Sequence[Any]) -> Tensor:
    return _returned(functools.reduce(op.Add, _common(*numbers)))


@translates(SIZES, "torch::sym_ite")
def sym_ite(condition: Any, a: Any, b: Any) -> Tensor:
    result = op.Where(cast(condition, BOOL), *_common(a, b))
    return cast(result, BOOL) if getattr(a, "dtype", None) == BOOL else _returned(result)


@translates(SIZES, "_local_scalar_dense")
def aten__local_scalar_dense(self: Tensor) -> Tensor:
    number = op.Reshape(self, ints())
    return number if self.dtype == BOOL else _returned(*_common(number))


@translates(SIZES, "sym_stride.int")
def aten_sym_stride(self: Tensor, dim: int) -> Tensor:
    """ONNX's tensors are contiguous."""
    return op.ReduceProd(op.Shape(self, start=dim % len(self.shape) + 1), keepdims=False)
