"""From a verdict to the findings of a report."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from onnxscript_nanfix.capture import eager
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.checking import diagnosis
from onnxscript_nanfix.checking.branches import ELSEWHERE
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.foreign import ForeignLocator
from onnxscript_nanfix.checking.locating import Verdict
from onnxscript_nanfix.checking.runs import Runs
from onnxscript_nanfix.checking.source import innermost_source, module_of
from onnxscript_nanfix.comparing.comparer import Mismatch
from onnxscript_nanfix.comparing.report import Finding

_QUANTIZATION = "quantization"
REFUSAL = "a check in the file"


def _shown(call: Call, candidate: Candidate) -> dict[str, Any]:
    leaves = zip(candidate.names, call.copy().leaves, strict=True)
    return {"input": call.label, "inputs": {n: x for n, x in leaves if torch.is_tensor(x)}}


def plain(
    effect: str, call: Call, candidate: Candidate, mismatch: Mismatch | None = None, **place: Any
) -> Finding:
    """A finding that no trial has gone into."""
    values: Any = {name: getattr(mismatch, name, None) for name in ("expected", "actual")}
    return Finding(effect=effect, _mismatch=mismatch, **values, **place, **_shown(call, candidate))


def _overflow(mismatch: Mismatch) -> str:
    """Which side overflowed, in an operator that was given the same operands on both."""
    if mismatch.kind != "special" or np.isnan([mismatch.actual, mismatch.expected]).any():
        return ""
    sides = {
        (True, False): ". ONNX overflowed, and eager didn't",
        (False, True): ". Eager overflowed, and ONNX didn't",
    }
    return sides.get((bool(np.isinf(mismatch.actual)), bool(np.isinf(mismatch.expected))), "")


def _most_telling(runs: Runs, candidate: Candidate) -> tuple[int, Mismatch, str]:
    """The position of an output, its difference, and the text for that."""
    position, mismatch = min(runs.differences.items(), key=lambda item: item[1].kind == "value")
    return position, mismatch, mismatch.describe(f"output {candidate.output_names[position]!r}")


def _of_assumption(runs: Runs, assumption: tuple[str, str | None], candidate: Candidate) -> Finding:
    (condition, source), effect, mismatch = assumption, runs.failure, None
    if runs.differences:
        _, mismatch, effect = _most_telling(runs, candidate)
    return plain(
        f"{effect}. The export assumed that {condition}, which is not so here.",
        *(runs.call, candidate, mismatch),
        op="a condition on sizes",
        source=source,
        stage="capture",
        _remedy="export() takes the other path there, or raises",
    )


def _of_quantization(runs: Runs, candidate: Candidate) -> Finding:
    _, mismatch, effect = _most_telling(runs, candidate)
    return plain(
        f"{effect}. The file was quantized after its export.",
        *(runs.call, candidate, mismatch),
        op=_QUANTIZATION,
        _remedy="diagnose() judges it as an int8 file, and lists the nodes to exclude",
    )


def of_refusal(runs: Runs, candidate: Candidate) -> Finding:
    line = re.search(r", at (.+?:\d+)", str(runs.refusal))
    return plain(
        f"Eager answers, and the ONNX model is built to raise {runs.refusal}.",
        *(runs.call, candidate),
        op=REFUSAL,
        source=line and line[1],
        stage="capture",
        _remedy='follow the warning of export(), or accept it with ignore=["refusals"]',
    )


def of(
    runs: Runs,
    verdict: Verdict,
    model: torch.nn.Module,
    candidate: Candidate,
    foreign: ForeignLocator,
) -> Iterator[tuple[Any, Finding]]:
    """Each with a key that is the same for one fault on any input."""
    if verdict.assumption:
        yield (
            verdict.assumption[1] or verdict.assumption[0],
            _of_assumption(runs, verdict.assumption, candidate),
        )
        return
    if runs.failure:
        # The message holds the sizes, which differ from input to input.
        yield re.sub(r"\d+", "", runs.failure), plain(runs.failure, runs.call, candidate)
    if verdict.is_quantized:
        yield _QUANTIZATION, _of_quantization(runs, candidate)
    if not (verdict.unplaced or verdict.guilty or verdict.overflow):
        return

    def run_eager() -> None:
        eager.run(model, runs.call, 0)

    position, mismatch, effect = _most_telling(runs, candidate)
    if node := verdict.overflow:
        finding = plain(
            f"{effect}. Eager overflowed here and ONNX didn't, since this runtime keeps float32 "
            "between 16-bit operators. A GPU may overflow as eager does.",
            *(runs.call, candidate, mismatch),
            op=str(node.target),
            source=innermost_source(node, run_eager),
            module=module_of(node),
            stage="kernel",
            _remedy="none in the export; compute this step in float32 in the model",
        )
        yield (finding.op, finding.source or finding.module), finding
    elif verdict.unplaced and (placed := foreign.locate(runs)):
        finding = dataclasses.replace(placed, inputs=_shown(runs.call, candidate)["inputs"])
        if verdict.unplaced == ELSEWHERE:
            finding = dataclasses.replace(finding, effect=f"{finding.effect} Also, {ELSEWHERE}.")
        yield (finding.op, finding.source or finding.module or finding.node), finding
    elif verdict.unplaced:
        effect = f"{effect}{_overflow(mismatch)}. The fault can't be placed: {verdict.unplaced}."
        yield (position, mismatch.kind), plain(effect, runs.call, candidate, mismatch)
    for suspect in verdict.guilty:
        shown = _shown(runs.call, candidate) | {"effect": effect + _overflow(suspect.mismatch)}
        finding = diagnosis.diagnose(suspect, candidate, run_eager, **shown)
        yield (finding.op, finding.source or finding.module), finding


def rank(finding: Finding) -> tuple[bool, ...]:
    """Placed faults first, then those on finite inputs, then those that are more than a value."""
    needs_special_input = any(not x.isfinite().all() for x in finding.inputs.values())
    is_a_value = getattr(finding._mismatch, "kind", None) == "value"
    return finding.op is None, needs_special_input, is_a_value
