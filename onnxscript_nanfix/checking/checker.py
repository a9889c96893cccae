"""`check()` and `assert_matches()`."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from onnxscript_nanfix import exporter
from onnxscript_nanfix.checking import diagnosis, eager
from onnxscript_nanfix.checking.candidate import Candidate, OnnxModel
from onnxscript_nanfix.checking.capturing import Programs
from onnxscript_nanfix.checking.inputs import Call, edge_calls
from onnxscript_nanfix.checking.locating import Locator, Verdict
from onnxscript_nanfix.checking.runs import Runs, run_both
from onnxscript_nanfix.comparing.report import Finding, Report, listed
from onnxscript_nanfix.comparing.tolerances import Tolerance
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime


def check(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    onnx_model: OnnxModel | None = None,
    inputs: Iterable[Any] = (),
    provider: str = "CPUExecutionProvider",
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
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
        provider: The execution provider of ONNX Runtime.
        rtol: The relative tolerance of outputs. By default it goes by dtype, and rounding that the
            model magnifies is allowed for. With `rtol` or `atol` given, it is not.
        atol: The absolute tolerance. By default `rtol` times the output's median magnitude.
        seed: Chooses where special values are planted.
        **export_options: For `export()`, such as `dynamic_shapes`, `opset_version` or `exact`.
    """
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise TypeError(f"The model must be a Module or an ExportedProgram, not {type(model)}.")
    example = Call.of("the example", model, args, kwargs)
    further = [Call.of(f"inputs[{position}]", model, each) for position, each in enumerate(inputs)]
    runtime, tolerance = OnnxRuntime(provider), Tolerance(rtol, atol)
    return run_check(model, example, further, onnx_model, runtime, tolerance, seed, export_options)


def run_check(
    model: Any,
    example: Call,
    further: list[Call],
    onnx_model: OnnxModel | None,
    runtime: OnnxRuntime,
    tolerance: Tolerance,
    seed: int,
    export_options: Mapping[str, Any],
    progress: Callable[[str], None] = lambda _: None,
) -> Report:
    """`check()`, with labelled inputs and a report of its progress."""
    module = model
    if isinstance(model, torch.export.ExportedProgram):
        module = model.module()
        if not example.leaves and model.example_inputs is not None:
            example = Call(example.label, tuple(model.example_inputs[0]), model.example_inputs[1])
    if onnx_model is not None and (unused := set(export_options) - {"dynamic_shapes"}):
        raise TypeError(f"{', '.join(sorted(unused))} can't be given with onnx_model.")
    calls = [example, *(call.like(example, model) for call in further)]

    findings: dict[Any, Finding] = {}
    notes, labels, compared = [], collections.defaultdict(list), 0
    with eager.preserving_random_state(), eager.preserving(module):
        if module is model and any(each.training for each in module.modules()):
            notes.append("The model was in training mode, and was checked in eval mode.")
            module.eval()
        progress("exporting" if onnx_model is None else "loading")
        if onnx_model is None:
            with eager.preserving(module):
                onnx_model = example.export(exporter.export, model, **export_options)
        candidate = Candidate(onnx_model, example, example.names(model), runtime)
        for call in calls:
            candidate.feeds(call)  # A misfit is an error, and better raised before the long part.
        if error := candidate.load_error:
            effect = f"With its graph optimizer on, {error} It was checked with it off."
            findings[effect] = _unplaced(effect, _shown(example, candidate))

        def shapes() -> Any:
            given = export_options.get("dynamic_shapes")
            return given or example.dynamic_shapes(model, candidate.dynamic_axes)

        given = getattr(onnx_model, "exported_program", None)
        locator = Locator(
            candidate, Programs(model, example, shapes, candidate.model, given), tolerance
        )
        for call in itertools.chain(calls, edge_calls(example, candidate.names, seed)):
            progress(call.label)
            runs = run_both(module, candidate, call, tolerance)
            verdict = locator.locate(runs) if runs.differences else Verdict()
            for key, finding in _findings(runs, verdict, module, candidate):
                findings.setdefault(key, finding)
            for note in filter(None, (*runs.notes, verdict.excuse)):
                labels[note].append(call.label)
            compared += runs.compared
    notes += [f"{note}: {listed(each)}." for note, each in labels.items()]
    ranked = tuple(sorted(findings.values(), key=_rank))
    return Report(findings=ranked, compared=compared, notes=tuple(notes))


def _shown(call: Call, candidate: Candidate) -> dict[str, Any]:
    leaves = zip(candidate.names, call.copy().leaves, strict=True)
    return {"input": call.label, "inputs": {n: x for n, x in leaves if torch.is_tensor(x)}}


def _unplaced(effect: str, shown: Mapping[str, Any], mismatch: Any = None) -> Finding:
    values: Any = {name: getattr(mismatch, name, None) for name in ("expected", "actual")}
    return Finding(effect=effect, _mismatch=mismatch, **values, **shown)


def _findings(
    runs: Runs, verdict: Verdict, model: torch.nn.Module, candidate: Candidate
) -> Iterator[tuple[Any, Finding]]:
    """Each with a key that is the same for one fault on any input."""
    if runs.failure:
        yield runs.failure, _unplaced(runs.failure, _shown(runs.call, candidate))
    if not (verdict.unplaced or verdict.guilty):
        return
    shown, outputs = _shown(runs.call, candidate), candidate.model.graph.outputs
    position, mismatch = min(runs.differences.items(), key=lambda item: item[1].kind == "value")
    effect = mismatch.describe(f"output {outputs[position].name!r}")
    if verdict.unplaced:
        effect = f"{effect}. The fault can't be placed: {verdict.unplaced}."
        yield (position, mismatch.kind), _unplaced(effect, shown, mismatch)
    for suspect in verdict.guilty:
        finding = diagnosis.diagnose(
            suspect, candidate, lambda: eager.run(model, runs.call, 0), effect=effect, **shown
        )
        yield (finding.op, finding.source or finding.module), finding


def _rank(finding: Finding) -> tuple[bool, ...]:
    """Placed faults first, then those on finite inputs, then those that are more than a value."""
    needs_special_input = any(not x.isfinite().all() for x in finding.inputs.values())
    is_a_value = getattr(finding._mismatch, "kind", None) == "value"
    return finding.op is None, needs_special_input, is_a_value


def assert_matches(
    model: torch.nn.Module | torch.export.ExportedProgram, args: Any = (), **options: Any
) -> None:
    """Raise AssertionError with the report's text unless `check()` finds the export faithful."""
    __tracebackhide__ = True
    report = check(model, args, **options)
    if not report.ok:
        raise AssertionError(str(report))
