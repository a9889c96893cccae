"""Constants that the default optimizer deletes, or that lose digits on their way into the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.formulas.basics import cast, ints, widened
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
)
from onnxscript_nanfix.ops._declaration import Witness, declare, retraces, translates
from onnxscript_nanfix.ops._operands import is_float, is_promotion_cast, promoted, rank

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

_UNROUNDED = "pkg.onnxscript_nanfix.unrounded"
_VARIES = "pkg.onnxscript_nanfix.varies"
_FLOAT16_NORMAL = (2.0**-14, 65504.0)


def _varies(value: ir.Value) -> bool:
    """Whether a value depends on the data in a model input, so that it can't be folded."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        if current.meta.get(_VARIES) or _upstream.is_model_input(current):
            value.meta[_VARIES] = True
            return True
        node = current.producer()
        if node is not None and node.op_type not in ("Shape", "Size"):
            sources = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
            pending += [each for each in sources if each is not None and each not in seen]
            seen.update(each for each in sources if each is not None)
    return False


def _keeping(operator: Callable[..., Tensor], a: Tensor, b: Tensor, *, commutes: bool) -> Tensor:
    """Apply an operator so that a 0-d weight or buffer survives, whatever its value.

    The value is unknown while tracing. The optimizer's rules match only 0-d constants, so such an
    operand becomes a vector of one element, and the node stays an ordinary one.
    """

    def at_risk(x: Tensor) -> bool:
        return is_float(x) and rank(x) == 0 and number_of(x) is None and not _varies(x)

    hidden = [commutes and at_risk(a), at_risk(b)]
    operands = zip((a, b), hidden, strict=True)
    result = operator(*(op.Unsqueeze(x, ints(0)) if hide else x for x, hide in operands))
    return op.Squeeze(result, ints(0)) if any(hidden) and rank(a) == rank(b) == 0 else result


def _sum(operator: Callable[..., Tensor], self: Any, other: Any, alpha: Any, **how: bool) -> Tensor:
    self, other = promoted(self, other)
    if number_of(alpha) == 1:
        return _keeping(operator, self, other, **how)
    a, b = widened(self), widened(other)
    b = b * cast(cast(alpha, self.dtype), b.dtype)
    a.shape, b.shape = self.shape, other.shape
    return cast(_keeping(operator, a, b, **how), self.dtype)


@translates(EPSILON, "add.Tensor", "add.Scalar", "prims::add")
def aten_add(self: Tensor, other: Tensor | Number, alpha: Number = 1) -> Tensor:
    a, b = promoted(self, other)
    if a.dtype == BOOL:
        return op.Or(a, b) if alpha else op.Or(a, op.And(b, False))
    return _sum(op.Add, a, b, alpha, commutes=True)


@translates(EPSILON, "sub.Tensor", "sub.Scalar", "subtract.Tensor", "subtract.Scalar", "prims::sub")
def aten_sub(self: Tensor, other: Tensor | Number, alpha: Number = 1) -> Tensor:
    return _sum(op.Sub, self, other, alpha, commutes=False)


def _unrounded_factor(other: Any) -> Tensor | None:
    """A scalar factor as float32, if rounding it to 16 bits would or might ruin it.

    Eager multiplies and divides a 16-bit tensor by the scalar as it was given.
    """
    if isinstance(other, ir.Value):
        if rank(other) == 0 and is_promotion_cast(other) and (node := other.producer()):
            return cast(node.inputs[0], FLOAT)
        other = other.meta.get(_UNROUNDED)
    if other and not _FLOAT16_NORMAL[0] <= abs(other) <= _FLOAT16_NORMAL[1]:
        return cast(other, FLOAT)
    return None


def _product(
    operator: Callable[..., Tensor], a: Tensor, b: Tensor, other: Any, **how: bool
) -> Tensor:
    if a.dtype in HALVES and (factor := _unrounded_factor(other)) is not None:
        wide = widened(a)
        wide.shape, factor.shape = a.shape, b.shape
        return cast(_keeping(operator, wide, factor, **how), a.dtype)
    return _keeping(operator, a, b, **how)


@translates(EPSILON, "mul.Tensor", "mul.Scalar", "multiply.Tensor", "multiply.Scalar", "prims::mul")
def aten_mul(self: Tensor, other: Tensor | Number) -> Tensor:
    a, b = promoted(self, other)
    return op.And(a, b) if a.dtype == BOOL else _product(op.Mul, a, b, other, commutes=True)


@translates(
    EPSILON,
    *("div.Tensor", "div.Scalar", "divide.Tensor", "divide.Scalar"),
    *("true_divide.Tensor", "true_divide.Scalar"),
)
def aten_div(self: Tensor, other: Tensor | Number) -> Tensor:
    a, b = promoted(self, other, to_float=True)
    return _product(op.Div, a, b, other, commutes=False)


@translates(EPSILON, "prims::div")
def prims_div(self: Tensor, other: Tensor | Number) -> Tensor:
    a, b = promoted(self, other)
    return _product(op.Div, a, b, other, commutes=False)


@translates(SCALARS, "scalar_tensor")
def aten_scalar_tensor(s: Tensor | Number, dtype: int = -1, **_: Any) -> Tensor:
    result = op.Cast(s, to=FLOAT if dtype == -1 else dtype)
    if isinstance(s, Number):
        result.meta[_UNROUNDED] = s
    return result


retraces(
    SCALARS,
    *("full", "full_like", "new_full", "fill.Scalar"),
    *("pow.Scalar", "constant_pad_nd", "arange", "arange.start", "arange.start_step"),
)


@translates(SCALARS, "linspace", "linspace.Tensor_Tensor")
@translates(SCALARS, "linspace.Tensor_Scalar", "linspace.Scalar_Tensor")
def aten_linspace(start: Any, end: Any, steps: Any, dtype: int = -1, **_: Any) -> Tensor:
    result = FLOAT if dtype == -1 else ir.DataType(dtype)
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
