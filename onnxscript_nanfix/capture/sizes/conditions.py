"""A condition on sizes, as torch's shape environment has it, and its value at given sizes."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.functions import Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

# A size for each variable, by its name.
Point = Mapping[str, int]
_SCOPE = {**SYMPY_INTERP, "math": math, "torch": torch}


def variable(name: str) -> sympy.Symbol:
    """Unlike torch's symbols, which are positive, it may be 0."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


@functools.lru_cache(4096)
def in_variables(expression: sympy.Basic) -> sympy.Basic:
    return expression.xreplace({each: variable(each.name) for each in expression.free_symbols})


@functools.lru_cache(4096)
def _python(expression: sympy.Basic) -> str:
    return str(PythonPrinter().doprint(expression))


@functools.lru_cache(4096)
def _compiled(expression: sympy.Basic) -> types.CodeType:
    return compile(_python(expression), "<size>", "eval")


def value_at(expression: sympy.Basic, point: Point) -> Any:
    """None where it has no value, as after a division by 0. sympy itself is far slower."""
    try:
        return eval(_compiled(expression), _SCOPE, point)
    except (ArithmeticError, ValueError):
        return None


def with_names(text: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)


@dataclasses.dataclass(frozen=True)
class Condition:
    expression: sympy.Basic
    # The user's file and line.
    source: str | None = dataclasses.field(default=None, compare=False)
    # Whether the model's own Python decided on it, and not an operator of torch.
    is_branch: bool = dataclasses.field(default=False, compare=False)
    # Whether it holds a size to one number, as `range(n)` does, so that each other is a new path.
    is_number: bool = dataclasses.field(default=False, compare=False)

    @functools.cached_property
    def names(self) -> list[str]:
        return sorted(each.name for each in self.expression.free_symbols)

    @property
    def is_about_one(self) -> bool:
        """Whether it says of a length, such as that after a convolution, that it is at most 1."""
        expression = self.expression
        is_small = isinstance(expression, sympy.Eq | sympy.Le) and expression.rhs == 1
        return is_small and len(self.names) == 1 and not expression.has(Mod, PythonMod)

    def holds(self, point: Point) -> bool:
        return bool(value_at(self.expression, point))

    def __invert__(self) -> Condition:
        return dataclasses.replace(self, expression=sympy.Not(self.expression))

    def text(self, names: Mapping[str, str]) -> str:
        # torch prints a difference as a sum.
        plain = re.sub(r"\+ \(\(-1\)\*(\w+)\)", r"- \1", _python(self.expression))
        return with_names(plain, names)


def all_hold(conditions: Iterable[Condition], point: Point) -> bool:
    return all(each.holds(point) for each in conditions)


def merged(conditions: Iterable[Condition]) -> list[Condition]:
    """Each once, the model's own branches first, and without those that hold at every size."""
    ordered = sorted(conditions, key=lambda each: not each.is_branch)
    return [each for each in dict.fromkeys(ordered) if each.names]
