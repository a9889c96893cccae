"""Run a model's Python again, at other sizes or with other answers, on the tensors of its trace.

No operator runs, so this takes a hundredth of a capture's time. Whoever asks for it gets each call,
and gives its result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.overrides import TorchFunctionMode

from onnxscript_nanfix.capture import (
    assignments,
    containing,
    frames,
    functions,
    patches,
    programs,
    rows,
    snapshots,
    steps,
    tracing,
)
from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.capturing import Capture
from onnxscript_nanfix.capture.conditions import Condition, Kind, Point, Script, value_at
from onnxscript_nanfix.capture.frames import Asker
from onnxscript_nanfix.capture.patching import Wrap, patched
from onnxscript_nanfix.capture.recording import Listener, outcome


class Differs(BaseException):
    """The model does what it didn't do in the capture. Its own `except` must not catch that."""


class Replay(Listener):
    """Its conditions are those of this run, in the capture's symbols."""

    def __init__(self, capture: Capture, sizes: Point, script: Script) -> None:
        super().__init__()
        self.sizes, self._capture, self._script = sizes, capture, script
        self._unasked = [each for each in capture.conditions if each.decision]
        self._answers: dict[Any, Any] = {}
        self._is_in_step = self._differs = False

    def asker(self) -> Asker:
        return Asker.OPERATOR if self._is_in_step else Asker.PYTHON

    def question(self, original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        expression = node._expr
        if self._is_in_step or not expression.free_symbols:
            return original(node, *args, **kwargs)
        if not self.has_sizes(expression):
            return self._of_values(original, node, *args, **kwargs)
        if (answer := value_at(expression, self.sizes)) is None:
            raise self.differs()
        is_number, answer = node.pytype is not bool, node.pytype(answer)
        self.note(Condition(outcome(expression, answer), frames.source(), Kind.BRANCH, is_number))
        if is_number and answer != node.hint:
            raise self.differs()
        return answer

    def assertion(self, original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_step or self.has_sizes(node._expr):
            return self.question(original, node, *args, **kwargs)
        # Only its marker would show whether the capture has made the same one.
        raise self.differs()

    def _of_values(self, original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        if node._expr in self._answers:
            return self._answers[node._expr]
        following = self._unasked[0].decision if self._unasked else None
        if following is not None and following.question == node._expr:
            return self.decide(may_differ=True)
        try:
            with node.shape_env.suppress_guards():
                return original(node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            raise self.differs() from None

    def decide(self, *, may_differ: bool) -> Any:
        """Take the capture's next decision, as the script has it."""
        condition = self._unasked.pop(0)
        decision = condition.decision
        assert decision is not None
        answer = (*self._script[decision.number :], decision.answer)[0]
        if answer != decision.answer and (condition.is_number or not may_differ):
            raise self.differs()
        self.note(Condition.of(dataclasses.replace(decision, answer=answer), condition.source))
        return self._answers.setdefault(decision.question, answer)

    def differs(self) -> Differs:
        self._differs = True
        return Differs()

    def _call(self, respond: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        function, args, kwargs = rows.joined(function, args, kwargs)
        if function is torch.Tensor.__bool__:
            return bool(self._call(respond, tracing.truth, args, {}))
        if steps.is_read(function):
            respond(function, args, kwargs)
            return function(*args, **kwargs)
        args, kwargs = functions.prepared(function, args, kwargs, self.conditions)
        self._is_in_step = True
        try:
            return respond(function, args, kwargs)
        finally:
            self._is_in_step = False

    def run(self, model: torch.nn.Module, respond: Callable[..., Any]) -> tracing.Ending:
        """Raises `Differs`, or what the model raises.

        Args:
            respond: Gets a function and its arguments. For one that only reads, it is just told.
        """
        trace, call = self._capture.trace, self._call
        assert trace is not None

        class Mode(TorchFunctionMode):
            def __torch_function__(
                self, func: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return call(respond, func, args, kwargs or {})

        args, kwargs = pytree.tree_unflatten(trace.leaves, trace.structure)
        with (
            containing.preserving_random_state(),
            containing.preserving_settings(),
            snapshots.restoring(model),
            patched(
                patches.as_the_model_sees_an_export(),
                patches.in_place_of_torch_export(),
                patches.for_questions(self),
                patches.without_effects(is_taken=False),
                patches.for_conversions(self._capture.converted),
                # What an operator fixed late in the capture was not yet known at its start.
                [Wrap(ShapeEnv, "replace", lambda _original, _self, expression: expression)],
            ),
            programs.forgetting_expressions(self._capture.program),
        ):
            for name, slot in assignments.slots(model).items():
                slot.owner[slot.key] = trace.weights[name]
            slots, snapshot = assignments.slots(model), snapshots.Snapshot(model)
            try:
                with Mode():
                    outputs = pytree.tree_leaves(model(*args, **kwargs))
            finally:
                if self._differs:
                    raise Differs
            ending = tracing.Ending(outputs, assignments.taken_back(slots), snapshot.changes())
        if self._unasked:
            raise Differs
        return ending
