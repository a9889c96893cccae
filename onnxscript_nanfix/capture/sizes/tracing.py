"""Capture a model again at other sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from onnxscript_nanfix.capture import eager, programs, steps
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.capture.patching import Session
from onnxscript_nanfix.capture.sizes import recording
from onnxscript_nanfix.capture.sizes.conditions import Condition, Point, merged, variable
from onnxscript_nanfix.capture.sizes.space import Space
from onnxscript_nanfix.capture.values import exploring
from onnxscript_nanfix.capture.values.deciding import Decider, Script
from onnxscript_nanfix.capture.values.exploring import Attempt, Ways


@dataclasses.dataclass(frozen=True)
class Trace:
    """A capture, or one that stopped, with the conditions that it had met until then."""

    conditions: list[Condition]
    # Those of them that say that an axis was captured as static.
    fixed: list[Condition]
    ways: Ways | None = None
    error: BaseException | None = None


def at_least(name: str, size: int) -> Condition:
    return Condition(variable(name) >= size)


def recorded(session: Session) -> list[Condition]:
    """The conditions of a session's program, in the names of its own symbols."""
    assert session.captured is not None
    found = session.recorder.conditions(programs.shape_environment(session.captured))
    return [*found, *recording.of_squeezes(session.captured)]


def space_of(model: torch.nn.Module, session: Session) -> Space:
    """That of the example which a session has captured."""
    example, program = session.example, session.captured
    assert example is not None and program is not None
    specs = example.axis_specs(model, session.dynamic_shapes)
    return Space(example, example.names(model), specs, program, recorded(session))


def capturer(
    model: torch.nn.Module, call: Call, shapes: Any, like: Session, **limits: Any
) -> Callable[[Script], Attempt]:
    """What captures a model on a call whose values it doesn't read, given the first answers."""

    def capture(script: Script) -> Attempt:
        session = Session(
            like.is_dynamic, like.overloads, opset=like.opset, is_strict=like.is_strict
        )
        session.recorder = recording.Recorder(**limits)
        session.decider = Decider(script, like.decider.decisions)
        try:
            with eager.preserving_random_state(), eager.preserving(model):
                steps.capture(model, call, shapes, session)
        except Exception as error:
            return Attempt(session, error)
        return Attempt(session)

    return capture


class Tracer:
    def __init__(self, model: torch.nn.Module, space: Space, first: Session) -> None:
        self._model, self._space, self._first = model, space, first

    def conditions(
        self, sessions: Sequence[Session], point: Point, fixed: Sequence[Condition] = ()
    ) -> list[Condition]:
        """Those of all the ways that values may take."""
        found = []
        for session in sessions:
            assert session.captured is not None
            symbols = programs.axis_symbols(session.captured)
            # To sympy every size is positive, so operators assume as much with no guard.
            filled = [at_least(name, 1) for name in symbols.values()]
            found += self._space.conditions([*recorded(session), *filled], symbols, point)
        return merged([*found, *fixed])

    def at(self, point: Point, fixing: Sequence[Condition] = ()) -> Trace:
        """With the empty axes static, which torch can't follow, and those of some conditions."""
        space = self._space
        tensors = {name for axis, name in space.variables.items() if not space.is_number(axis)}
        sources: dict[str, str | None] = {name: None for name in tensors if point[name] == 0}
        for condition in fixing:
            small = [name for name in condition.names if point[name] < 2]
            sources |= dict.fromkeys(small or condition.names, condition.source)
        fixed = [
            Condition(sympy.Eq(variable(name), point[name]), source, True, point[name] > 1)
            for name, source in sorted(sources.items())
        ]
        call = space.blank_call(point)
        dynamic = [axis for axis, name in space.variables.items() if name not in sources]
        shapes = call.hinted(self._model, dynamic)
        largest = 8 * max(space.start.values()) + 256
        capture = capturer(self._model, call, shapes, self._first, largest_number=largest)
        try:
            ways = exploring.explore(first := capture(()), capture)
        except recording.TooLong:
            return Trace([], [], error=ValueError("it reads a size that is too large to try"))
        if not ways.sessions:
            met = space.conditions(first.session.recorder.conditions(), space.symbols, point)
            return Trace(merged([*met, *fixed]), fixed, error=first.error)
        return Trace(self.conditions(ways.sessions, point, fixed), fixed, ways)
