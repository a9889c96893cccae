"""Loosen `dynamic_shapes`, so that a condition on a size is recorded and stops no capture."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from torch.export import Dim

from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.inputs import Axis, is_hint


def demanded(specs: Mapping[Axis, Any]) -> set[Axis]:
    """The dynamic axes that the user doesn't leave to torch."""
    return {axis for axis, spec in specs.items() if not is_hint(spec, Dim.AUTO)}


def for_torch(specs: Mapping[Axis, Any]) -> dict[Axis, Any]:
    """`Dim.DYNAMIC` traces as `Dim.AUTO` does, and then fails if the example sits on an `==`."""

    def loosened(spec: Any) -> Any:
        if is_hint(spec, Dim.DYNAMIC):
            return dataclasses.replace(spec, type=Dim.AUTO.type)
        return Dim.AUTO if isinstance(spec, str) else spec

    return {axis: loosened(spec) for axis, spec in specs.items()}


def without_promises(specs: Mapping[Axis, Any]) -> dict[Axis, Any]:
    """With only the name of each `Dim`."""
    return {a: spec.__name__ if isinstance(spec, Dim) else spec for a, spec in specs.items()}


def has_names(dynamic_shapes: Any) -> bool:
    return any(isinstance(each, str | Dim) for each in pytree.tree_leaves(dynamic_shapes))


def each_name_once(inputs: Iterable[Any], shapes: Iterable[dict[int, Any]]) -> list[dict[int, Any]]:
    """torch warns that it won't use a name for a size that has one, even if it is that name."""
    seen, found = set(), list[dict[int, Any]]()
    for value, axes in zip(inputs, shapes, strict=False):
        found.append({})
        for axis, spec in axes.items():
            if (key := (str(value.shape[axis]), getattr(spec, "__name__", str(spec)))) not in seen:
                seen.add(key)
                found[-1][axis] = spec
    return found
