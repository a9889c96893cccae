"""Integer, boolean and mixed operands, where ONNX takes only floats or only one dtype."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas import whole_numbers
from onnxscript_nanfix.formulas.basics import cast, ints
from onnxscript_nanfix.formulas.tracing import (
    BOOL,
    FLOAT,
    INT64,
    Number,
    Tensor,
    constant,
    immune,
    op,
)
from onnxscript_nanfix.ops._binding import stock, untraced
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._loops import loop
from onnxscript_nanfix.ops._operands import is_float, promoted, rank

INTEGERS = declare(
    "integers",
    "floor, round and isnan of integers, and stack of mixed dtypes, give an invalid model.",
    Witness("i.floor()", {"i": [1, 2]}),
    ulp=4,
    cases=(
        *(
            f"torch.bitwise_{side}_shift({pair})"
            for side in ("left", "right")
            for pair in ("x.long(), y.long()", "x.long(), 2", "-9, y.long()")
        ),
        *("x.long() << 2", "x.long() >> 1", "x.long() << y.long()", "x.long() >> y.long()"),
        *("x.floor()", "x.ceil()", "x.round()", "x.trunc()", "x.isnan()", "x.abs()"),
        *("torch.stack([x, y.long(), x > 0])", "torch.cat([y > 0, x], -1)", "x.long() ** 19"),
        *(
            "x.long() ** y.long()",
            "x ** 2",
            "x.relu()",
            "F.linear(x.long(), y[0].long())",
            "x.abs() ** y",
        ),
    ),
)


def _on_floats_only(overload: str, self: Tensor) -> Tensor:
    return stock(f"aten::{overload}")(self) if is_float(self) else self


for _overload in ("floor", "ceil", "round", "trunc"):
    translates(INTEGERS, _overload)(functools.partial(_on_floats_only, _overload))


@translates(INTEGERS, "isnan")
def aten_isnan(self: Tensor) -> Tensor:
    return op.IsNaN(self) if is_float(self) else op.Expand(cast(False, BOOL), op.Shape(self))


@translates(INTEGERS, "relu")
def aten_relu(self: Tensor) -> Tensor:
    return op.Relu(self) if is_float(self) else op.Max(self, 0)


@translates(INTEGERS, "linear")
def aten_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_float(input):
        return untraced(stock("aten::linear"), input, weight, bias)
    product = op.MatMul(input, op.Transpose(weight))
    return product if bias is None else product + bias


@translates(INTEGERS, "abs")
def aten_abs(self: Tensor) -> Tensor:
    return op.Abs(self) if self.dtype.is_signed() else self


@translates(INTEGERS, "cat")
def aten_cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    # An empty vector may stand beside tensors of any rank, and still counts for the dtype.
    given = promoted(*tensors)
    kept = [each for each in given if each.shape != [0]]
    return op.Concat(*kept, axis=dim) if kept else given[0]


@translates(INTEGERS, "stack")
def aten_stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return op.Concat(*(op.Unsqueeze(each, ints(dim)) for each in promoted(*tensors)), axis=dim)


@translates(INTEGERS, "pow.Tensor_Scalar", "pow.Tensor_Tensor")
def aten_pow(self: Tensor, exponent: Tensor | Number) -> Tensor:
    base, power = promoted(self, exponent)
    if is_float(base):
        return stock("aten::pow.Tensor_Tensor")(base, power)
    return whole_numbers.exact_power(base, power)


def _shifted(self: Any, other: Any, *, left: bool) -> Tensor:
    """BitShift takes only unsigned integers. A shift past the width leaves only the sign."""
    x, count = promoted(self, other)
    wide, count = cast(x, INT64), cast(count, INT64)
    is_beyond = op.Or(count < 0, count >= x.dtype.bitwidth)
    powers = constant(np.left_shift(1, np.arange(64, dtype=np.int64)), INT64)
    if left:
        return cast(op.Where(is_beyond, 0, wide * op.Gather(powers, op.Mod(count, 64))), x.dtype)
    divisor = op.Gather(powers, op.Min(op.Mod(count, 64), 62))
    shifted = (wide - op.Mod(wide, divisor)) / divisor
    return cast(op.Where(op.Or(is_beyond, count > 62), -cast(wide < 0, INT64), shifted), x.dtype)


for _side in ("left", "right"):
    _kinds = ("Tensor", "Tensor_Scalar", "Scalar_Tensor")
    _operators = [f"__{_side[0]}shift__.{each}" for each in ("Scalar", "Tensor")]
    _names = (*(f"bitwise_{_side}_shift.{each}" for each in _kinds), *_operators)
    translates(INTEGERS, *_names)(functools.partial(_shifted, left=_side == "left"))


TRUTH = declare(
    "any",
    "any of an empty tensor is true, and any and all fail on a 0-d tensor with a dim.",
    Witness("x[:0].any()", {"x": [1.0, 2.0]}),
    ulp=0,
    cases=(
        *(
            f"(x > 1).{name}({how})"
            for name in ("any", "all")
            for how in ("", "0", "(0, -1), True")
        ),
        *("torch._is_any_true(x > 1)", "torch._is_all_true(x > -9)"),
    ),
)


def aten_any(
    self: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    negated: bool = False,
) -> Tensor:
    """With `negated`, whether none is false."""
    found, axes = cast(self, BOOL), [dim] if isinstance(dim, int) else dim
    if rank(self) and (axes is None or axes):
        flags = cast(op.Not(found) if negated else found, FLOAT)
        # A sum, since some runtimes refuse the maximum of nothing.
        with immune("ReduceSum", "digits"):
            over = ints(*(axis % rank(self) for axis in axes)) if axes else None
            count = op.ReduceSum(flags, over, keepdims=keepdim)
        with immune("Greater", "nan"):
            found = count < 1 if negated else count > 0
    return cast(found, self.dtype if self.dtype == ir.DataType.UINT8 else BOOL)


_ALL = ("all", "all.dim", "all.dims", "_is_all_true")
translates(TRUTH, "any", "any.dim", "any.dims", "_is_any_true")(aten_any)
translates(TRUTH, *_ALL)(functools.partial(aten_any, negated=True))


DIVISORS = declare(
    "gcd",
    "gcd and lcm don't export.",
    Witness("i.gcd(j)", {"i": [12, -9, 0], "j": [18, 6, 5]}),
    ulp=0,
    cases=("x.long().gcd(y.long())", "x.long().lcm(y.long())"),
)
# Euclid's method takes the most steps on Fibonacci numbers, of which int64 holds 92.
_MOST_DIVISIONS = 93


@translates(DIVISORS, "gcd")
def aten_gcd(self: Tensor, other: Tensor) -> Tensor:
    def step(_: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        is_done = op.Equal(b, 0)
        return [op.Where(is_done, a, b), op.Mod(a, op.Where(is_done, 1, b))]

    def goes_on(_: Tensor, b: Tensor) -> Tensor:
        return op.ReduceSum(cast(b > 0, INT64), keepdims=False) > 0

    operands = promoted(self, other)
    a, b = (op.Abs(cast(each, INT64)) for each in operands)
    state = [op.Max(a, b), op.Min(a, b)]
    divisor, _ = loop("gcd", cast(_MOST_DIVISIONS, INT64), step, state, goes_on)
    return cast(divisor, operands[0].dtype)
