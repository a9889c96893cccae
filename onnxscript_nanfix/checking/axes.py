"""Which axes the user asked to be dynamic, and within which bounds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from onnxscript_nanfix.capture.inputs import Axis, Call, is_hint
from onnxscript_nanfix.capture.programs import axis_ranges
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.resizing import Bounds
from onnxscript_nanfix.exporting.program import Program


def asked(
    model: Any, example: Call, candidate: Candidate, options: Mapping[str, Any], exported: Any
) -> dict[Axis, Any]:
    """What `dynamic_shapes` says of each axis that it doesn't leave static."""
    specs = example.axis_specs(model, options.get("dynamic_shapes"))
    if not specs and isinstance(exported, Program):
        specs = dict(exported.axis_specs)
    tensors = [at for at in candidate.inputs if torch.is_tensor(example.leaves[at])]
    return {axis: spec for axis, spec in specs.items() if axis[0] in tensors}


def may_be_fixed(spec: Any) -> bool:
    return is_hint(spec, torch.export.Dim.AUTO)


def bounds(
    specs: Mapping[Axis, Any], program: torch.export.ExportedProgram | None
) -> dict[Axis, Bounds]:
    """Those that the user gave. Where that is unknown, those of the exported program."""
    if not specs and program is not None:
        specs = axis_ranges(program)

    def bound(spec: Any, name: str, otherwise: float) -> float:
        value = getattr(spec, name, None)
        return otherwise if value is None else float(value)

    return {
        axis: Bounds(bound(spec, "min", 1), bound(spec, "max", math.inf))
        for axis, spec in specs.items()
    }


def is_within(call: Call, given: Mapping[Axis, Bounds]) -> bool:
    return all(ends.low <= call.size(axis) <= ends.high for axis, ends in given.items())
