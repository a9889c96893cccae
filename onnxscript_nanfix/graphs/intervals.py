"""`Range`, and arithmetic on ranges that holds under rounding and overflow."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.graphs.typing import FLOATS

_LARGEST, _TINY = sys.float_info.max, 5e-324
# Up to here, a float64 holds every integer and the results of arithmetic on them.
_WHOLE = 2.0**52
# Errors that a kernel may have, in units of its dtype's epsilon. A GPU's division errs by 2.5.
EXACT, NEAREST, ROUNDED, APPROXIMATED = 0, 0.5, 4, 32
# What the approximation of a function may err by in any dtype.
_APPROXIMATION = 2.0**-10


@dataclasses.dataclass(frozen=True, slots=True)
class Range:
    """All that the elements of a tensor can be."""

    # Of the finite elements. With none, low is above high.
    low: float = math.inf
    high: float = -math.inf
    nan: bool = False
    plus_inf: bool = False
    minus_inf: bool = False

    @classmethod
    def of(cls, values: Any) -> Range:
        x = np.asarray(values)
        low, high = (float(x.min()), float(x.max())) if x.size else (0.0, 0.0)
        if math.isfinite(low) and math.isfinite(high):
            return cls(low, high)
        finite = x[np.isfinite(x)]
        ends = float(finite.min(initial=math.inf)), float(finite.max(initial=-math.inf))
        return cls(*ends, *(bool(f(x).any()) for f in (np.isnan, np.isposinf, np.isneginf)))

    @property
    def inf(self) -> bool:
        return self.plus_inf or self.minus_inf

    @property
    def is_finite(self) -> bool:
        return not (self.nan or self.inf)

    @property
    def size(self) -> float:
        """The largest finite magnitude."""
        return max(-self.low, self.high, 0.0)

    @property
    def number(self) -> float | None:
        return self.low if self.is_finite and self.low == self.high else None

    def at_least(self, bound: float) -> bool:
        """Whether every element but a NaN is."""
        return self.low >= bound and not self.minus_inf

    def at_most(self, bound: float) -> bool:
        return self.high <= bound and not self.plus_inf

    def __or__(self, other: Range) -> Range:
        return Range(
            min(self.low, other.low),
            max(self.high, other.high),
            self.nan or other.nan,
            self.plus_inf or other.plus_inf,
            self.minus_inf or other.minus_inf,
        )

    def points(self, turns: Sequence[float] = ()) -> np.ndarray:
        """The ends, the special values, and what lies inside of 0, its neighbours and `turns`."""
        inner = (0.0, -0.0, _TINY, -_TINY, *turns, self.low, self.high)
        found = [each for each in inner if self.low <= each <= self.high]
        found += [math.nan] * self.nan + [math.inf] * self.plus_inf + [-math.inf] * self.minus_inf
        return np.array(found)


ZERO, UNIT = Range(0.0, 0.0), Range(0.0, 1.0)
ANYTHING = Range(-_LARGEST, _LARGEST, True, True, True)


@functools.cache
def finite_in(dtype: ir.DataType) -> Range:
    return UNIT if dtype == ir.DataType.BOOL else Range(float(dtype.min), float(dtype.max))


def is_whole(dtype: ir.DataType | None) -> bool:
    return dtype is not None and (dtype == ir.DataType.BOOL or dtype.is_integer())


@functools.cache
def anything_in(dtype: ir.DataType | None) -> Range:
    if dtype is None or not (dtype in FLOATS or is_whole(dtype)):
        return ANYTHING
    return finite_in(dtype) | (Range() if is_whole(dtype) else Range(nan=True) | _INFINITIES)


_INFINITIES = Range(plus_inf=True, minus_inf=True)


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """Operations whose results have this dtype."""

    dtype: ir.DataType
    # False on the user's word that nothing overflows.
    overflows: bool = True

    def rounded(self, exact: Range, error: float = ROUNDED, *, absolute: bool = False) -> Range:
        """What a kernel may give for these exact results. `absolute` adds an absolute error."""
        limits = finite_in(self.dtype)
        if is_whole(self.dtype):
            fits = (
                max(limits.low - 1, -_WHOLE)
                < exact.low
                <= exact.high
                < min(limits.high + 1, _WHOLE)
            )
            if exact.is_finite and fits:
                return Range(float(math.trunc(exact.low)), float(math.trunc(exact.high)))
            return limits
        if exact.low > exact.high:
            return exact
        low, high = (
            self._spread(exact.low, -1, error, absolute),
            self._spread(exact.high, 1, error, absolute),
        )
        # A runtime may flush a subnormal number to zero.
        tiny = float(self.dtype.tiny)
        low, high = (0.0 if 0 < low < tiny else low), (0.0 if -tiny < high < 0 else high)
        # Below that, the rounding error no longer shrinks with the number.
        low, high = (-tiny if -tiny < low < 0 else low), (tiny if 0 < high < tiny else high)
        limit = math.inf if error == NEAREST else limits.high
        return Range(
            min(max(low, limits.low), limits.high),
            max(min(high, limits.high), limits.low),
            exact.nan,
            exact.plus_inf or (self.overflows and (high > limit or high == math.inf)),
            exact.minus_inf or (self.overflows and (low < -limit or low == -math.inf)),
        )

    def _spread(self, end: float, side: int, error: float, absolute: bool) -> float:
        """How far out an end of an interval may move."""
        # The largest float64 stands for whatever lies beyond it.
        if error == NEAREST and abs(end) < _LARGEST:
            with np.errstate(over="ignore"):
                nearest = float(self.dtype.numpy().type(end))
            return max(nearest, end) if side > 0 else min(nearest, end)
        share = max(error * float(self.dtype.eps), _APPROXIMATION * (error == APPROXIMATED))
        return end + side * max(share, 2 * float(self.dtype.eps) * bool(error)) * (
            abs(end) + absolute
        )

    def apply(
        self,
        function: Callable[..., Any],
        *operands: Range,
        error: float = ROUNDED,
        absolute: bool = False,
        turns: Sequence[float] = (),
        poles: Sequence[float] = (),
    ) -> Range:
        """An elementwise function that is monotonic in each operand between 0 and the `turns`.

        At the `poles` of its last operand it is infinite by right, and not by overflow.
        """
        grids = np.ix_(*(each.points((*turns, *poles)) for each in operands))
        with np.errstate(all="ignore"):
            results = np.asarray(function(*grids), np.float64)
        by_right = functools.reduce(np.logical_or, map(np.isinf, grids))
        for pole in poles:
            by_right = by_right | (grids[-1] == pole)
        exact = Range.of(np.where(by_right, results, results.clip(-_LARGEST, _LARGEST)))
        return self.rounded(exact, error, absolute=absolute)

    @functools.lru_cache(4096)  # noqa: B019  # There are as few instances as dtypes.
    def add(self, a: Range, b: Range) -> Range:
        return self.apply(np.add, a, b, error=NEAREST)

    @functools.lru_cache(4096)  # noqa: B019
    def multiply(self, a: Range, b: Range) -> Range:
        return self.apply(np.multiply, a, b, error=NEAREST)

    def divide(self, a: Range, b: Range) -> Range:
        return self.apply(np.divide, a, b, poles=[0.0])

    def square(self, x: Range) -> Range:
        return self.apply(np.square, x)

    def total(self, terms: Range, count: float) -> Range:
        """A sum of up to `count` terms, in any order.

        An addition errs by no more than its smaller operand, so rounding at most doubles a sum.
        """
        terms |= ZERO
        found = self.apply(lambda x: x * 2 * max(count, 1), terms)
        return found | Range(nan=found.plus_inf and found.minus_inf)

    def average(self, terms: Range, count: float) -> Range:
        """It may be computed from the sum, which may overflow."""
        total, terms = self.total(terms, count), terms | ZERO
        bounds = self.rounded(Range(terms.low * 2, terms.high * 2))
        return dataclasses.replace(total, low=bounds.low, high=bounds.high)
