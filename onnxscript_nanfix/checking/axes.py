"""Which axes the user asked to be dynamic, and within which bounds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from onnxscript_nanfix.capture.calls import axis_specs
from onnxscript_nanfix.capture.programs import axis_ranges
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.inputs import Call
from onnxscript_nanfix.checking.resizing import Axis, Bounds


def asked(
    model: Any, example: Call, candidate: Candidate, options: Mapping[str, Any]
) -> dict[Axis, Any]:
    """What `dynamic_shapes` or `dynamic_axes` says of each axis that it doesn't leave static."""
    specs: dict[int, Any] = {}
    if (shapes := options.get("dynamic_shapes")) is not None:
        call = example.copy()
        by_tensor = axis_specs(model, call.args, call.kwargs, shapes)
        specs = {i: by_tensor.get(id(leaf)) for i, leaf in enumerate(call.leaves)}
    elif named := options.get("dynamic_axes"):
        specs = {i: dict.fromkeys(named.get(v.name, ()), "") for i, v in candidate.inputs.items()}
    return {
        (position, axis % example.leaves[position].dim()): spec
        for position, axes in specs.items()
        if isinstance(axes, dict | list | tuple) and position in candidate.inputs
        for axis, spec in (axes.items() if isinstance(axes, dict) else enumerate(axes))
        if not (spec is None or isinstance(spec, int) or _is(spec, torch.export.Dim.STATIC))
    }


def _is(spec: Any, hint: Any) -> bool:
    return getattr(spec, "type", None) == hint.type


def may_be_fixed(spec: Any) -> bool:
    return _is(spec, torch.export.Dim.AUTO)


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
