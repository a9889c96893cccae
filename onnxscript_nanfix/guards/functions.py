"""Elementwise functions whose cure is a formula in their place."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas import activations, error_functions, logarithms, trigonometry
from onnxscript_nanfix.formulas.tracing import DOUBLE
from onnxscript_nanfix.guards._declaration import Witness, X, guard

_erf = np.vectorize(math.erf)


def _softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)


def _leaky(x: Any) -> Any:
    return np.where(x > 0, x, x / 4)


for _name in "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan".split():
    _right = getattr(np, _name.replace("A", "arc").lower())
    guard(_name, "missing", Witness(_right), dtypes=[DOUBLE])(getattr(trigonometry, _name.lower()))

for _name, _x in {
    "Cos": [3.5 * np.pi] * 8,
    "Sin": [3 * np.pi] * 8,
    "Tanh": np.r_[1:19:1e-3],
}.items():
    _hard = Witness(getattr(np, _name.lower()), x=_x)
    guard(_name, "digits", _hard, dtypes=[DOUBLE])(getattr(trigonometry, _name.lower()))

guard("Erf", "missing", Witness(_erf), dtypes=[DOUBLE])(error_functions.erf)
guard("Gelu", "missing", Witness(lambda x: x / 2 * (1 + _erf(x / 2**0.5))))(activations.gelu)
guard("Softplus", "missing", Witness(_softplus))(logarithms.softplus)
guard("Mish", "missing", Witness(lambda x: x * np.tanh(_softplus(x))))(activations.mish)
guard("LeakyRelu", "missing", Witness(_leaky, {"alpha": 0.25}))(activations.leaky_relu)
guard("PRelu", "missing", Witness(_leaky, inputs=(X, [0.25])))(activations.prelu)
guard("HardSwish", "missing", Witness(lambda x: x * (x / 6 + 0.5).clip(0, 1)))(
    activations.hard_swish
)
guard("Sigmoid", "digits", Witness(lambda x: 1 / (1 + np.exp(-x)), x=[-60.0, -12.0]))(
    logarithms.sigmoid
)

_ELU = Witness(lambda x: np.where(x < 0, 2 * np.expm1(x), x), {"alpha": 2.0})
guard("Elu", "nan missing", _ELU)(activations.elu)
_HARD_SIGMOID = Witness(lambda x: (x / 4 + 0.5).clip(0, 1), {"alpha": 0.25})
guard("HardSigmoid", "nan missing", _HARD_SIGMOID)(activations.hard_sigmoid)
