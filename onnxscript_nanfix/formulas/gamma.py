"""The log of the gamma function and its derivative, in float64. See `fitting.in_float64`."""

from __future__ import annotations

import functools
import math
from typing import Any

from onnxscript_nanfix.formulas.basics import INF, NAN, cast
from onnxscript_nanfix.formulas.fitting import FULL_PRECISION, Fit, mp
from onnxscript_nanfix.formulas.tracing import DOUBLE, Tensor, immune, op

# From here up, the asymptotic forms (DLMF 5.11.1 and 5.11.2) don't cancel.
_ASYMPTOTIC = 4.0


def _stirling_rest(inverse_square: Any) -> Any:
    x = 1 / mp.sqrt(inverse_square)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def _digamma_rest(inverse_square: Any) -> Any:
    x = 1 / mp.sqrt(inverse_square)
    return (mp.log(x) - 0.5 / x - mp.digamma(x)) * x * x


@functools.cache
def _digamma_root() -> Any:
    return mp.findroot(mp.digamma, 1.5)


# Each function's zero is divided out, so that the error is small also relative to it.
_LGAMMA_NEAR_2 = Fit(lambda z: mp.loggamma(2 + z) / z, -0.5, _ASYMPTOTIC - 2)
_DIGAMMA_NEAR_ROOT = Fit(lambda x: x * mp.digamma(x) / (x - _digamma_root()), 1, _ASYMPTOTIC)
_STIRLING_REST = Fit(_stirling_rest, 0, _ASYMPTOTIC**-2)
_DIGAMMA_REST = Fit(_digamma_rest, 0, _ASYMPTOTIC**-2)


def _sin_pi(fraction: Tensor) -> Tensor:
    """sin(pi * fraction) for a fraction in [-1/2, 1/2]."""
    with immune("Sin", "digits"):
        return op.Sin(fraction * math.pi)


def _lgamma_right(x: Tensor, tolerance: float) -> Tensor:
    """For x from -1/2 up. Below 3/2, gamma(x + 1) = x gamma(x) leads to the fitted interval."""
    one_step, two_steps = x < 1.5, x < 0.5
    z = x - (2 - cast(one_step, DOUBLE) - cast(two_steps, DOUBLE))
    factors = op.Where(two_steps, op.Abs(x) * (x + 1), op.Where(one_step, x, 1))
    small = z * _LGAMMA_NEAR_2(z, tolerance) - op.Log(factors)

    rest = _STIRLING_REST(op.Reciprocal(x * x), tolerance) / x + (math.log(2 * math.pi) - 1) / 2
    return op.Where(x < _ASYMPTOTIC, small, (x - 0.5) * (op.Log(x) - 1) + rest)


def lgamma(x: Tensor, tolerance: float) -> Tensor:
    reflects = x < -0.5
    right = _lgamma_right(op.Where(reflects, -x, x), tolerance)
    # gamma(x) gamma(-x) = -pi / (x sin(pi x))
    left = -op.Log(op.Abs(_sin_pi(x - op.Round(x)) * x) / math.pi) - right
    if tolerance <= FULL_PRECISION:
        # Near its zeros the two logs cancel. Stepping up to the fitted interval takes only one.
        z, factors = x - op.Round(x), (op.Where(x < 1.5 - k, x + k, 1) for k in range(20))
        steps = op.Abs(functools.reduce(op.Mul, factors))
        z = op.Where(z < 0.5, z, -0.5)
        left = op.Where(x > -18, z * _LGAMMA_NEAR_2(z, tolerance) - op.Log(steps), left)
    is_pole = op.And(x <= 0, op.Equal(x, op.Floor(x)))
    return op.Where(is_pole, INF, op.Where(reflects, left, right))


def digamma(x: Tensor, tolerance: float) -> Tensor:
    # Both digamma(1 + x) and digamma(1 - x) lie right of 1.
    y = op.Where(x < 1, op.Abs(x) + 1, x)
    root = float(_digamma_root())
    distance = y - root - float(_digamma_root() - root)
    inverse_square = op.Reciprocal(y * y)
    rest = op.Reciprocal(y) * 0.5 + _DIGAMMA_REST(inverse_square, tolerance) * inverse_square
    near = distance * _DIGAMMA_NEAR_ROOT(y, tolerance) / y
    right = op.Where(y < _ASYMPTOTIC, near, op.Log(y) - rest)

    fraction = x - op.Round(x)
    cotangent = _sin_pi(0.5 - op.Abs(fraction)) / _sin_pi(fraction)
    reflection = op.Where(op.Equal(fraction, 0), NAN, cotangent * math.pi)
    return right - op.Where(x < 0, reflection, op.Where(x < 1, op.Reciprocal(x), 0))
