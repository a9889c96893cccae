"""Elementwise functions, and the formulas that can take their place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas import activations, error_functions, logarithms, trigonometry
from onnxscript_nanfix.formulas.basics import INF, NAN, may_be_odd, rounds_once
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, HALVES, Tensor, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard
from onnxscript_nanfix.guards.special_values import examine_function

_erf = np.vectorize(math.erf)


def _softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)


def _leaky(x: Any) -> Any:
    return np.where(x > 0, x, x / 4)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _elu(x: Any, alpha: float = 2.0) -> Any:
    return np.where(x < 0, alpha * np.expm1(x), x)


def _by_formula(
    op_type: str, name: str, formula: Callable[..., Tensor], *witnesses: Witness
) -> None:
    # A function body, such as log(exp(x) + 1), loses what float64 is chosen for.
    tails = Witness(witnesses[0].right, witnesses[0].attributes, x=[-40, -1e-9], dtypes=[DOUBLE])
    has_tails = op_type in ("Softplus", "Mish", "Elu", "Selu", "Celu")
    guard(op_type, "nan inf finite missing digits", *witnesses, *[tails] * has_tails, name=name)(
        formula
    )


def _in_float32_at_least(op_type: str, x: Tensor) -> Tensor:
    return rounds_once(getattr(trigonometry, op_type.lower()))(x)


for _name in "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan".split():
    examine_function(_name, getattr(np, _name.replace("A", "arc").lower()), periodic=_name == "Tan")
    guard(_name, "missing", dtypes=[DOUBLE], name=_name.lower())(
        getattr(trigonometry, _name.lower())
    )
for _name in "Acosh Asinh Atanh Cosh Sinh Tanh".split():
    guard(_name, "finite", name="in_float32_at_least")(
        functools.partial(_in_float32_at_least, _name)
    )

for _name, _x in {
    "Cos": [3.5 * np.pi] * 8,
    "Sin": [3 * np.pi] * 8,
    "Tanh": np.r_[1:19:1e-3],
}.items():
    examine_function(_name, getattr(np, _name.lower()), periodic=_name != "Tanh")
    _hard = Witness(getattr(np, _name.lower()), x=_x, dtypes=[DOUBLE])
    guard(_name, "digits", _hard, dtypes=[DOUBLE], name=_name.lower())(
        getattr(trigonometry, _name.lower())
    )

for _name, _right in {
    **{name: getattr(np, name.lower()) for name in "Abs Ceil Exp Floor Log Round Sqrt".split()},
    "Erf": _erf,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Sigmoid": _sigmoid,
}.items():
    examine_function(_name, _right)
guard("Erf", "missing", dtypes=[DOUBLE], name="erf")(error_functions.erf)
_TAIL = Witness(_sigmoid, x=[-60.0, -12.0])
guard("Sigmoid", "digits", _TAIL, costly=(FLOAT, *HALVES), name="sigmoid")(logarithms.sigmoid)
guard("Sigmoid", "finite missing", name="sigmoid")(logarithms.sigmoid)

_GELU = Witness(lambda x: x / 2 * (1 + _erf(x / 2**0.5)))
_TANH_GELU = Witness(
    lambda x: x / 2 * (1 + np.tanh((x + 0.044715 * x**3) * (2 / np.pi) ** 0.5)),
    {"approximate": "tanh"},
    # An even number of elements, which keeps "pairs" apart.
    x=lambda x: x.repeat(2, 0),
)
_ODD_GELU = Witness(
    lambda x: x, _TANH_GELU.attributes, x=[9.0, 10.0, 11.0], dtypes=HALVES, symptom="pairs"
)


def _gelu_may_be_odd(x: Tensor, approximate: str = "none") -> bool:
    return approximate == "tanh" and may_be_odd(x)


guard("Gelu", "pairs", _ODD_GELU, when=_gelu_may_be_odd, dtypes=HALVES, name="widened")(
    rounds_once(op.Gelu)
)
# A runtime's optimizer fuses the formula around a Tanh into that same kernel.
guard("Tanh", "pairs", when=may_be_odd, dtypes=HALVES, name="widened")(rounds_once(op.Tanh))


@guard("Gelu", "inf", name="gelu_at_infinity")
def gelu_at_infinity(x: Tensor, **attributes: str) -> Tensor:
    """A runtime's optimizer may fuse the formula back into its own kernel."""
    return op.Where(op.Equal(x, -INF), NAN, op.Where(op.Equal(x, INF), x, op.Gelu(x, **attributes)))


_by_formula("Gelu", "gelu", rounds_once(activations.gelu), _GELU, _TANH_GELU)
_by_formula("Softplus", "softplus", logarithms.softplus, Witness(_softplus))
_by_formula("Mish", "mish", activations.mish, Witness(lambda x: x * np.tanh(_softplus(x))))
_by_formula("Swish", "swish", activations.swish, Witness(lambda x: x * _sigmoid(x)))
_by_formula("Softsign", "softsign", activations.softsign, Witness(lambda x: x / (1 + np.abs(x))))
_by_formula("LeakyRelu", "leaky_relu", activations.leaky_relu, Witness(_leaky, {"alpha": 0.25}))
_by_formula("PRelu", "prelu", activations.prelu, Witness(_leaky, inputs=(X, [0.25])))
_by_formula(
    "HardSwish",
    "hard_swish",
    activations.hard_swish,
    Witness(lambda x: x * (x / 6 + 0.5).clip(0, 1)),
)
_by_formula("Elu", "elu", activations.elu, Witness(_elu, {"alpha": 2.0}))
_by_formula("Celu", "celu", activations.celu, Witness(lambda x: _elu(x / 2, 1) * 2, {"alpha": 2.0}))
_SELU = Witness(lambda x: _elu(x) * 3, {"alpha": 2.0, "gamma": 3.0})
_by_formula("Selu", "selu", activations.selu, _SELU)
_HARD_SIGMOID = Witness(lambda x: (x / 4 + 0.5).clip(0, 1), {"alpha": 0.25})
_by_formula("HardSigmoid", "hard_sigmoid", activations.hard_sigmoid, _HARD_SIGMOID)
# By the specification's own comparisons, a NaN gives 0.
_SHRINK = Witness(lambda x: np.where(np.abs(x) > 0.5, x, 0))
_by_formula("Shrink", "shrink", activations.shrink, _SHRINK)
