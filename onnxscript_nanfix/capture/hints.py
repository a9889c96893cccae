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


def lenient(dynamic_shapes: Any) -> Any:
    """`Dim.DYNAMIC` traces as `Dim.AUTO` does, and then fails if the example sits on an `==`."""

    def loosened(spec: Any) -> Any:
        return dataclasses.replace(spec, type=Dim.AUTO.type) if is_hint(spec, Dim.DYNAMIC) else spec

    return pytree.tree_map(loosened, dynamic_shapes)


def without_promises(original: Any, message: str, dynamic_shapes: Any) -> Any:
    """Where the model breaks the bounds of a named `Dim`, torch would narrow or fix that axis."""
    if "Suggested fixes" not in message:
        return original(message, dynamic_shapes)
    return pytree.tree_map(lambda spec: Dim.AUTO if isinstance(spec, Dim) else spec, dynamic_shapes)


def without_names(dynamic_shapes: Any) -> tuple[Any, bool]:
    """The shapes with a hint for each name, and whether any axis has a name.

    torch's own step takes a tuple of None, as for an LSTM's state, for the axes of one tensor.
    """
    is_named = any(isinstance(each, str | Dim) for each in pytree.tree_leaves(dynamic_shapes))
    return pytree.tree_map_only(str, lambda _: Dim.DYNAMIC, dynamic_shapes), is_named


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
