"""Polynomial approximations, derived from the function itself when a formula first needs one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np

from onnxscript_nanfix.formulas.basics import cast, polynomial
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, Tensor, immune, op

# A context of our own, so that the user's mpmath precision neither matters nor changes.
mp: Any = mpmath.MPContext()
mp.dps = 40

_NODES = 40
FULL_PRECISION = 2.0**-55
_SINGLE_PRECISION = 2.0**-29


def in_float64(formula: Callable[[Tensor, float], Tensor], x: Tensor) -> Tensor:
    """Evaluate `formula(x, tolerance)` in float64, as closely as x's own dtype needs."""
    tolerance = FULL_PRECISION if x.dtype == DOUBLE else _SINGLE_PRECISION
    return cast(formula(cast(x, DOUBLE), tolerance), x.dtype)


class Fit:
    """The Chebyshev interpolant of a smooth function on an interval."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        low: float,
        high: float,
        *,
        around: float | None = None,
        scale: float | None = None,
    ) -> None:
        """The polynomial is in powers of x - `around`, by default the interval's centre.

        A tolerance is relative to `scale`, by default the function's smallest magnitude.
        """
        self._function, self._scale = function, scale
        self._centre, self._radius = (low + high) / 2, (high - low) / 2
        self._origin = self._centre if around is None else around

    @functools.cached_property
    def _series(self) -> tuple[list[Any], Any]:
        """The Chebyshev coefficients, and what a tolerance is relative to."""
        angles = [mp.pi * (node + 0.5) / _NODES for node in range(_NODES)]
        values = [self._function(self._centre + self._radius * mp.cos(a)) for a in angles]
        series = [
            mp.fdot(values, [mp.cos(order * a) for a in angles]) * (2 if order else 1) / _NODES
            for order in range(_NODES)
        ]
        return series, self._scale or min(map(abs, values))

    def __call__(self, x: Tensor, tolerance: float) -> Tensor:
        """The function at x, by the shortest polynomial within the relative tolerance."""
        series, smallest = self._series
        degree = max(k for k, term in enumerate(series) if abs(term) > tolerance * smallest)
        assert degree < _NODES - 1, "the series has not converged"
        powers = np.polynomial.chebyshev.cheb2poly(np.array(series[: degree + 1], dtype=object))
        # Horner's rule on polynomials substitutes t = (u + origin - centre) / radius.
        t = np.array([mp.mpf(self._origin) - self._centre, mp.one]) / self._radius
        in_u = powers[-1:]
        for term in powers[-2::-1]:
            in_u = np.convolve(in_u, t)
            in_u[0] += term
        return self._evaluate(x - self._origin if self._origin else x, list(map(float, in_u)))

    def _evaluate(self, u: Tensor, coefficients: list[float]) -> Tensor:
        if u.dtype != FLOAT or len(coefficients) < 3:
            return polynomial(u, coefficients)
        *lower, shift, scale = coefficients
        middle = shift + scale * (self._centre - self._origin)
        if abs(middle - 0.5) + abs(scale) * self._radius >= 0.5:
            return polynomial(u, coefficients)
        # Within [0, 1], HardSigmoid is a product and a sum in one pass. A NaN comes back with u.
        with immune("HardSigmoid", "nan"):
            leading = op.HardSigmoid(u, alpha=scale, beta=shift)
        return polynomial(u, [*lower, leading])
