"""Answer the questions that Python asks of a tensor's values, at which torch.export would stop."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from onnxscript_nanfix.capture import frames
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.capture.programs import size_in_example
from onnxscript_nanfix.capture.values import markers
from onnxscript_nanfix.capture.values.evaluating import UNKNOWN, Evaluator

# The methods of a symbolic number that ask for its value.
QUESTIONS = {"guard_bool": torch.SymBool, "guard_int": torch.SymInt, "guard_float": torch.SymFloat}
# The answers that lead to a way through the model.
Script = tuple[Any, ...]
# A loop whose end is only guessed may have none.
_MOST_GUESSES = 1000


@dataclasses.dataclass(frozen=True)
class Decision:
    answer: bool | int | float
    # The user's file and line, and the place in the code with all its callers.
    source: str | None
    site: Hashable
    # Whether it follows from the weights and buffers alone.
    is_known: bool

    @property
    def is_branch(self) -> bool:
        return isinstance(self.answer, bool)


def length(x: Any) -> Any:
    """`len`, which must otherwise give a plain number, also for a length that lies in the data."""
    is_open = torch.is_tensor(x) and x.ndim and size_in_example(x.shape[0]) is None
    return x.shape[0] if is_open else len(x)


class Decider:
    """It leaves a marker in the graph for each answer.

    Args:
        script: The first answers.
        earlier: The decisions on the example. If given, the inputs' values are not read: a question
            past the script gets the answer that it last got there.
    """

    def __init__(self, script: Script = (), earlier: Sequence[Decision] | None = None) -> None:
        self._script = script
        self._guesses = None if earlier is None else {each.site: each.answer for each in earlier}
        self.decisions: list[Decision] = []
        # The globals of functions in which `len` may have asked for a number.
        self.with_len: list[dict[str, Any]] = []
        self._given: tuple[list[Any], list[Any]] | None = None
        self._tracer: Any = None

    @property
    def answers(self) -> Script:
        return tuple(each.answer for each in self.decisions)

    @property
    def is_guessing(self) -> bool:
        return bool(self._guesses)

    @contextlib.contextmanager
    def following(self, model: torch.nn.Module, call: Call) -> Iterator[None]:
        parts = model.named_parameters, model.named_buffers
        weights = [x for each in parts for _, x in each(remove_duplicate=False)]
        self._given, self.decisions = (weights, call.leaves), []
        try:
            with contextlib.ExitStack() as self._stack:
                yield
        finally:
            self._given = self._tracer = None
            self._evaluators: dict[bool, Evaluator] = {}

    def answer(self, kind: Any, original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps one of the `QUESTIONS`."""
        try:
            return original(node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            # Inside an operator nothing is traced, so no marker could be left.
            mode = get_proxy_mode() if self._given is not None else None
            if mode is None or kind(node) not in mode.tracer.symnode_tracker:
                raise
            if (found := self._decide(mode.tracer, kind(node))) is UNKNOWN:
                raise
            return found

    def _decide(self, tracer: Any, question: Any) -> Any:
        if tracer is not self._tracer:
            # torch tries a capture again if it has broken the bounds of a `Dim`.
            self._stack.close()
            self._tracer, self.decisions, self._evaluators = tracer, [], {}
            self._answered: dict[Any, Any] = {}
        if question.node.expr in self._answered:
            return self._answered[question.node.expr]
        node, site = get_proxy_slot(question, tracer).force().node, frames.site()
        known = self._value(node, with_inputs=False)
        if isinstance(question, torch.SymInt) and (namespace := frames.namespace_using("len")):
            self.with_len.append(namespace)
        if len(self.decisions) < len(self._script):
            found = self._script[len(self.decisions)]
        elif known is not UNKNOWN or isinstance(question, torch.SymFloat):
            # No other input would give the same float.
            found = known
        elif self._guesses is None:
            found = self._value(node, with_inputs=True)
        elif len(self.decisions) < len(self._script) + _MOST_GUESSES:
            found = self._guesses.get(
                site, False if isinstance(question, torch.SymBool) else UNKNOWN
            )
        else:
            found = UNKNOWN
        if found is not UNKNOWN:
            found = self._answered[question.node.expr] = question.node.pytype(found)
            markers.leave(question, found, len(self.decisions))
            self.decisions.append(Decision(found, frames.source(), site, known is not UNKNOWN))
        return found

    def _value(self, node: torch.fx.Node, *, with_inputs: bool) -> Any:
        assert self._given is not None
        if with_inputs not in self._evaluators:
            weights, leaves = self._given
            given = [*weights, *(each if with_inputs else UNKNOWN for each in leaves)]
            evaluator = Evaluator(self._tracer, given, draws=with_inputs)
            self._evaluators[with_inputs] = self._stack.enter_context(evaluator)
        return self._evaluators[with_inputs].value(node)
