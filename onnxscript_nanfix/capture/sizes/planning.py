"""From a first translation to all the paths of a file."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_nanfix.capture import programs, steps
from onnxscript_nanfix.capture.patching import Session, quietly
from onnxscript_nanfix.capture.sizes import given, tracing
from onnxscript_nanfix.capture.sizes.exploring import Explorer
from onnxscript_nanfix.capture.sizes.paths import Leaf, Path, Plan
from onnxscript_nanfix.capture.values.exploring import MOST_WAYS, Attempt, explore


def plan(
    model: Any, first: tuple[torch.onnx.ONNXProgram, Session], translator: steps.Translator
) -> Plan:
    path, session = Path(*first), first[1]
    assert session.captured is not None
    with quietly():
        if session.example is not None and session.decider.decisions:
            capture = tracing.capturer(model, session.example, session.dynamic_shapes, session)
            path.add_ways(explore(Attempt(session), capture), translator.again, MOST_WAYS)
        if not programs.dynamic_sizes(session.captured):
            return Plan(None, path, [Leaf([], path)])
        if isinstance(model, torch.export.ExportedProgram):
            return given.plan(path)
        return Explorer(model, tracing.space_of(model, session), path, translator.again).plan()
