"""Special functions. All but erfc are computed in float64 and rounded once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

from onnxscript_nanfix.formulas import bessel, error_functions, gamma, zeta
from onnxscript_nanfix.formulas.basics import INF, cast, widened
from onnxscript_nanfix.formulas.fitting import in_float64
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, Number, Tensor, op, tracer
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import elementwise, promoted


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
    if self.dtype == DOUBLE or tracer().exact:
        return _special(error_functions.erfc, self)
    return elementwise(error_functions.single_erfc, self)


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


BESSEL_K = declare(
    "bessel_k",
    "The modified Bessel functions of the second kind, and spherical_bessel_j0, don't export.",
    Witness("torch.special.modified_bessel_k0(x)", {"x": [0.0, 0.5, 3.0]}),
    ulp=16,
    cases=(
        *(
            f"torch.special.{s}modified_bessel_k{n}(x.abs())"
            for s in ("", "scaled_")
            for n in (0, 1)
        ),
        "torch.special.spherical_bessel_j0(x)",
    ),
)

for _order, _scaled in itertools.product((0, 1), (False, True)):
    _formula = functools.partial(bessel.bessel_k, order=_order, scaled=_scaled)
    _name = f"special_{'scaled_' * _scaled}modified_bessel_k{_order}"
    translates(BESSEL_K, _name)(functools.partial(_special, _formula))


@translates(BESSEL_K, "special_spherical_bessel_j0")
def aten_special_spherical_bessel_j0(x: Tensor) -> Tensor:
    def formula(x: Tensor, _: float) -> Tensor:
        return op.Where(op.Equal(op.Abs(x), INF), 0, op.Where(op.Equal(x, 0), 1, op.Sin(x) / x))

    return _special(formula, x)


ZETA = declare(
    "zeta",
    "polygamma and zeta don't export.",
    Witness("torch.special.zeta(x, q)", {"x": [2.0, 3.5], "q": [1.0, 0.25]}),
    ulp=16,
    cases=(
        *(f"torch.polygamma({order}, x.abs().double() + 0.5).float()" for order in (0, 1, 2)),
        *(
            f"torch.special.zeta({pair})"
            for pair in ("x.abs() + 2, y.abs() + 1", "2.0, y.abs() + 1", "x.abs() + 2, 1.5")
        ),
    ),
)


@translates(ZETA, "special_zeta", "special_zeta.self_scalar", "special_zeta.other_scalar")
def aten_special_zeta(self: Tensor | Number, other: Tensor | Number) -> Tensor:
    s, q = promoted(self, other, to_float=True)
    return cast(zeta.zeta(cast(s, DOUBLE), cast(q, DOUBLE)), s.dtype)


@translates(ZETA, "polygamma")
def aten_polygamma(n: int, self: Tensor) -> Tensor:
    if n == 0:
        return aten_digamma(self)
    (x,) = promoted(self, to_float=True)
    result = zeta.polygamma(n, cast(x, DOUBLE))
    if n == 1:
        # At the poles left of 0 eager is finite, since it reflects with a rounded multiple of pi.
        ratio = op.Div(math.pi, op.Sin(cast(widened(x) * math.pi, DOUBLE)))
        result = op.Where(op.And(x < 0, op.Equal(x, op.Floor(x))), ratio * ratio, result)
        result = op.Where(op.Equal(x, INF), 0, result)
    return cast(result, x.dtype)
