"""Activation functions."""

from __future__ import annotations

from typing import Any

from onnxscript_nanfix.formulas import activations
from onnxscript_nanfix.formulas.basics import cast, may_be_odd, widened
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, Tensor, immune, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, retraces, translates

ELU = declare(
    "elu",
    "elu, selu and celu compute exp(x) - 1, which is 0 for a small x, and fail in float64.",
    Witness("F.elu(x)", {"x": [-1e-9, -2.0, 3.0]}),
    ulp=4,
)

# From Klambauer et al., "Self-Normalizing Neural Networks" (2017).
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@translates(ELU, "elu")
def aten_elu(self: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return activations.elu(self, alpha, scale, input_scale)


@translates(ELU, "selu")
def aten_selu(self: Tensor) -> Tensor:
    return activations.elu(self, _SELU_ALPHA, _SELU_SCALE, 1)


@translates(ELU, "celu")
def aten_celu(self: Tensor, alpha: float = 1) -> Tensor:
    return activations.elu(self, alpha, 1, 1 / alpha)


FLOAT64_ACTIVATIONS = declare(
    "float64_activations",
    "In float64, softplus, gelu, mish, leaky_relu and their kin don't load or lose digits.",
    Witness("F.softplus(x, beta=0.3)", {"x": [-30.0, 0.0, 25.0, 800.0]}, "float64"),
    ulp=8,
)

retraces(FLOAT64_ACTIVATIONS, "silu", "glu", "mish", "prelu", "_prelu_kernel")


@translates(FLOAT64_ACTIVATIONS, "gelu")
def aten_gelu(self: Tensor, approximate: str = "none") -> Tensor:
    # The result is a multiple of x, so a NaN that these lose comes back.
    with immune("Erf Tanh", "nan"), immune("Tanh", "" if may_be_odd(self) else "pairs"):
        return stock("aten::gelu")(self, approximate=approximate)


# The nodes' attributes, such as a slope of 1/6, are float32.
@translates(FLOAT64_ACTIVATIONS, "leaky_relu")
def aten_leaky_relu(self: Tensor, negative_slope: float = 0.01) -> Tensor:
    form = activations.leaky_relu if self.dtype == DOUBLE else stock("aten::leaky_relu")
    return form(self, negative_slope)


RRELU = declare(
    "rrelu",
    "rrelu doesn't export.",
    Witness("F.rrelu(x)", {"x": [-3.0, 2.0]}),
    ulp=1,
    cases=("F.rrelu(x, 0.1, 0.4)", "F.rrelu(x, 0.25, 0.25, training=True)"),
)


@translates(RRELU, "rrelu_with_noise_functional")
def aten_rrelu_with_noise_functional(
    self: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return aten_leaky_relu(self, (lower + upper) / 2), noise
    drawn = op.RandomUniformLike(cast(self, FLOAT))
    drawn.dtype = FLOAT
    slopes = op.Where(self <= 0, cast(drawn, self.dtype) * (upper - lower) + lower, 1)
    return self * slopes, slopes


@translates(FLOAT64_ACTIVATIONS, "hardsigmoid")
def aten_hardsigmoid(self: Tensor) -> Tensor:
    form = activations.hard_sigmoid if self.dtype == DOUBLE else op.HardSigmoid
    return form(self, alpha=1 / 6, beta=0.5)


@translates(FLOAT64_ACTIVATIONS, "hardswish")
def aten_hardswish(self: Tensor) -> Tensor:
    return (activations.hard_swish if self.dtype == DOUBLE else op.HardSwish)(self)


@translates(FLOAT64_ACTIVATIONS, "softplus")
def aten_softplus(self: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    x = widened(self)
    scaled = x * beta
    return cast(op.Where(scaled > threshold, x, op.Softplus(scaled) / beta), self.dtype)


SIGMOID = declare(
    "sigmoid",
    "A float32 sigmoid is 0 from about -18 down, so its log is -inf and its ranking is scrambled.",
    Witness("x.sigmoid()", {"x": [-16.5, -19.0, -30.0]}),
    ulp=4,
)

retraces(SIGMOID, "sigmoid")

SIGMOID_TAIL = declare(
    "sigmoid_tail",
    "A float32 sigmoid loses its tail, also where it only gates a product, as in silu and glu.",
    Witness("F.silu(x)", {"x": [-16.5, -19.0, -30.0]}),
    ulp=4,
    exact=True,
)

retraces(SIGMOID_TAIL, "sigmoid", "silu", "glu")
