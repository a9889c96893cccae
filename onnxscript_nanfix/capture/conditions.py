"""What a capture has assumed, of sizes or of values."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import re
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.functions import Max, Min, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

# A size for each variable, by its name.
Point = Mapping[str, int]
# The answers to Python's first questions about values.
Script = tuple[Any, ...]
_SCOPE = {**SYMPY_INTERP, "math": math, "torch": torch}
# The methods of a symbolic number that sympy may settle by taking every size for positive.
COMPARISONS = {
    **{name: getattr(sympy, name.title()) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "sym_max": Max,
    "sym_min": Min,
}


def variable(name: str) -> sympy.Symbol:
    """Unlike torch's symbols, which are positive, it may be 0."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


@functools.lru_cache(4096)
def in_variables(expression: sympy.Basic) -> sympy.Basic:
    return expression.xreplace({each: variable(each.name) for each in expression.free_symbols})


@functools.lru_cache(4096)
def names_in(expression: sympy.Basic) -> frozenset[str]:
    return frozenset(each.name for each in expression.free_symbols)


@functools.lru_cache(4096)
def as_python(expression: sympy.Basic) -> str:
    return str(PythonPrinter().doprint(expression))


@functools.lru_cache(4096)
def _compiled(expression: sympy.Basic) -> types.CodeType:
    return compile(as_python(expression), "<size>", "eval")


def value_at(expression: sympy.Basic, point: Point) -> Any:
    """None where it has no value, as after a division by 0. sympy itself is far slower."""
    try:
        return eval(_compiled(expression), _SCOPE, point)
    except (ArithmeticError, ValueError):
        return None


def remainder(a: Any, b: Any) -> sympy.Basic:
    return PythonMod(a, b)


def remainders_in(expression: sympy.Basic) -> set[sympy.Basic]:
    return set(expression.atoms(Mod, PythonMod))


def with_names(text: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)


class Kind(enum.Enum):
    # The model's Python chose by it. torch was not told, so its shapes hold on the other side too.
    BRANCH = enum.auto()
    # The same, but torch has built it into the program.
    FIXED = enum.auto()
    # The model's Python chose by what is in a tensor.
    VALUE = enum.auto()
    # An operator may have taken a route that serves only this case.
    ROUTE = enum.auto()
    # An operator has worked out its result's shape or layout by it.
    SHAPE = enum.auto()
    # A copy or a reshape has chosen its strides by it. torch was not told.
    LAYOUT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Decision:
    """An answer to a question about values."""

    # Its place among those of a run.
    number: int
    answer: bool | int | float
    question: sympy.Basic = dataclasses.field(compare=False)
    # The place in the code, with all its callers.
    site: Hashable = dataclasses.field(compare=False)
    # The weights and buffers that it follows from, or None if it depends on more.
    weights: frozenset[str] | None = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Condition:
    expression: sympy.Basic
    # The user's file and line.
    source: str | None = dataclasses.field(default=None, compare=False)
    kind: Kind = dataclasses.field(default=Kind.SHAPE, compare=False)
    # Whether it holds something to one number, as `range(n)` does, so that each other is a branch.
    is_number: bool = dataclasses.field(default=False, compare=False)
    decision: Decision | None = None

    @classmethod
    def of(cls, decision: Decision, source: str | None) -> Condition:
        truth = sympy.Symbol(f"decision_{decision.number}")
        expression = ~truth if decision.answer is False else truth
        return cls(expression, source, Kind.VALUE, not isinstance(decision.answer, bool), decision)

    @property
    def is_of_python(self) -> bool:
        """Whether the model's own code made it, and not an operator."""
        return self.kind not in (Kind.ROUTE, Kind.SHAPE, Kind.LAYOUT)

    @property
    def names(self) -> frozenset[str]:
        return names_in(self.expression)

    def holds(self, point: Point) -> bool:
        return bool(value_at(self.expression, point))

    def __invert__(self) -> Condition:
        decision = self.decision
        if decision is not None and not self.is_number:
            decision = dataclasses.replace(decision, answer=not decision.answer)
        return dataclasses.replace(self, expression=sympy.Not(self.expression), decision=decision)


def of_an_operator(expression: sympy.Basic, source: str | None) -> Condition:
    """An operator's special routes, such as a pool whose windows are all alike, are equalities."""
    return Condition(expression, source, Kind.ROUTE if expression.is_Equality else Kind.SHAPE)


def on_sizes(conditions: Iterable[Condition]) -> list[Condition]:
    return [each for each in conditions if each.decision is None]


def decisions(conditions: Iterable[Condition]) -> list[Decision]:
    return [each.decision for each in conditions if each.decision is not None]


def script_of(conditions: Iterable[Condition]) -> Script:
    return tuple(each.answer for each in decisions(conditions))
