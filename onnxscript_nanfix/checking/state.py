"""The later calls of a model that keeps state."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import torch

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.capture import eager
from onnxscript_nanfix.checking import findings
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.runs import Runs
from onnxscript_nanfix.checking.tally import Tally
from onnxscript_nanfix.comparing.comparer import Tolerance, compare_all
from onnxscript_nanfix.comparing.report import listed

_MOST_CALLS = 16


def _differs(
    outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: Tolerance
) -> bool:
    return len(outputs) != len(expected) or bool(compare_all(outputs, expected, tolerance))


def _label(number: int, first: Runs) -> str:
    return f"{'a second call' if number == 2 else f'call {number}'} on {first.call.label}"


def check_later_calls(
    model: torch.nn.Module, candidate: Candidate, first: Runs, tolerance: Tolerance, tally: Tally
) -> None:
    """While the model's state changes, with the file's fed back. The first call has matched."""
    call = dataclasses.replace(first.call, label=_label(2, first))
    carried = [at for at, value in candidate.inputs.items() if value.name in candidate.state]
    given = model, call, len(first.expected), carried
    try:
        calls = eager.run_repeatedly(*given, _MOST_CALLS)
    except Exception as error:
        return tally.skip(call, f"Skipped, since eager rejects it ({first_line(error)})")
    lost = [name for _, changed in calls for name in changed if name not in candidate.state]
    if len(calls) == _MOST_CALLS and (names := [each for each in calls[-1][1] if each in lost]):
        tally.not_examined.append(
            f"Calls after the {_MOST_CALLS}th: each changes {listed(names, 3, ',')}, which the "
            "ONNX model doesn't carry."
        )
    if not (candidate.state or any(_differs(x, first.expected, tolerance) for x, _ in calls)):
        return None
    if _differs(eager.run_repeatedly(*given, 2)[1][0], calls[1][0], tolerance):
        return None  # It is random.
    tally.count(call, candidate.labels, calls[1][0], ())
    try:
        actual = list(itertools.islice(candidate.run_repeatedly(candidate.feeds(call)), len(calls)))
        pairs = zip(actual, calls, strict=True)
        differences = [compare_all(ours, eagers, tolerance) for ours, (eagers, _) in pairs]
    except Exception as error:
        effect = f"The runtime fails when the state is fed back: {first_line(error)}"
        tally.findings[effect] = findings.plain(effect, call, candidate)
        return None
    for number, found in [each for each in enumerate(differences, 1) if each[1]][:1]:
        position, mismatch = next(iter(found.items()))
        call = dataclasses.replace(call, label=_label(number, first))
        effect = mismatch.describe(f"output {candidate.output_names[position]!r}")
        if buffers := [name for name, _ in model.named_buffers() if name in lost]:
            cause = f"The model updates {', '.join(buffers)}, which export() would carry as state."
        else:
            cause = "If the model keeps state in a plain attribute, register that as a buffer."
        tally.findings[call.label] = findings.plain(f"{effect}. {cause}", call, candidate, mismatch)
    return None
