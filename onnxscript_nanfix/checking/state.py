"""The second call of a model that keeps state."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import torch

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.capture import eager
from onnxscript_nanfix.checking import findings
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.runs import Runs
from onnxscript_nanfix.checking.tally import Tally
from onnxscript_nanfix.comparing.comparer import Tolerance, compare_all


def _changed_buffers(model: torch.nn.Module, first: Runs) -> list[str]:
    before = {name: each.clone() for name, each in model.named_buffers()}
    with eager.preserving(model), torch.no_grad():
        call = first.call.copy()
        model(*call.args, **call.kwargs)
        after = model.named_buffers()
        return [name for name, x in after if name not in before or not x.equal(before[name])]


def check_second_call(
    model: torch.nn.Module, candidate: Candidate, first: Runs, tolerance: Tolerance, tally: Tally
) -> None:
    """With the ONNX model's state fed back. The first call has matched."""
    call = dataclasses.replace(first.call, label=f"a second call on {first.call.label}")
    carried = [at for at, value in candidate.inputs.items() if value.name in candidate.state]
    count = len(first.expected)
    twice = functools.partial(eager.run, model, call, count, again_with=carried)
    try:
        expected = twice()
    except Exception as error:
        return tally.skip(call, f"Skipped, since eager rejects it ({first_line(error)})")

    def differ(others: list[np.ndarray]) -> bool:
        return len(others) != len(expected) or bool(compare_all(others, expected, tolerance))

    if not (candidate.state or differ(first.expected)) or differ(twice()):
        return None  # It keeps no state, or it is random.
    tally.count(call, candidate.labels, expected, ())
    try:
        differences = compare_all(candidate.run_twice(candidate.feeds(call)), expected, tolerance)
    except Exception as error:
        effect = f"The runtime fails when the state is fed back: {first_line(error)}"
        tally.findings[effect] = findings.plain(effect, call, candidate)
        return None
    for position, mismatch in list(differences.items())[:1]:
        effect = mismatch.describe(f"output {candidate.output_names[position]!r}")
        if lost := [name for name in _changed_buffers(model, first) if name not in candidate.state]:
            cause = f"The model updates {', '.join(lost)}, which export() would carry as state."
        else:
            cause = "If the model keeps state in a plain attribute, register that as a buffer."
        tally.findings[call.label] = findings.plain(f"{effect}. {cause}", call, candidate, mismatch)
    return None
