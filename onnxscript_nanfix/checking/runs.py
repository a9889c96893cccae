"""Run one input in eager and in ONNX."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.checking import eager
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.inputs import Call
from onnxscript_nanfix.comparing.equality import Mismatch, compare_all
from onnxscript_nanfix.comparing.tolerances import Tolerance


@dataclasses.dataclass(frozen=True)
class Runs:
    call: Call
    # Whether the input counts as compared.
    compared: bool = True
    expected: list[np.ndarray] = dataclasses.field(default_factory=list)
    actual: list[np.ndarray] = dataclasses.field(default_factory=list)
    # The outputs that differ, by position.
    differences: dict[int, Mismatch] = dataclasses.field(default_factory=dict)
    # What went wrong in ONNX, if it gave no outputs to compare.
    failure: str | None = None
    notes: tuple[str, ...] = ()


def run_both(
    model: torch.nn.Module, candidate: Candidate, call: Call, tolerance: Tolerance
) -> Runs:
    feeds, count = candidate.feeds(call), len(candidate.model.graph.outputs)
    try:
        expected = eager.run(model, call, count)
    except Exception as error:
        return Runs(call, False, notes=(f"Skipped, since eager rejects it ({first_line(error)})",))
    try:
        actual = candidate.run(feeds)
    except Exception as error:
        return Runs(call, failure=f"ONNX Runtime fails where eager doesn't: {first_line(error)}")
    if len(actual) != len(expected):
        return Runs(call, failure=f"ONNX has {len(actual)} outputs, eager has {len(expected)}")

    notes, random = [], []
    if differences := compare_all(actual, expected, tolerance):
        random = list(compare_all(eager.run(model, call, count), expected, tolerance))
    if random:
        notes.append(f"Outputs {random} are random in eager, and not compared")
        actual = [expected[i] if i in random else each for i, each in enumerate(actual)]
        differences = {i: mismatch for i, mismatch in differences.items() if i not in random}
    compared = len(random) < len(expected) and any(each.size for each in (*expected, *actual))
    if compared and not differences and any(np.isnan(each).any() for each in expected):
        notes.append("Eager gives NaN too, so it is the model's own NaN")
    return Runs(call, compared, expected, actual, differences, notes=tuple(notes))
