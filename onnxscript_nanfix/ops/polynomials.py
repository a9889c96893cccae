"""Orthogonal polynomials, by their recurrences (DLMF 18.9)."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from onnxscript_nanfix.formulas.basics import INF, NAN, cast, ints
from onnxscript_nanfix.formulas.tracing import DOUBLE, INT64, Tensor, number_of, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._loops import loop
from onnxscript_nanfix.ops._operands import promoted

_LONGEST_UNROLLED = 32


@dataclasses.dataclass(frozen=True)
class _Family:
    """p[0] = 1, and p[k + 1] = (factor(x, k) p[k] - damping(k) p[k - 1]) / divisor(k)."""

    first: Callable[[Tensor], Tensor]
    factor: Callable[[Tensor, Any], Tensor]
    damping: Callable[[Any], Any] = lambda k: 1
    divisor: Callable[[Any], Any] = lambda k: 1
    is_shifted: bool = False


def _chebyshev(slope: int, offset: int) -> _Family:
    return _Family(lambda x: x * slope + offset, lambda x, k: x * 2)


_CHEBYSHEV = {
    "t": _chebyshev(1, 0),
    "u": _chebyshev(2, 0),
    "v": _chebyshev(2, -1),
    "w": _chebyshev(2, 1),
}
_FAMILIES = {
    **{f"chebyshev_polynomial_{kind}": family for kind, family in _CHEBYSHEV.items()},
    **{
        f"shifted_chebyshev_polynomial_{kind}": dataclasses.replace(family, is_shifted=True)
        for kind, family in _CHEBYSHEV.items()
    },
    "hermite_polynomial_h": _Family(lambda x: x * 2, lambda x, k: x * 2, lambda k: k * 2),
    "hermite_polynomial_he": _Family(lambda x: x, lambda x, k: x, lambda k: k),
    "laguerre_polynomial_l": _Family(
        lambda x: -x + 1, lambda x, k: -x + (k * 2 + 1), lambda k: k, lambda k: k + 1
    ),
    "legendre_polynomial_p": _Family(
        lambda x: x, lambda x, k: x * (k * 2 + 1), lambda k: k, lambda k: k + 1
    ),
}

POLYNOMIALS = declare(
    "polynomials",
    "The polynomials of Chebyshev, Hermite, Laguerre and Legendre don't export.",
    Witness("torch.special.legendre_polynomial_p(x, 3)", {"x": [0.25, -2.0]}),
    ulp=4,
    cases=(
        f"torch.special.{name}({arguments})"
        for name in _FAMILIES
        for arguments in ("x.round(), y.clamp(-1, 3)", "x.round(), 3", "2, y.clamp(-1, 3)")
    ),
)


def aten_special_polynomial(name: str, x: Any, n: Any) -> Tensor:
    """In float64, but each product overflows where eager's does, which later gives its NaN."""
    family, degree = _FAMILIES[name], number_of(n)
    given, n = promoted(x, n, to_float=True)
    dtype, wide = given.dtype, cast(given, DOUBLE)

    def in_range(value: Tensor) -> Tensor:
        return op.Where(op.Abs(value) > float(dtype.max), value * INF, value)

    # Eager's cast makes a NaN or a huge degree negative.
    n = cast(op.Where(op.Abs(n) < 2.0**63, n, -1), INT64)
    x = wide * 2 - 1 if family.is_shifted else wide

    def following(k: Any, p: Tensor, q: Tensor) -> Tensor:
        rising = in_range(in_range(family.factor(x, k)) * q)
        return in_range(rising - in_range(p * family.damping(k))) / family.divisor(k)

    def step(number: Tensor, p: Tensor, q: Tensor) -> list[Tensor]:
        return [q, op.Where(number + 1 < n, following(cast(number + 1, DOUBLE), p, q), q)]

    shape = op.Shape(x + cast(n, DOUBLE))
    p, q = op.Expand(cast(1, DOUBLE), shape), op.Expand(in_range(family.first(x)), shape)
    if degree is not None and degree <= _LONGEST_UNROLLED:
        for k in range(1, int(max(degree, 0))):
            p, q = q, following(k, p, q)
    else:
        highest = op.ReduceMax(op.Concat(op.Reshape(n, ints(-1)), ints(1), axis=0), keepdims=False)
        p, q = loop("polynomial", highest - 1, step, [p, q])
    if name.startswith("hermite"):
        # Eager gives up beyond these degrees.
        q = op.Where(n > (512 if dtype == DOUBLE else 128), NAN, q)
    return cast(op.Where(n > 0, q, cast(op.Equal(n, 0), DOUBLE)), dtype)


for _name in _FAMILIES:
    _overloads = (f"special_{_name}{each}" for each in ("", ".n_scalar", ".x_scalar"))
    translates(POLYNOMIALS, *_overloads)(functools.partial(aten_special_polynomial, _name))
