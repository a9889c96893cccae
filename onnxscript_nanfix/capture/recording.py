"""Hear each question that is asked of a size or a value, and note the condition that it makes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from onnxscript_nanfix.capture import frames, markers, numbers
from onnxscript_nanfix.capture.conditions import (
    Condition,
    Kind,
    Point,
    in_variables,
    names_in,
    of_an_operator,
    remainders_in,
    value_at,
)
from onnxscript_nanfix.capture.deciding import Decider
from onnxscript_nanfix.capture.frames import Asker

# The methods that turn a symbolic number into a plain one.
QUESTIONS = ("guard_bool", "guard_int", "guard_float")


class TooLong(BaseException):
    """The model reads a size so large that a loop over it would never be captured."""


class Converts(BaseException):
    """The model may have got a plain number from one of these builtins, in these functions."""

    def __init__(self, functions: Mapping[Any, frozenset[str]]) -> None:
        self.functions = functions


def outcome(expression: sympy.Basic, answer: Any) -> sympy.Basic:
    """What holds once a question has this answer."""
    if isinstance(answer, bool):
        return in_variables(expression if answer else ~expression)
    return sympy.Eq(in_variables(expression), answer)


def _is_told(held: sympy.Basic) -> bool:
    """With a size that is fixed, tied or round, torch's shapes get far simpler."""
    return bool(held.is_Equality) and (0 in held.args or not remainders_in(held))


