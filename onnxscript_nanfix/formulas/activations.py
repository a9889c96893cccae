"""Activations, for runtimes that lack them in float64 or compute exp(x) - 1 naively."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxscript_nanfix.formulas.basics import INF, rounds_once
from onnxscript_nanfix.formulas.logarithms import expm1, left_expm1
from onnxscript_nanfix.formulas.shortcuts import or_shorter
from onnxscript_nanfix.formulas.signs import keeping_zero_sign
from onnxscript_nanfix.formulas.tracing import Tensor, immune, op
from onnxscript_nanfix.graphs.intervals import Range


@rounds_once
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    def times(value: Tensor, factor: float) -> Tensor:
        return value if factor == 1 else value * factor

    # The products round too, so they start from the more accurate form.
    is_scaled = (alpha * scale, input_scale) != (1, 1)
    exp_less_one = left_expm1 if is_scaled and input_scale > 0 else expm1
    left = exp_less_one(times(op.Clip(x, -INF, 0), input_scale))
    # One of the two terms is zero.
    result = times(op.Clip(x, 0, INF), scale) + times(left, alpha * scale)
    if alpha * scale * input_scale > 0:
        # On Arm, a Clip at 0 turns -0.0 into 0.
        result = keeping_zero_sign(result, x)

    def choose(known: Range) -> Callable[[Tensor], Tensor] | None:
        if known.at_least(0):
            return lambda x: times(x, scale)
        if input_scale > 0 and known.at_most(math.log(0.5) / input_scale):
            return lambda x: times(op.Exp(times(x, input_scale)) - 1, alpha * scale)
        return None

    return or_shorter(result, choose, x)


def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return elu(x, alpha, input_scale=1 / alpha)


def selu(x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return elu(x, alpha, gamma)


def swish(x: Tensor, alpha: float = 1) -> Tensor:
    return x * op.Sigmoid(x * alpha)


def softsign(x: Tensor) -> Tensor:
    return x / (op.Abs(x) + 1)


def shrink(x: Tensor, bias: float = 0, lambd: float = 0.5) -> Tensor:
    return op.Where(x < -lambd, x + bias, op.Where(x > lambd, x - bias, 0))


def prelu(x: Tensor, slope: Tensor | float) -> Tensor:
    return op.Where(x > 0, x, x * slope)


def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return prelu(x, alpha)


@rounds_once
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    # Shifted first, which is exact where the result is near 0.
    shifts = abs(beta) < abs(alpha) * 2**24
    return op.Clip((x + beta / alpha) * alpha if shifts else x * alpha + beta, 0, 1)


def hard_swish(x: Tensor) -> Tensor:
    return x * op.Clip(x + 3, 0, 6) / 6


def mish(x: Tensor) -> Tensor:
    # ONNX Runtime 1.20's float64 Exp never reaches 0, and x would magnify what is left.
    return x * op.Where(x < -746, 0, op.Tanh(op.Softplus(x)))


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        step = op.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        # The product below passes a NaN on.
        with immune("Erf", "nan"):
            step = op.Erf(x * math.sqrt(0.5))
    return x * 0.5 * (step + 1)
