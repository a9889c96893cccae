"""One short form for a size that rounds another, however the model has computed it.

"Same" padding, or padding to a multiple, nests the size in itself, and torch's time grows with each
level. The result is nearly always `c * ((n - a) // b) + d`. Sums and roundings of one `n` repeat
after some period, so their values over one period prove that for every integer.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
from torch.utils._sympy.functions import FloorDiv

_LONGEST_PERIOD, _LARGEST_NUMBER = 4096, 2**20
_FOLDS: dict[str, Any] = {"Add": np.add, "Max": np.maximum, "Min": np.minimum}
_TO_INTEGERS = ("ToFloat", "TruncToInt", "FloorToInt", "CeilToInt")


@dataclasses.dataclass(frozen=True, eq=False)
class _Steps:
    """`f(n + period) = f(n) + rise`, with the values from `f(0)` on."""

    # None for a constant.
    n: sympy.Basic | None
    values: np.ndarray
    rise: int

    @property
    def period(self) -> int:
        return len(self.values)

    def over(self, period: int) -> _Steps:
        """With a multiple of its period."""
        count = period // self.period
        values = self.values + self.rise * np.arange(count)[:, None]
        return _Steps(self.n, values.ravel(), self.rise * count)

    def times(self, factor: int) -> _Steps:
        return _Steps(self.n, self.values * factor, self.rise * factor)

    def divided(self, divisor: int, function: Callable[[Any, int], Any]) -> _Steps | None:
        period = self.period * divisor // math.gcd(self.rise, divisor)
        if period > _LONGEST_PERIOD:
            return None
        whole = self.over(period)
        return _Steps(self.n, function(whole.values, divisor), function(whole.rise, divisor))


def _small_integer(expression: sympy.Basic) -> int | None:
    is_small = expression.is_Number and abs(expression) <= _LARGEST_NUMBER
    return int(expression) if is_small and float(expression).is_integer() else None


def _folded(name: str, operands: list[_Steps | None]) -> _Steps | None:
    parts = [each for each in operands if each is not None]
    variables = {each.n for each in parts} - {None}
    period = math.lcm(*(each.period for each in parts))
    if len(parts) < len(operands) or len(variables) != 1 or period > _LONGEST_PERIOD:
        return None
    parts = [each.over(period) for each in parts]
    rises = [each.rise for each in parts]
    # Where one outgrows the other, their extremum has a bend.
    if name != "Add" and len(set(rises)) > 1:
        return None
    values = functools.reduce(_FOLDS[name], (each.values for each in parts))
    return _Steps(variables.pop(), values, sum(rises) if name == "Add" else rises[0])


def _ceiling(a: Any, b: int) -> Any:
    return -(-a // b)


def _from_parts(expression: sympy.Basic) -> _Steps | None:
    name, args = type(expression).__name__, expression.args
    if name in _FOLDS:
        return _folded(name, list(map(_steps, args)))
    if name == "Mul" and len(args) == 2 and (factor := _small_integer(args[0])) is not None:
        return (found := _steps(args[1])) and found.times(factor)
    function: Any = {"FloorDiv": operator.floordiv, "Mod": operator.mod}.get(
        name.replace("Clean", "Floor").removeprefix("Python")
    )
    if name in ("FloorToInt", "CeilToInt") and type(args[0]).__name__.endswith("TrueDiv"):
        # No size is so large that a float's rounding would carry its quotient to an integer.
        function, args = operator.floordiv if name == "FloorToInt" else _ceiling, args[0].args
    if function is None:
        return _steps(args[0]) if name in _TO_INTEGERS else None
    divisor, found = _small_integer(args[1]), _steps(args[0])
    return found.divided(divisor, function) if found and divisor and divisor > 0 else None


@functools.lru_cache(4096)
def _steps(expression: sympy.Basic) -> _Steps | None:
    """None if it may be a fraction. What has no period is itself the `n` of what rounds it."""
    if expression.is_Number:
        value = _small_integer(expression)
        return None if value is None else _Steps(None, np.array([value]), 0)
    found = _from_parts(expression)
    if found and max(abs(found.rise), np.abs(found.values).max()) <= _LARGEST_NUMBER**2:
        return found
    return _Steps(expression, np.array([0]), 1) if expression.is_integer else None


def _written(steps: _Steps) -> sympy.Basic | None:
    """None unless all its steps are as high, and as far apart."""
    heights = np.diff(steps.values, prepend=steps.values[-1] - steps.rise)
    first, (places,) = int(steps.values[0]), heights.nonzero()
    if not len(places):
        return sympy.Integer(first)
    width, start, height = steps.period // len(places), int(places[0]), int(heights[places[0]])
    if not np.array_equal(places, np.arange(start, steps.period, width)):
        return None
    if steps.period % width or (heights[places] != height).any():
        return None
    assert steps.n is not None
    return height * FloorDiv(steps.n - start, width) + first + (height if start else 0)


def _settled(relation: Any) -> sympy.Basic | None:
    """A comparison that has one answer all through its period."""
    if not (relation.lhs.is_integer and relation.rhs.is_integer):
        return None
    difference = _steps(relation.lhs - relation.rhs)
    if difference is None or difference.rise:
        return None
    answers = {relation.func(int(each), 0) for each in np.unique(difference.values)}
    return answers.pop() if len(answers) == 1 else None


@functools.lru_cache(16384)
def shortened(expression: sympy.Basic) -> sympy.Basic:
    """The same for all integers, and mostly the expression itself."""
    found = None
    if expression.is_Relational:
        found = _settled(expression)
    elif expression.is_integer and (steps := _steps(expression)) and steps.period > 1:
        found = _written(steps)
    return expression if found is None else found
