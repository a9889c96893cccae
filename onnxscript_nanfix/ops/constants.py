"""Constants that the default optimizer deletes, or that lose digits on their way into the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import cast, widened
from onnxscript_nanfix.formulas.tracing import (
    BOOL,
    DOUBLE,
    FLOAT,
    HALVES,
    INT64,
    Number,
    Tensor,
    number_of,
    op,
    tracer,
)
from onnxscript_nanfix.ops._declaration import Witness, declare, retraces, translates
from onnxscript_nanfix.ops._operands import is_float, named_dtype, promoted, rank

EPSILON = declare(
    "epsilon",
    "The optimizer deletes an added epsilon and a factor near 1, so x / (norm + 1e-8) gives NaN.",
    Witness("x / (x.abs() + 1e-8)", {"x": [0.0, 2.0]}),
    ulp=1,
)

SCALARS = declare(
    "scalars",
    "Python numbers pass through float32, so a float64 model loses digits and 1e-300 becomes 0.",
    Witness("x * 0.1", {"x": [1.0, 3.0]}, "float64"),
    ulp=0,
)

_FLOAT16_NORMAL = (2.0**-14, 65504.0)


def _sum(operator: Callable[..., Tensor], self: Any, other: Any, alpha: Any) -> Tensor:
    self, other = promoted(self, other)
    if number_of(alpha) == 1:
        return operator(self, other)
    b = widened(other)
    return cast(operator(widened(self), b * cast(cast(alpha, self.dtype), b.dtype)), self.dtype)


@translates(EPSILON, "add.Tensor", "add.Scalar", "prims::add")
def aten_add(self: Tensor, other: Tensor | Number, alpha: Number = 1) -> Tensor:
    a, b = promoted(self, other)
    if a.dtype == BOOL:
        return op.Or(a, b) if alpha else op.Or(a, op.And(b, False))
    # Optimizers delete an added 0, although it turns -0.0 into 0.0. They have no rule for Sum.
    adds_zero = tracer().exact and is_float(a) and 0 in (number_of(a), number_of(b))
    return _sum(op.Sum if adds_zero else op.Add, a, b, alpha)


@translates(EPSILON, "sub.Tensor", "sub.Scalar", "subtract.Tensor", "subtract.Scalar", "prims::sub")
def aten_sub(self: Tensor, other: Tensor | Number, alpha: Number = 1) -> Tensor:
    return _sum(op.Sub, self, other, alpha)


def _is_ruined_by_16_bits(factor: Any) -> bool:
    """Whether a scalar would or might leave the range of a 16-bit float."""
    if isinstance(factor, ir.Value):
        return rank(factor) == 0 and factor.dtype not in HALVES
    return bool(factor) and not _FLOAT16_NORMAL[0] <= abs(factor) <= _FLOAT16_NORMAL[1]


def _product(operator: Callable[..., Tensor], a: Tensor, b: Tensor, other: Any) -> Tensor:
    """Eager multiplies and divides a 16-bit tensor by a scalar as it was given."""
    if a.dtype in HALVES and _is_ruined_by_16_bits(other):
        return cast(operator(widened(a), cast(other, FLOAT)), a.dtype)
    return operator(a, b)


@translates(EPSILON, "mul.Tensor", "mul.Scalar", "multiply.Tensor", "multiply.Scalar", "prims::mul")
def aten_mul(self: Tensor, other: Tensor | Number) -> Tensor:
    a, b = promoted(self, other)
    return op.And(a, b) if a.dtype == BOOL else _product(op.Mul, a, b, other)


@translates(
    EPSILON,
    *("div.Tensor", "div.Scalar", "divide.Tensor", "divide.Scalar"),
    *("true_divide.Tensor", "true_divide.Scalar"),
)
def aten_div(self: Tensor, other: Tensor | Number) -> Tensor:
    a, b = promoted(self, other, to_float=True)
    return _product(op.Div, a, b, other)


@translates(EPSILON, "prims::div")
def prims_div(self: Tensor, other: Tensor | Number) -> Tensor:
    a, b = promoted(self, other)
    return _product(op.Div, a, b, other)


@translates(SCALARS, "scalar_tensor")
def aten_scalar_tensor(s: Tensor | Number, dtype: int = -1, **_: Any) -> Tensor:
    return op.Cast(s, to=named_dtype(dtype, FLOAT))


retraces(
    SCALARS,
    *("full", "full_like", "new_full", "fill.Scalar"),
    *("pow.Scalar", "constant_pad_nd", "arange", "arange.start", "arange.start_step"),
)


@translates(SCALARS, "linspace", "linspace.Tensor_Tensor")
@translates(SCALARS, "linspace.Tensor_Scalar", "linspace.Scalar_Tensor")
def aten_linspace(start: Any, end: Any, steps: Any, dtype: int = -1, **_: Any) -> Tensor:
    result = named_dtype(dtype, FLOAT)
    # Eager converts the ends to the result's dtype first, and works from the nearer one.
    wide = FLOAT if result in (FLOAT, *HALVES) else DOUBLE
    first, last = (cast(cast(each, result), wide) for each in (start, end))
    count = cast(steps, INT64)
    index = op.Range(0, count, 1)
    step = op.Where(count > 1, (last - first) / cast(count - 1, wide), 0)
    rising, falling = first + step * cast(index, wide), last - step * cast(count - 1 - index, wide)
    return cast(op.Where(index < op.Max(count / 2, 1), rising, falling), result)


@translates(SCALARS, "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def aten_where(condition: Tensor, self: Tensor | Number, other: Tensor | Number) -> Tensor:
    return _where(condition, *promoted(self, other))


@translates(SCALARS, "masked_fill.Scalar")
def aten_masked_fill(self: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(mask, cast(value, self.dtype), self)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != BOOL:
        return op.Where(condition, a, b)
    return op.Or(op.And(condition, a), op.And(op.Not(condition), b))
