"""Capture a model again at other sizes."""

from __future__ import annotations

import dataclasses
import dis
from collections.abc import Sequence

import sympy
import torch

from onnxscript_nanfix._errors import root_cause
from onnxscript_nanfix.capture import eager, programs, steps
from onnxscript_nanfix.capture.patching import Session
from onnxscript_nanfix.capture.sizes import recording
from onnxscript_nanfix.capture.sizes.conditions import Condition, Point, merged, variable
from onnxscript_nanfix.capture.sizes.space import Space


@dataclasses.dataclass(frozen=True)
class Trace:
    """A capture, or one that stopped, with the conditions that it had met until then."""

    conditions: list[Condition]
    # Those of them that say that an axis was captured as static.
    fixed: list[Condition]
    session: Session | None = None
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


def is_refusal(error: BaseException) -> bool:
    """Whether a capture stopped at a `raise`, an `assert` or a check that eager has too."""
    last = root_cause(error).__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    code = last.tb_frame.f_code
    is_raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_models = not recording.is_in_library(last.tb_frame)
    return is_raised and (is_models or code.co_name == "_check_with")


class Tracer:
    def __init__(self, model: torch.nn.Module, space: Space, first: Session) -> None:
        self._model, self._space, self._first = model, space, first

    def conditions(
        self, session: Session, point: Point, fixed: Sequence[Condition] = ()
    ) -> list[Condition]:
        assert session.captured is not None
        symbols = programs.axis_symbols(session.captured)
        # To sympy every size is positive, so operators assume as much with no guard.
        filled = [at_least(name, 1) for name in symbols.values()]
        found = self._space.conditions([*recorded(session), *filled], symbols, point)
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
        shapes = call.dynamic_shapes(self._model, dynamic, torch.export.Dim.AUTO)
        recorder = recording.Recorder(largest_number=8 * max(space.start.values()) + 256)
        first = self._first
        session = Session(
            True, first.overloads, opset=first.opset, recorder=recorder, is_strict=first.is_strict
        )
        try:
            with eager.preserving_random_state(), eager.preserving(self._model):
                steps.capture(self._model, call, shapes, session)
        except recording.TooLong:
            return Trace([], [], error=ValueError("it reads a size that is too large to try"))
        except Exception as error:
            met = space.conditions(recorder.conditions(), space.symbols, point)
            return Trace(merged([*met, *fixed]), fixed, error=error)
        return Trace(self.conditions(session, point, fixed), fixed, session)
