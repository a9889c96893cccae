"""Special functions. All are computed in float64 and rounded once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from onnxscript_nanfix.formulas import bessel, error_functions, gamma
from onnxscript_nanfix.formulas.basics import INF
from onnxscript_nanfix.formulas.fitting import in_float64
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, Tensor, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import promoted


def _special(formula: Callable[[Tensor, float], Tensor], x: Tensor) -> Tensor:
    return in_float64(formula, *promoted(x, to_float=True))


ERFC = declare(
    "erfc",
    "erfc, erfcx and log_ndtr are computed from 1 - erf(x), and give 0 or NaN in the tail.",
    Witness("torch.special.erfcx(x)", {"x": [5.0, 12.0]}),
    ulp=8,
)


@translates(ERFC, "erfc", "special_erfc")
def aten_erfc(self: Tensor) -> Tensor:
    return _special(error_functions.erfc, self)


@translates(ERFC, "special_erfcx")
def aten_special_erfcx(self: Tensor) -> Tensor:
    return _special(error_functions.erfcx, self)


@translates(ERFC, "special_log_ndtr")
def aten_special_log_ndtr(self: Tensor) -> Tensor:
    return _special(error_functions.log_ndtr, self)


ERFINV = declare(
    "erfinv",
    "erfinv and ndtri don't export.",
    Witness("torch.erfinv(x)", {"x": [-1.0, 0.3, 0.9999, 2.0]}),
    ulp=8,
)


@translates(ERFINV, "erfinv")
def aten_erfinv(self: Tensor) -> Tensor:
    return _special(error_functions.erfinv, self)


@translates(ERFINV, "special_ndtri")
def aten_special_ndtri(self: Tensor) -> Tensor:
    return _special(error_functions.ndtri, self)


GAMMA = declare(
    "gamma",
    "lgamma, digamma and mvlgamma don't export, nor do the distributions that use them.",
    Witness("torch.lgamma(x)", {"x": [0.0, 0.5, 2.0, 46.0]}),
    ulp=16,
)


# mvlgamma decomposes into this.
@translates(GAMMA, "lgamma")
def aten_lgamma(self: Tensor) -> Tensor:
    return _special(gamma.lgamma, self)


@translates(GAMMA, "digamma")
def aten_digamma(self: Tensor) -> Tensor:
    return _special(gamma.digamma, self)


BESSEL = declare(
    "bessel",
    "i0, i0e, i1 and i1e don't export.",
    Witness("torch.special.i0e(x)", {"x": [0.0, 3.0, 200.0]}),
    ulp=8,
)


def _bessel_i(x: Tensor, order: int, *, scaled: bool) -> Tensor:
    (x,) = promoted(x, to_float=True)
    result = in_float64(functools.partial(bessel.bessel_i, order=order, scaled=scaled), x)
    if scaled or x.dtype == DOUBLE:
        return result
    # Eager overflows with its float32 exp(|x|), a little before the result would.
    return op.Where(op.Abs(x) > math.log(FLOAT.max), result * INF, result)


@translates(BESSEL, "i0", "special_modified_bessel_i0")
def aten_i0(self: Tensor) -> Tensor:
    return _bessel_i(self, 0, scaled=False)


@translates(BESSEL, "special_i0e")
def aten_special_i0e(self: Tensor) -> Tensor:
    return _bessel_i(self, 0, scaled=True)


@translates(BESSEL, "special_i1", "special_modified_bessel_i1")
def aten_special_i1(self: Tensor) -> Tensor:
    return _bessel_i(self, 1, scaled=False)


@translates(BESSEL, "special_i1e")
def aten_special_i1e(self: Tensor) -> Tensor:
    return _bessel_i(self, 1, scaled=True)
