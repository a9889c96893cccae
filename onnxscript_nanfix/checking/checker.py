"""`check()` and `assert_matches()`."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.checking import diagnosis, eager, runtime
from onnxscript_nanfix.checking.comparison import Mismatch, Tolerance, compare_all
from onnxscript_nanfix.checking.inputs import Call, edge_calls
from onnxscript_nanfix.checking.locating import Locator
from onnxscript_nanfix.checking.report import Finding, Report
from onnxscript_nanfix.checking.subject import OnnxModel, Subject, Unplaceable

_LABELS_IN_A_NOTE = 3


class _Checker:
    def __init__(self, model: torch.nn.Module, subject: Subject, tolerance: Tolerance) -> None:
        self._model, self._subject, self._tolerance = model, subject, tolerance
        self._locator = Locator(subject, tolerance)
        self._findings: dict[Any, Finding] = {}
        self._notes: dict[str, list[str]] = collections.defaultdict(list)
        self._compared = 0
        if subject.load_error:
            effect = (
                f"With its graph optimizer on, {subject.load_error} It was checked with it off."
            )
            self._add_unplaced(subject.example, effect)

    def _eager(self, call: Call) -> list[np.ndarray]:
        return eager.run(self._model, call, len(self._subject.model.graph.outputs))

    def compare(self, call: Call) -> None:
        feeds = self._subject.feeds(call)
        try:
            expected = self._eager(call)
        except Exception as error:
            self._notes[f"Skipped, since eager rejects it ({first_line(error)})"].append(call.label)
            return
        try:
            actual = self._subject.session.run(feeds)
        except Exception as error:
            self._compared += 1
            self._add_unplaced(call, f"ONNX Runtime fails where eager doesn't: {first_line(error)}")
            return

        if len(actual) != len(expected):
            self._compared += 1
            self._add_unplaced(call, f"ONNX has {len(actual)} outputs, eager has {len(expected)}")
        elif any(each.size for each in (*expected, *actual)):
            self._compare_outputs(call, actual, expected)

    def _compare_outputs(
        self, call: Call, actual: list[np.ndarray], expected: list[np.ndarray]
    ) -> None:
        wrong = compare_all(actual, expected, self._tolerance)
        if wrong and (random := self._random_outputs(call, expected)):
            self._notes[f"Outputs {random} are random in eager, and not compared"].append(
                call.label
            )
            if len(random) == len(expected):
                return
            actual = [expected[i] if i in random else each for i, each in enumerate(actual)]
            wrong = {i: mismatch for i, mismatch in wrong.items() if i not in random}
        self._compared += 1
        if wrong:
            self._explain(call, actual, expected, wrong)
        elif any(np.isnan(each).any() for each in expected):
            self._notes["Eager gives NaN too, so it is the model's own NaN"].append(call.label)

    def _random_outputs(self, call: Call, expected: list[np.ndarray]) -> list[int]:
        return list(compare_all(self._eager(call), expected, self._tolerance))

    def _explain(
        self,
        call: Call,
        actual: list[np.ndarray],
        expected: list[np.ndarray],
        wrong: dict[int, Mismatch],
    ) -> None:
        position, mismatch = min(wrong.items(), key=lambda item: item[1].kind == "value")
        effect = _describe(str(self._subject.model.graph.outputs[position].name), mismatch)
        try:
            suspects = self._locator.locate(call, actual, expected)
        except Unplaceable as reason:
            suspects = None
            if not self._locator.is_rounding(call, actual, expected):
                effect = f"{effect}. The fault can't be placed: {reason}."
                self._add_unplaced(call, effect, mismatch, key=(position, mismatch.kind))
                return
        if suspects is None:
            self._notes["The outputs differ, but by rounding that the model magnifies"].append(
                call.label
            )
        for suspect in suspects or ():
            finding = diagnosis.diagnose(
                suspect,
                self._subject,
                lambda: self._eager(call),
                effect=effect,
                **self._shown(call),
            )
            self._findings.setdefault((finding.op, finding.source or finding.module), finding)

    def _shown(self, call: Call) -> dict[str, Any]:
        leaves = zip(self._subject.names, call.copy().leaves, strict=True)
        return {"input": call.label, "inputs": {n: x for n, x in leaves if torch.is_tensor(x)}}

    def _add_unplaced(
        self, call: Call, effect: str, mismatch: Mismatch | None = None, key: Any = None
    ) -> None:
        values: Any = {name: getattr(mismatch, name, None) for name in ("expected", "actual")}
        finding = Finding(effect=effect, _mismatch=mismatch, **values, **self._shown(call))
        self._findings.setdefault(key or effect, finding)

    def report(self, notes: Iterable[str]) -> Report:
        def listed(labels: list[str]) -> str:
            more = len(labels) - _LABELS_IN_A_NOTE
            return "; ".join(labels[:_LABELS_IN_A_NOTE]) + (
                f"; and {more} more" if more > 0 else ""
            )

        return Report(
            findings=tuple(sorted(self._findings.values(), key=_rank)),
            compared=self._compared,
            notes=(*notes, *(f"{note}: {listed(labels)}." for note, labels in self._notes.items())),
        )


def _rank(finding: Finding) -> tuple[bool, ...]:
    """Placed faults first, then those on finite inputs, then those that are more than a value."""
    needs_special_input = any(not x.isfinite().all() for x in finding.inputs.values())
    return (
        finding.op is None,
        needs_special_input,
        getattr(finding._mismatch, "kind", None) == "value",
    )


def _describe(output: str, mismatch: Mismatch) -> str:
    if mismatch.kind in ("dtype", "shape"):
        return f"output {output!r} has {mismatch.kind} {mismatch.actual}, not {mismatch.expected}"
    return (
        f"output {output!r} differs in {mismatch.count} of its elements: at {list(mismatch.index)} "
        f"it is {mismatch.actual:.8g}, not {mismatch.expected:.8g}"
    )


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
    tolerance = Tolerance(rtol, atol)
    return run_check(model, example, further, onnx_model, provider, tolerance, seed, export_options)


def run_check(
    model: Any,
    example: Call,
    further: list[Call],
    onnx_model: OnnxModel | None,
    provider: str,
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
    if any(limit is not None and not limit >= 0 for limit in (tolerance.rtol, tolerance.atol)):
        raise ValueError("rtol and atol must be 0 or more.")
    runtime.require_provider(provider)
    further = [call.like(example, model) for call in further]

    notes = []
    with eager.preserving_random_state(), eager.preserving(module):
        if module is model and any(each.training for each in module.modules()):
            notes.append("The model was in training mode, and was checked in eval mode.")
            module.eval()
        progress("exporting" if onnx_model is None else "loading")
        with eager.preserving(module):
            subject = Subject(model, example, onnx_model, provider, export_options)
        for call in (example, *further):
            subject.feeds(call)  # A misfit is an error, and better raised before the long part.
        checker = _Checker(module, subject, tolerance)
        for call in itertools.chain([example], further, edge_calls(example, subject.names, seed)):
            progress(call.label)
            checker.compare(call)
    return checker.report(notes)


def assert_matches(
    model: torch.nn.Module | torch.export.ExportedProgram, args: Any = (), **options: Any
) -> None:
    """Raise AssertionError with the report's text unless `check()` finds the export faithful."""
    __tracebackhide__ = True
    report = check(model, args, **options)
    if not report.ok:
        raise AssertionError(str(report))