class Listener:
    """Its methods wrap those of torch's symbolic numbers."""

    def __init__(self) -> None:
        self.conditions: list[Condition] = []
        # The sizes of this run, by torch's symbols, once the model has been called.
        self.sizes: Point = {}

    def note(self, condition: Condition) -> None:
        def group(each: Condition) -> tuple[bool, bool]:
            return each.is_of_python, each.kind is Kind.LAYOUT

        known = (each for each in self.conditions if group(each) == group(condition))
        if condition.expression.free_symbols and condition not in known:
            self.conditions.append(condition)

    def asker(self) -> Asker:
        raise NotImplementedError

    def question(self, original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def assertion(self, original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def comparison(self, exact: Callable[..., Any], original: Any, a: Any, b: Any) -> Any:
        """To sympy `n == 0` is false and `max(n, 1)` is n, and torch never hears of it."""
        result = original(a, b)
        is_open = result.is_bool() and bool(result.expr.free_symbols)
        if is_open or not hasattr(b, "expr") or a.expr == b.expr or self.asker() is Asker.OPERATOR:
            return result
        true, assumed = exact(in_variables(a.expr), in_variables(b.expr)), in_variables(result.expr)
        if true == assumed:
            return result
        if not result.is_bool():
            self.note(Condition(sympy.Eq(true, assumed), frames.source(), Kind.FIXED))
            return result
        answer = bool(value_at(true, self.sizes) if self.has_sizes(true) else assumed)
        self.note(Condition(outcome(true, answer), frames.source(), Kind.BRANCH))
        return result if answer == bool(assumed) else a.wrap_bool(answer)

    def has_sizes(self, expression: sympy.Basic) -> bool:
        return names_in(expression) <= self.sizes.keys()


class Recorder(Listener):
    """Of one attempt to capture, or of one decomposition.

    What Python decides is kept from torch, but for some equalities. torch would simplify later
    shapes by it, and the program could then serve no other side.

    Args:
        tells: Whether torch gets to know it all the same.
        largest_number: That the model may read from a size.
        builtins: Those that are to leave numbers open, as they do in the `converted` functions.
    """

    def __init__(
        self,
        decider: Decider | None = None,
        *,
        tells: bool = True,
        largest_number: float = 2**63,
        builtins: frozenset[str] = frozenset(),
        converted: Collection[Any] = (),
    ) -> None:
        super().__init__()
        self._decider, self._tells, self._largest_number = decider, tells, largest_number
        self._builtins, self._converted = builtins, converted
        # Whether the model is running, and whether it is inside one of torch's functions.
        self.is_in_model = self.is_in_step = False
        self.is_strict = False
        # What an operator has required in vain.
        self.unmet: sympy.Basic | None = None
        # That of the model's sizes. Dynamo has its own for a `cond`, whose names may be the same.
        self.environment: Any = None
        self._is_deaf = self._is_requirement = False

    @contextlib.contextmanager
    def deaf(self) -> Iterator[None]:
        """What torch learns meanwhile is no operator's condition."""
        before, self._is_deaf = self._is_deaf, True
        try:
            yield
        finally:
            self._is_deaf = before

    def asker(self) -> Asker:
        if not self.is_in_model or self._is_deaf:
            return Asker.OPERATOR
        found = frames.asker(is_in_step=self.is_in_step or self.is_strict)
        # An operator may use Dynamo too, as the loop of an LSTM does.
        return Asker.OPERATOR if found is Asker.DYNAMO and self.is_in_step else found

    def _hears(self, environment: Any) -> bool:
        return not self._is_deaf and self.environment in (None, environment)

    def _source(self) -> str | None:
        return frames.source() if self.is_in_model else None

    def _is_a_tie(self, expression: sympy.Basic) -> bool:
        """Whether an operator requires two axes to be equal, of which it may broadcast one."""
        is_between_axes = expression.is_Equality and all(x.free_symbols for x in expression.args)
        return self._is_requirement and is_between_axes and not free_unbacked_symbols(expression)

    def guard(self, original: Any, environment: Any, prefix: str, guard: Any, **rest: Any) -> Any:
        if "suppressed" not in prefix and self._hears(environment):
            for part in sympy.And.make_args(guard):
                tie = Condition(in_variables(part), self._source(), Kind.SHAPE)
                self.note(
                    tie if self._is_a_tie(part) else of_an_operator(tie.expression, tie.source)
                )
        return original(environment, prefix, guard, **rest)

    def substitution(self, original: Any, environment: Any, expression: sympy.Basic) -> None:
        if not self._hears(environment) or not self._is_a_tie(expression):
            original(environment, expression)

    def question(self, original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        expression = node.expr
        if not expression.free_symbols or not self._hears(node.shape_env):
            return original(node, *args, **kwargs)
        asker, is_number = self.asker(), node.pytype is not bool
        if node.hint is None:
            return self._of_values(original, node, *args, **kwargs)
        if is_number:
            self._look_for_conversions()
        if asker is Asker.OPERATOR and not is_number and not frames.is_in_a_copy():
            return original(node, *args, **kwargs)
        held = outcome(expression, answer := node.pytype(node.hint))
        if asker is Asker.OPERATOR and not is_number:
            self._note_layout(node, held)
            return answer
        if asker is Asker.PYTHON and not (self._tells or self.is_in_step or _is_told(held)):
            self.note(Condition(held, self._source(), Kind.BRANCH))
            return answer
        if is_number and asker is not Asker.OPERATOR and answer > self._largest_number:
            raise TooLong
        if not node.shape_env._suppress_guards_tls():
            kind = Kind.ROUTE if asker is Asker.OPERATOR else Kind.FIXED
            self.note(Condition(held, self._source(), kind, is_number))
        with self.deaf():
            return original(node, *args, **kwargs)

    def _note_layout(self, node: Any, held: sympy.Basic) -> None:
        if node.shape_env._maybe_evaluate_static(node.expr) is None:
            self.note(Condition(held, self._source(), Kind.LAYOUT))

    def _look_for_conversions(self) -> None:
        frame = frames.innermost() if self.is_in_model and self._builtins else None
        if frame and (names := numbers.named_by(frame, self._builtins)):
            functions = (f for f in numbers.functions_behind(frame) if f not in self._converted)
            if found := dict.fromkeys(functions, names):
                raise Converts(found)

    def _of_values(self, original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if self._decider is None or not self.is_in_model:
                raise
            if (count := self._decider.count(node)) is not None:
                return count
            condition = self._decider.decide(node)
            decision = condition.decision if condition else None
            if node.pytype is not bool and (decision is None or decision.weights is None):
                self._look_for_conversions()
            if condition is None or decision is None:
                raise
            self.note(condition)
            return decision.answer

    def assertion(self, original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        """torch takes an assertion for true, even where the sizes at hand say otherwise."""
        expression = node.expr
        if not expression.free_symbols or not self._hears(node.shape_env):
            return original(node, *args, **kwargs)
        asker = self.asker()
        if node.hint is None:
            if asker is Asker.PYTHON and not self.is_in_step:
                markers.keep_assertion(torch.SymBool(node))
            return original(node, *args, **kwargs)
        held = outcome(expression, bool(node.hint))
        if asker is not Asker.OPERATOR:
            self.note(Condition(held, self._source(), Kind.FIXED))
            with self.deaf():
                return bool(node.hint) and original(node, *args, **kwargs)
        if node.hint and frames.is_assuming_a_layout():
            self._note_layout(node, held)
            return True
        if not node.hint and self.is_in_model and not node.shape_env._suppress_guards_tls():
            self.unmet = expression
            self.note(Condition(held, self._source(), Kind.SHAPE))
            return False
        before, self._is_requirement = self._is_requirement, True
        try:
            return original(node, *args, **kwargs)
        finally:
            self._is_requirement = before
