"""Run one input in eager and in ONNX."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.capture import eager, eager_kernels
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.checking import unspecified
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.comparing.comparer import Mismatch, Tolerance, compare_all
from onnxscript_nanfix.passes import size_checks
from onnxscript_nanfix.runtimes import hanging


@dataclasses.dataclass(frozen=True)
class Runs:
    call: Call
    # Why the input was not compared, if it wasn't.
    skipped: str | None = None
    expected: list[np.ndarray] = dataclasses.field(default_factory=list)
    actual: list[np.ndarray] = dataclasses.field(default_factory=list)
    # The outputs that differ, by position.
    differences: dict[int, Mismatch] = dataclasses.field(default_factory=dict)
    # What went wrong in ONNX, if it gave no outputs to compare.
    failure: str | None = None
    notes: tuple[str, ...] = ()
    # The check at which the file raises, though eager answers.
    refusal: str | None = None


def _without_unspecified(
    model: torch.nn.Module,
    call: Call,
    actual: list[np.ndarray],
    expected: list[np.ndarray],
    tolerance: Tolerance,
) -> list[np.ndarray]:
    """The outputs, with eager's usual answer wherever they have that of its plain kernels."""
    try:
        with eager_kernels.plain():
            plain = eager.run(model, call, len(expected))
    except Exception:
        return actual
    return [
        unspecified.as_usual(a, e, p, tolerance.allowed(p))
        for a, e, p in zip(actual, expected, plain, strict=True)
    ]


def _refused(call: Call, text: str) -> Runs:
    return Runs(call, f"Skipped, since the ONNX model is built to raise {text}", refusal=text)


def run_both(
    model: torch.nn.Module, candidate: Candidate, call: Call, tolerance: Tolerance
) -> Runs:
    feeds, count = candidate.feeds(call), candidate.output_count
    try:
        expected = eager.run(model, call, count)
    except Exception as error:
        return Runs(call, f"Skipped, since eager rejects it ({first_line(error)})")
    if refused := size_checks.refusal(candidate.model, feeds):
        return _refused(call, f"where {refused}")

    def refused_values() -> Runs | None:
        text = size_checks.refused_values(candidate.model, feeds, candidate.plain_runtime)
        return _refused(call, f"on {text}") if text else None

    try:
        actual = candidate.run(feeds)
    except Exception as error:
        if stop := hanging.stop_of(error):
            return Runs(call, None, expected, failure=stop.text)
        if skipped := refused_values():
            return skipped
        if call.is_extreme:
            return Runs(
                call, "Skipped, since the runtime refuses an axis that is empty or may be tied"
            )
        return Runs(
            call,
            None,
            expected,
            failure=f"The runtime fails where eager doesn't: {first_line(error)}",
        )
    if len(actual) != len(expected):
        return Runs(call, failure=f"ONNX has {len(actual)} outputs, eager has {len(expected)}")
    notes = []
    differences = compare_all(actual, expected, tolerance)
    # A runtime that can't raise gives NaN.
    if differences and (skipped := refused_values()):
        return skipped
    if differences and (
        random := list(compare_all(eager.run(model, call, count), expected, tolerance))
    ):
        notes.append(f"Outputs {random} are random in eager, and not compared")
        if len(random) == len(expected):
            return Runs(call, notes[0])
        actual = [expected[i] if i in random else each for i, each in enumerate(actual)]
        differences = {i: mismatch for i, mismatch in differences.items() if i not in random}
    if differences:
        actual, before = _without_unspecified(model, call, actual, expected, tolerance), differences
        if (differences := compare_all(actual, expected, tolerance)).keys() != before.keys():
            notes.append(
                "Unspecified: eager's answer varies with its kernel, and ONNX has one of them"
            )
    if not (differences or notes) and any(np.isnan(each).any() for each in expected):
        notes.append("Eager gives NaN too, so it is the model's own NaN")
    return Runs(call, None, expected, actual, differences, notes=tuple(notes))
