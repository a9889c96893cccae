"""`check()` and `assert_matches()`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from onnxscript_nanfix.capture import arguments, caches, containing, devices, eager, vision
from onnxscript_nanfix.capture.inputs import Axis, Call
from onnxscript_nanfix.checking import axes, edges, findings, ignoring, state, tokens
from onnxscript_nanfix.checking.branches import PathLocator
from onnxscript_nanfix.checking.candidate import Candidate, OnnxModel
from onnxscript_nanfix.checking.capturing import Programs
from onnxscript_nanfix.checking.caution import Screen
from onnxscript_nanfix.checking.foreign import ForeignLocator
from onnxscript_nanfix.checking.resizing import Bounds, Resizer
from onnxscript_nanfix.checking.runs import run_both
from onnxscript_nanfix.checking.sides import Sides
from onnxscript_nanfix.checking.tally import Tally
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.report import Report, listed
from onnxscript_nanfix.comparing.sides import with_probabilities
from onnxscript_nanfix.exporting import exporter
from onnxscript_nanfix.passes.ranges import ASSUME_FINITE
from onnxscript_nanfix.passes.size_checks import OF_VALUES, size_checks
from onnxscript_nanfix.runtimes import Runner, Runtime
from onnxscript_nanfix.runtimes.registry import get_runtime


@dataclasses.dataclass(frozen=True)
class Settings:
    runtime: Runtime
    tolerance: Tolerance
    seed: int
    ignore: Sequence[str]
    progress: Callable[[str], None] = lambda _: None


def check(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    onnx_model: OnnxModel | None = None,
    inputs: Iterable[Any] = (),
    runtime: str | Runner = "onnxruntime",
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    ignore: str | Iterable[str] = (),
    **export_options: Any,
) -> Report:
    """Compare an export with eager on the example and on edge inputs derived from it.

    The model is checked in eval mode. It, the inputs and the random state are left as they were.

    Args:
        model: The model, or a program from `torch.export`.
        args: The example's positional arguments, as for `torch.onnx.export`.
        kwargs: The example's keyword arguments.
        onnx_model: The export to check: an `ONNXProgram`, a `ModelProto` or a path. By default,
            that of `export(model, args, **export_options)`.
        inputs: Further inputs, each a tensor, a tuple of arguments or a dict of keywords. A dict
            at the end of a tuple holds keywords.
        runtime: What runs the export: "onnxruntime", "strict", "onnxruntime-web", "webgpu",
            "openvino", "tvm", "tract", a provider of ONNX Runtime, or a function
            `(model, feeds) -> outputs`.
        rtol: The relative tolerance of outputs. By default it goes by dtype, and rounding that the
            model magnifies is allowed for. With `rtol` or `atol` given, it is not.
        atol: The absolute tolerance. By default `rtol` times the output's median magnitude.
        seed: Chooses where special values are planted.
        ignore: Fixes and operators whose findings are accepted, and kinds of edge input to leave
            out: "zeros", "magnitudes", "nan", "inf", "padding", "tokens" and "shapes". With
            "refusals", the file may raise its own check where eager answers. The report lists them.
        **export_options: For `export()`, such as `dynamic_shapes`, `opset_version` or `exact`.
    """
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise TypeError(f"The model must be a Module or an ExportedProgram, not {type(model)}.")
    example = Call.of("the example", model, args, kwargs)
    further = [Call.of(f"inputs[{position}]", model, each) for position, each in enumerate(inputs)]
    settings = Settings(get_runtime(runtime), Tolerance(rtol, atol), seed, ignoring.names(ignore))
    return run_check(model, example, further, onnx_model, settings, export_options)


def _on_the_cpu_if_possible(
    model: Any, example: Call, further: list[Call]
) -> tuple[Any, Call, list[Call]]:
    calls = [example, *further]
    caches.register(model)
    if moved := devices.on_the_cpu(model, [(call.args, call.kwargs) for call in calls]):
        copy, given = moved
        first, *others = (Call(call.label, *each) for call, each in zip(calls, given, strict=True))
        with containing.preserving_random_state():
            if eager.accepts(copy, first):
                return copy, first, others
    return model, example, further


def run_check(
    model: Any,
    example: Call,
    further: list[Call],
    onnx_model: OnnxModel | None,
    settings: Settings,
    options: Mapping[str, Any],
) -> Report:
    """`check()`, with labelled inputs."""
    model, example, further = _on_the_cpu_if_possible(model, example, further)
    module, tally = model, Tally(settings.ignore)
    if isinstance(model, torch.export.ExportedProgram):
        module = model.module()
        if not example.leaves and model.example_inputs is not None:
            example = Call(example.label, tuple(model.example_inputs[0]), model.example_inputs[1])
    if onnx_model is not None and (unused := set(options) - {"dynamic_shapes"}):
        raise TypeError(f"{', '.join(sorted(unused))} can't be given with onnx_model.")
    example, options = arguments.prepared(model, example, options)
    given = [
        example,
        *(arguments.with_caches(model, call).like(example, model) for call in further),
    ]

    tally.not_examined += settings.runtime.not_examined()
    with (
        containing.preserving_random_state(),
        eager.preserving(module),
        contextlib.ExitStack() as stack,
    ):
        if module is model and any(each.training for each in module.modules()):
            tally.notes.append("The model was in training mode, and was checked in eval mode.")
            module.eval()
        stack.enter_context(vision.with_scales_of_the_example(module, example))
        settings.progress("exporting" if onnx_model is None else "loading")
        if onnx_model is None:
            onnx_model = example.export(exporter.export, model, **options)
        buffers = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        candidate = Candidate(onnx_model, example, example.names(model), settings.runtime, buffers)
        for call in given:
            candidate.feeds(call)  # A misfit is an error, and better raised before the long part.
        tolerance = with_probabilities(settings.tolerance, candidate.model)
        asked = axes.asked(module, example, candidate, options, onnx_model)
        program = getattr(onnx_model, "exported_program", None)
        bounds = axes.bounds(asked, program if module is model else model)
        vocabularies = tokens.vocabularies(module, example)
        _survey(candidate, example, asked, tally)
        if names := edges.unvaried(example, candidate, vocabularies):
            tally.not_examined.append(
                f"Other values of {listed(names, 8, ',')}: "
                "only floats, masks and tokens are varied."
            )

        def shapes() -> Any:
            return options.get("dynamic_shapes") or example.hinted(model, candidate.dynamic_axes)

        programs = Programs(model, example, shapes, candidate.model, program)
        specs = {axis: asked.get(axis) or dim.value for axis, dim in candidate.dynamic_axes.items()}
        sides = Sides(model, example, specs, candidate.labels)
        locator = PathLocator(candidate, programs, sides, tolerance)

        def export() -> Any:
            return example.export(exporter.export, model, dynamic_shapes=shapes())

        foreign = ForeignLocator(candidate, module, example, export, tolerance)
        resizer, screen = Resizer(example, candidate), Screen(module, example)
        resized = resizer.calls(bounds, screen.accepts)
        derived: Iterable[Call] = itertools.chain(
            edges.filling_calls(module, example, candidate),
            edges.edge_calls(example, candidate, vocabularies, settings.seed),
            _distinct(resized, filter(resizer.keeps_ties, sides.calls(screen.accepts))),
        )
        for name in resizer.tied_masks:
            tally.not_examined.append(
                f"Sizes at which {name!r} isn't as long as the cache and the new tokens together."
            )
        if ASSUME_FINITE in candidate.model.metadata_props:
            derived = filter(edges.is_finite, derived)
            tally.not_examined.append(
                "NaN and infinities: none was planted, since the ONNX model has assume_finite."
            )
        for call in itertools.chain(given, itertools.filterfalse(tally.ignores, derived)):
            settings.progress(call.label)
            if call.kind in ("shapes", "padding") and (objection := screen.objection(call)):
                tally.skip(call, f"Skipped, since eager rejects it ({objection})")
                continue
            runs = run_both(module, candidate, call, tolerance)
            verdict = locator.locate(runs)
            if runs.refusal and not call.is_extreme and axes.is_within(call, bounds):
                refusal = findings.of_refusal(runs, candidate)
                tally.findings.setdefault((refusal.op, refusal.source or runs.refusal), refusal)
            if runs.skipped:
                tally.skip(call, runs.skipped)
            elif verdict.overflow and call.kind == "magnitudes":
                # We scaled it, maybe beyond what the model is meant for.
                tally.skip(
                    call, f"Skipped, since eager overflows on it, in {verdict.overflow.target}"
                )
            else:
                tally.count(call, candidate.labels, runs.expected, (*runs.notes, verdict.excuse))
                for key, finding in findings.of(runs, verdict, module, candidate, foreign):
                    tally.findings.setdefault(key, finding)
                if call is example and not (runs.failure or runs.differences):
                    state.check_later_calls(module, candidate, runs, tolerance, tally)
        tally.not_examined += [*_beyond_the_bounds(candidate, bounds, tally), *sides.not_examined]
    return tally.report(str(settings.runtime), candidate.output_names)


def _distinct(*groups: Iterable[Call]) -> Iterator[Call]:
    seen = set()
    for call in itertools.chain(*groups):
        if call.label not in seen:
            seen.add(call.label)
            yield call


def _beyond_the_bounds(
    candidate: Candidate, bounds: Mapping[Axis, Bounds], tally: Tally
) -> Iterator[str]:
    """A bound that only the capture has set is a condition, and its other side may be tried."""
    is_open = "" if size_checks(candidate.model) else " The ONNX model doesn't refuse other sizes."
    names = collections.defaultdict(list)
    for (position, axis), ends in bounds.items():
        is_kept = all(n < 2 or ends.low <= n <= ends.high for n in tally.sizes[position, axis])
        is_bounded = ends.low > 2 or ends.high < math.inf
        if (position, axis) in candidate.dynamic_axes and is_bounded and is_kept:
            names[axis, ends].append(repr(candidate.labels[position]))
    for (axis, ends), alike in names.items():
        yield (
            f"Axis {axis} of {listed(alike, 3, ',')} outside {ends.low:g} to {ends.high:g}, "
            f"its bounds at export.{is_open}"
        )


def _survey(candidate: Candidate, example: Call, asked: Mapping[Axis, Any], tally: Tally) -> None:
    """What is known before any input has run."""
    effects = []
    if error := candidate.load_error:
        effects.append(f"With its graph optimizer on, {error} It was checked with it off.")
    for (position, axis), spec in asked.items():
        if (position, axis) not in candidate.dynamic_axes:
            name, size = candidate.labels[position], example.leaves[position].shape[axis]
            text = f"Axis {axis} of {name!r} was asked to be dynamic, and came out fixed at {size}."
            (tally.notes if axes.may_be_fixed(spec) else effects).append(text)
    tally.findings |= {effect: findings.plain(effect, example, candidate) for effect in effects}
    for text in size_checks(candidate.model).values():
        inputs = f"V{text[1:]}" if text.startswith(OF_VALUES) else f"Sizes where {text}"
        tally.not_examined.append(f"{inputs}: the ONNX model is built to raise there.")
    if not candidate.dynamic_axes:
        tally.not_examined.append("Other shapes: the ONNX model has no dynamic axis.")


def assert_matches(
    model: torch.nn.Module | torch.export.ExportedProgram, args: Any = (), **options: Any
) -> None:
    """Raise AssertionError with the report's text unless `check()` finds the export faithful."""
    __tracebackhide__ = True
    report = check(model, args, **options)
    if not report.ok:
        raise AssertionError(str(report))
