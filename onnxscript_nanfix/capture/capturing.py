"""One program of a model, with the conditions under which it holds."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.onnx import _flags

from onnxscript_nanfix._upstream import unsupported
from onnxscript_nanfix.capture import (
    assignments,
    containing,
    eager,
    frames,
    gradients,
    hints,
    numbers,
    patches,
    programs,
    ranks,
    state,
    tracing,
)
from onnxscript_nanfix.capture.conditions import (
    Condition,
    Kind,
    Script,
    decisions,
    names_in,
    value_at,
    variable,
)
from onnxscript_nanfix.capture.deciding import Decider
from onnxscript_nanfix.capture.inputs import Axis, Call
from onnxscript_nanfix.capture.patching import LOCK, patched, quietly
from onnxscript_nanfix.capture.recording import Converts, Recorder, TooLong


@dataclasses.dataclass(frozen=True, eq=False)
class Capture:
    program: ExportedProgram
    call: Call
    # In the order in which they arose, and in these names for the axes that were to be dynamic.
    conditions: tuple[Condition, ...]
    symbols: Mapping[Axis, str]
    # None if Dynamo or the user made the program, or if some of the model's work was not seen.
    trace: tracing.Trace | None = None
    # The state that the model changes and the program can't.
    uncarried: tuple[str, ...] = ()
    is_strict: bool = False
    is_given: bool = False
    # The user's functions, with the builtins that had to be replaced in each.
    converted: Mapping[Any, frozenset[str]] = dataclasses.field(default_factory=dict)
    converts: bool = True
    is_grad_enabled: bool = dataclasses.field(default_factory=torch.is_grad_enabled)


@dataclasses.dataclass(frozen=True)
class Choices:
    # What the user says of each dynamic axis.
    specs: Mapping[Axis, Any]
    # Those of them that are to be captured at their size.
    static: Collection[Axis] = ()
    script: Script = ()
    # The capture of the example, unless this is it. Only the example has values.
    example: Capture | None = None
    # Whether `squeeze` has our translation, which a rule for its rank relies on.
    translates_squeeze: bool = True
    # Whether Dynamo, or `int`, `float` and `list`, may leave a number open, as `len` does.
    converts: bool = True


@dataclasses.dataclass(eq=False)
class Stopped(Exception):
    """A capture has failed. It had met these conditions."""

    error: BaseException
    conditions: tuple[Condition, ...]
    symbols: Mapping[Axis, str]
    # The axes in what an operator required in vain, if a broadcast may have been meant.
    suspects: Collection[Axis] = ()
    is_unmet: bool = False
    is_in_operator: bool = False


def capture(model: torch.nn.Module, call: Call, choices: Choices) -> Capture:
    """The model is left as it was. Raises `Stopped`."""
    # torch takes every dynamic axis for one that is not empty.
    empty = (axis for axis in choices.specs if call.size(axis) == 0 and not call.is_number(axis))
    choices = dataclasses.replace(choices, static={*choices.static, *empty})
    capturer = _Capturer(model, call, choices)
    if choices.example is not None and choices.example.is_strict:
        return capturer.persistently(is_strict=True)
    try:
        found = capturer.persistently(is_strict=False)
    except Stopped as stop:
        if choices.example is not None or isinstance(stop.error, assignments.ChangingShape):
            raise
        with contextlib.suppress(Stopped), quietly():
            if opens_numbers(capturer.converted):
                return capture(model, call, dataclasses.replace(choices, converts=False))
            return capturer.persistently(is_strict=True)
        raise
    if choices.example is None and choices.converts and (count := _numbers_read(found, choices)):
        # Dynamo keeps `math.sqrt(n)` open.
        with contextlib.suppress(Stopped), quietly():
            other = capturer.persistently(is_strict=True)
            keeps_state = state.written(other.program) >= state.written(found.program)
            if keeps_state and _numbers_read(other, choices) < count:
                return dataclasses.replace(other, uncarried=found.uncarried)
    return found


def opens_numbers(converted: Mapping[Any, frozenset[str]]) -> bool:
    """Code may well rely on `int`, `float` and `list` to give what they always give."""
    return any(
        numbers.with_open_forms(f.__code__, names - {"len"}) != f.__code__
        for f, names in converted.items()
    )


def _numbers_read(found: Capture, choices: Choices) -> int:
    """Of the values in inputs, and of the axes that the user doesn't leave to torch."""
    demanded = {found.symbols.get(axis) for axis in hints.demanded(choices.specs)}
    read = [each for each in found.conditions if each.is_number]
    of_values = [each for each in decisions(read) if each.weights is None]
    return len(of_values) + len(demanded & {name for each in read for name in each.names})


