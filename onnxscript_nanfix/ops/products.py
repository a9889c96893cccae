"""The addmm family and other operators with scalar factors."""

from __future__ import annotations

from typing import Any

from onnxscript_nanfix.formulas.basics import (
    INF,
    NAN,
    arange,
    cast,
    ints,
    rounds_once,
    size_of,
    widened,
)
from onnxscript_nanfix.formulas.tracing import DOUBLE, Number, Tensor, number_of, op
from onnxscript_nanfix.ops._declaration import Witness, declare, retraces, translates
from onnxscript_nanfix.ops._operands import elementwise, is_float, promoted, rank, static_size

ADDMM = declare(
    "addmm",
    "With beta=0 a NaN in the ignored input leaks in, and alpha, beta and value are float32.",
    Witness("torch.baddbmm(c, a, a, beta=0)", {"c": [[[NAN]]], "a": [[[2.0]]]}),
    ulp=16,
)


def _times(x: Tensor, factor: Any) -> Tensor:
    return x if number_of(factor) == 1 else x * cast(factor, x.dtype)


def _blend(self: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """beta * self + alpha * product, where beta=0 means that self is not read."""
    result = _times(product, alpha)
    if number_of(beta) != 0:
        result = result + _times(widened(self), beta)
    return cast(result, self.dtype)


@translates(ADDMM, "addmm")
def aten_addmm(
    self: Tensor, mat1: Tensor, mat2: Tensor, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    # Gemm takes no integers, and its factors are float32.
    if not is_float(self) or (self.dtype == DOUBLE and (beta, alpha) != (1, 1)):
        return aten_baddbmm(self, mat1, mat2, beta, alpha)
    return op.Gemm(mat1, mat2, self if beta else None, alpha=float(alpha), beta=float(beta or 1))


@translates(ADDMM, "baddbmm", "addmv")
def aten_baddbmm(
    self: Tensor, batch1: Tensor, batch2: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    return _blend(self, op.MatMul(widened(batch1), widened(batch2)), beta, alpha)


@translates(ADDMM, "addbmm")
def aten_addbmm(
    self: Tensor, batch1: Tensor, batch2: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    products = op.MatMul(widened(batch1), widened(batch2))
    return _blend(self, op.ReduceSum(products, ints(0), keepdims=False), beta, alpha)


@translates(ADDMM, "addcmul")
def aten_addcmul(self: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any = 1) -> Tensor:
    def formula(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return x + _times(a, value) * b

    return rounds_once(formula)(*promoted(self, tensor1, tensor2))


@translates(ADDMM, "addcdiv")
def aten_addcdiv(self: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any = 1) -> Tensor:
    return elementwise(lambda x, a, b: x + _times(a, value) / b, self, tensor1, tensor2)


retraces(ADDMM, "addr")

LERP = declare(
    "lerp",
    "lerp starts from the wrong end for a negative weight, which moves its NaN and infinities.",
    Witness("torch.lerp(x, y, -1.0)", {"x": [0.0, 1.0], "y": [INF, 3.0]}),
    ulp=4,
)


@translates(LERP, "lerp.Tensor", "lerp.Scalar")
def aten_lerp(self: Tensor, end: Tensor, weight: Tensor | Number) -> Tensor:
    def formula(start: Tensor, stop: Tensor) -> Tensor:
        share, span = cast(weight, start.dtype), stop - start
        # Measured from the nearer end, so that the weights 0 and 1 give the ends exactly.
        return op.Where(op.Abs(share) < 0.5, start + share * span, stop - span * (1 - share))

    return elementwise(formula, self, end)


CROSS = declare(
    "cross",
    "torch.cross without dim takes the last axis, where eager takes the first of length 3.",
    Witness("torch.cross(x, x * x)", {"x": [[1.0, 2.0, 4.0], [3.0, -1.0, 0.0], [2.0, 5.0, -2.0]]}),
    ulp=16,
    cases=("torch.cross(x[:, :3, :3].round(), y[:, :3, :3].round(), dim=1)",),
)


@translates(CROSS, "cross")
def aten_cross(self: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    def along(axis: int) -> Tensor:
        def turned(x: Tensor, steps: int) -> Tensor:
            # The remainder keeps the index in range on a dynamic axis that is not the one.
            return op.Gather(
                widened(x), op.Mod(arange(size_of(x, axis)) + steps, size_of(x, axis)), axis=axis
            )

        return turned(self, 1) * turned(other, 2) - turned(self, 2) * turned(other, 1)

    if dim is None:
        lengths = [static_size(self, axis) for axis in range(rank(self))]
        fixed = lengths.index(3) if 3 in lengths else len(lengths) - 1
        result = along(fixed)
        # An earlier axis that is dynamic takes over whenever it has the length 3.
        for axis in reversed([axis for axis in range(fixed) if lengths[axis] is None]):
            result = op.Where(op.Equal(size_of(self, axis), 3), along(axis), result)
        return cast(result, self.dtype)
    return cast(along(dim), self.dtype)
