"""Logarithms and exponentials."""

from __future__ import annotations

from collections.abc import Callable

from onnxscript_nanfix.formulas import logarithms, scans
from onnxscript_nanfix.formulas.basics import INF, NAN, cast, ints, widened
from onnxscript_nanfix.formulas.signs import times_sign
from onnxscript_nanfix.formulas.tracing import Number, Tensor, op
from onnxscript_nanfix.ops._declaration import Witness, declare, retraces, translates
from onnxscript_nanfix.ops._operands import (
    as_dtype,
    at_least_1d,
    elementwise,
    in_rank_of,
    rank,
    static_size,
)

XLOGY = declare(
    "xlogy",
    "xlogy(0, NaN) gives 0 and so hides the NaN, and xlog1py loses a small argument.",
    Witness("torch.xlogy(x, y)", {"x": [0.0, 0.0, 2.0], "y": [NAN, 0.0, 3.0]}),
    ulp=4,
)


def _times_log(x: Tensor, y: Tensor, log: Callable[[Tensor], Tensor]) -> Tensor:
    vanishes = op.And(op.Equal(x, 0), op.Equal(y, y))
    return op.Where(vanishes, 0, x * log(y))


# The special_xlogy overloads decompose into these.
@translates(XLOGY, "xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other")
def aten_xlogy(self: Tensor | Number, other: Tensor | Number) -> Tensor:
    return elementwise(_times_log, self, other, log=logarithms.refined_log)


@translates(XLOGY, "special_xlog1py", "special_xlog1py.self_scalar", "special_xlog1py.other_scalar")
def aten_special_xlog1py(self: Tensor | Number, other: Tensor | Number) -> Tensor:
    return elementwise(_times_log, self, other, log=logarithms.refined_log1p)


LOG1P = declare(
    "log1p",
    "log1p is computed as log(1 + x), which is 0 for a small x.",
    Witness("torch.log1p(x)", {"x": [3e-9, 1e-5, -1.0, INF]}),
    ulp=4,
)


@translates(LOG1P, "log1p")
def aten_log1p(self: Tensor) -> Tensor:
    return elementwise(logarithms.log1p, self)


EXPM1 = declare(
    "expm1",
    "expm1 is computed as exp(x) - 1, which is 0 for a small x.",
    Witness("torch.expm1(x)", {"x": [3e-9, 1e-5, -INF, INF]}),
    ulp=4,
)


@translates(EXPM1, "expm1", "special_expm1")
def aten_expm1(self: Tensor) -> Tensor:
    return elementwise(logarithms.expm1, self)


LOGSIGMOID = declare(
    "logsigmoid",
    "logsigmoid is -inf from about -18 down and 0 from 17 up, and so BCE with logits overflows.",
    Witness("F.logsigmoid(x)", {"x": [-120.0, -19.0, 20.0]}),
    ulp=4,
)


@translates(LOGSIGMOID, "log_sigmoid")
def aten_log_sigmoid(self: Tensor) -> Tensor:
    return elementwise(logarithms.log_sigmoid, self)


LOGADDEXP = declare(
    "logaddexp",
    "logaddexp, logaddexp2 and logcumsumexp overflow and underflow as the plain sum does.",
    Witness("torch.logaddexp(x, y)", {"x": [95.0, -150.0, INF], "y": [0.0, -151.0, INF]}),
    ulp=4,
)


@translates(LOGADDEXP, "logaddexp")
def aten_logaddexp(self: Tensor, other: Tensor) -> Tensor:
    return elementwise(logarithms.logaddexp, self, other)


@translates(LOGADDEXP, "logaddexp2")
def aten_logaddexp2(self: Tensor, other: Tensor) -> Tensor:
    return elementwise(logarithms.logaddexp, self, other, binary=True)


@translates(LOGADDEXP, "logcumsumexp")
def aten_logcumsumexp(self: Tensor, dim: int) -> Tensor:
    if rank(self) == 0:
        return self
    result = scans.scan(logarithms.logaddexp, widened(self), dim, static_size(self, dim))
    return cast(result, self.dtype)


LOG_BASE = declare(
    "log_base",
    "log2 and log10 divide by a float32 constant, and miss whole numbers at exact powers.",
    Witness("torch.log2(x)", {"x": [8.0, 0.3]}, "float64"),
    ulp=4,
)


@translates(LOG_BASE, "log2")
def aten_log2(self: Tensor) -> Tensor:
    return elementwise(logarithms.log_to_base, self, base=2)


@translates(LOG_BASE, "log10")
def aten_log10(self: Tensor) -> Tensor:
    return elementwise(logarithms.log_to_base, self, base=10)


SOFTMAX = declare(
    "softmax",
    "A float64 log_softmax hides a NaN, and dtype= is applied after the softmax instead of before.",
    Witness("x.log_softmax(0)", {"x": [1.0, NAN, 2.0]}, "float64"),
    ulp=16,
)


@translates(SOFTMAX, "softmax.int", "special_softmax")
def aten_softmax(self: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    return in_rank_of(self, op.Softmax(at_least_1d(as_dtype(self, dtype)), axis=dim))


@translates(SOFTMAX, "log_softmax.int", "special_log_softmax")
def aten_log_softmax(self: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    return in_rank_of(self, op.LogSoftmax(at_least_1d(as_dtype(self, dtype)), axis=dim))


retraces(SOFTMAX, "_log_softmax", "_softmax", "logsumexp")


@translates(SOFTMAX, "_softmax_backward_data")
def aten__softmax_backward_data(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: int
) -> Tensor:
    grad, weights = (widened(at_least_1d(each)) for each in (grad_output, output))
    result = (grad - op.ReduceSum(grad * weights, ints(dim))) * weights
    return in_rank_of(output, op.Cast(result, to=input_dtype))


LOGIT = declare(
    "logit",
    "logit with eps turns a NaN into the upper bound, and near 1/2 it loses its digits.",
    Witness("torch.logit(x, 0.2)", {"x": [NAN, 0.0, 0.7]}),
    ulp=4,
)


@translates(LOGIT, "logit")
def aten_logit(self: Tensor, eps: float | None = None) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        if eps is not None and eps >= 0:
            low = cast(eps, x.dtype)
            # With crossed bounds the lower one wins, unlike in Clip.
            x = op.Where(x < low, low, op.Where(x > 1 - low, 1 - low, x))
        # Near 1/2 the odds round to 1, so the log is taken from their excess over it.
        near = op.Clip(x, 0.25, 0.75)
        middle = op.Abs(near * 2 - 1) / op.Min(near, 1 - near)
        inner = times_sign(logarithms.refined_log1p(middle), near - 0.5)
        return op.Where(op.Equal(x, near), inner, op.Log(x / (1 - x)))

    return elementwise(formula, self)