class _Capturer:
    def __init__(self, model: torch.nn.Module, call: Call, choices: Choices) -> None:
        self._model, self._call, self._choices = model, call, choices
        self.converted = dict(choices.example.converted if choices.example else {})
        self._specs, self._is_below_autograd = choices.specs, False

    def persistently(self, *, is_strict: bool) -> Capture:
        """If the most general capture fails, torch gets to know more. The first error is raised."""
        static = set(self._choices.static)
        try:
            return self._repeatedly(static, is_strict, tells=is_strict)
        except Stopped as stop:
            has_secrets = any(each.kind is Kind.BRANCH for each in stop.conditions)
            if stop.is_unmet:
                more = [static | set(stop.suspects)] if stop.suspects else []
            elif frames.is_refusal(stop.error):
                more = []
            else:
                ones = {axis for axis in self._specs if self._call.size(axis) == 1} - static
                more = [static] if has_secrets else []
                more += [static | ones] if ones else []
            for axes in more:
                with contextlib.suppress(Stopped), quietly():
                    return self._repeatedly(axes, is_strict, tells=True)
            raise

    def _repeatedly(self, static: Collection[Axis], is_strict: bool, *, tells: bool) -> Capture:
        while True:
            try:
                return self._once(static, is_strict, tells)
            except Converts as found:
                self.converted |= found.functions
            except gradients.NeedsToGoBelow:
                self._is_below_autograd = True

    def _once(self, static: Collection[Axis], is_strict: bool, tells: bool) -> Capture:
        model, call, choices, example = (
            self._model,
            self._call,
            self._choices,
            self._choices.example,
        )
        specs = {axis: spec for axis, spec in self._specs.items() if axis not in static}
        earlier = decisions(example.conditions) if example else None
        decider = Decider(model, call, choices.script, earlier)
        converts = (example or choices).converts
        builtins = numbers.NAMES if converts else frozenset(["len"])
        recorder = Recorder(
            None if is_strict else decider,
            tells=tells,
            largest_number=self._largest_number(),
            builtins=frozenset() if is_strict else builtins,
            converted=self.converted,
        )
        tracer = tracing.Tracer(
            model, recorder, hints.ties(specs, call), is_below_autograd=self._is_below_autograd
        )
        lists = [
            patches.for_operators(is_dynamic=bool(specs), squeeze=choices.translates_squeeze),
            patches.as_the_model_sees_an_export(),
            patches.for_arguments(),
            patches.for_questions(recorder),
            patches.for_guards(recorder),
            patches.without_effects(is_taken=example is None),
        ]
        assigned: list[str] = []
        changes: list[str] = []
        if is_strict:
            assigned, changes = eager.changes(model, example.call if example else call)
            lists.append(patches.for_dynamo())
            recorder.is_in_model = recorder.is_strict = True
        else:
            lists.append(patches.for_tracing(tracer.on_module, tracer.on_function))
            lists.append(patches.for_conversions(self.converted))
            lists += [patches.for_gradients()] if self._is_below_autograd else []
        shapes = call.dynamic_shapes(model, hints.for_torch(specs, call)) if specs else None
        names, fixed = self._as_static(static)
        with (
            LOCK,
            containing.preserving_random_state(),
            eager.preserving(model) as snapshot,
            assignments.under_dynamo(model, assigned),
            decider,
            patched(*lists),
        ):
            try:
                program = _exported(model, call, shapes, is_strict)
            except (Exception, SystemExit, TooLong) as error:
                if tracer.has_transforms and not self._is_below_autograd:
                    raise gradients.NeedsToGoBelow from error
                known = dict(example.symbols) if example and is_strict else tracer.symbols
                met, is_unmet = (*fixed, *recorder.conditions), recorder.unmet is not None
                suspects = self._suspects(recorder, known)
                raise Stopped(
                    error, met, known | names, suspects, is_unmet, error is tracer.failure
                ) from error
        if not is_strict and not tracer.is_called:
            raise unsupported("the wrapper through which torch.export calls a model")
        changes += state.detach_constants(program, snapshot.tensors)
        return Capture(
            program,
            call,
            (*fixed, *recorder.conditions, *ranks.of_squeezes(program)),
            (programs.axis_symbols(program) if is_strict else tracer.symbols) | names,
            tracer.trace,
            (*changes, *tracer.changes),
            is_strict,
            converted={} if is_strict else dict(self.converted),
            converts=converts,
        )

    def _largest_number(self) -> float:
        example = self._choices.example
        if example is None:
            return 2**63
        return 8 * max(map(example.call.size, self._specs), default=0) + 256

    def _as_static(self, axes: Collection[Axis]) -> tuple[dict[Axis, str], list[Condition]]:
        """A name for each of these axes, and the condition that it has its size."""
        names = {axis: f"axis_{axis[0]}_{axis[1]}" for axis in sorted(axes)}
        sizes = {name: self._call.size(axis) for axis, name in names.items()}
        return names, [
            Condition(sympy.Eq(variable(name), size), None, Kind.FIXED, is_number=size > 1)
            for name, size in sizes.items()
        ]

    @staticmethod
    def _suspects(recorder: Recorder, symbols: Mapping[Axis, str]) -> list[Axis]:
        """torch takes a dynamic size for one above 1. The axes behind one that isn't."""
        if recorder.unmet is None or not recorder.has_sizes(recorder.unmet):
            return []
        sizes, names = recorder.sizes, set[str]()
        for relation in recorder.unmet.atoms(sympy.core.relational.Relational):
            for side in (each for each in relation.args if value_at(each, sizes) in (0, 1)):
                names |= {name for name in names_in(side) if sizes[name] == 1} or names_in(side)
        return [axis for axis, name in symbols.items() if name in names]


def _exported(model: torch.nn.Module, call: Call, shapes: Any, is_strict: bool) -> ExportedProgram:
    defers = _flags.PREFER_DEFERRED_RUNTIME_ASSERTS_OVER_GUARDS
    return torch.export.export(
        model,
        call.args,
        call.kwargs,
        dynamic_shapes=shapes,
        strict=is_strict,
        prefer_deferred_runtime_asserts_over_guards=defers,
    )
