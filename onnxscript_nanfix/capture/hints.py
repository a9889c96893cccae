"""What `dynamic_shapes` says, and the little of it that torch is told."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.export import Dim

from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.inputs import Axis, Call, is_hint


def demanded(specs: Mapping[Axis, Any]) -> set[Axis]:
    """The dynamic axes that the user doesn't leave to torch."""
    return {axis for axis, spec in specs.items() if not is_hint(spec, Dim.AUTO)}


def name_of(spec: Any) -> str | None:
    return spec if isinstance(spec, str) else getattr(spec, "__name__", None)


def for_torch(specs: Mapping[Axis, Any], call: Call) -> dict[Axis, Any]:
    """torch would settle conditions by a bound unheard, and stop where the model breaks one."""

    def loosened(axis: Axis, spec: Any) -> Any:
        if is_hint(spec, Dim.DYNAMIC) and call.is_number(axis):
            return dataclasses.replace(spec, type=Dim.AUTO.type)
        is_known = isinstance(spec, str | Dim | type(Dim.AUTO))
        return Dim.AUTO if is_known else spec

    return {axis: loosened(axis, spec) for axis, spec in specs.items()}


@dataclasses.dataclass(frozen=True)
class Tie:
    """The user's word that one axis follows from another."""

    axis: Axis
    root: Axis
    derive: Callable[[Any], Any]


def ties(specs: Mapping[Axis, Any], call: Call) -> list[Tie]:
    """Those that hold in this call: one name for two axes, and a `Dim` made from another."""
    found = []
    for axis, spec in specs.items():
        for root, other in specs.items() if name_of(spec) else ():
            is_derived = hasattr(spec, "root") and name_of(spec.root) == name_of(other)
            derive = spec.fn if is_derived else operator.pos
            is_related = is_derived or name_of(spec) == name_of(other)
            if is_related and derive(call.size(root)) == call.size(axis):
                found += [Tie(axis, root, derive)] if root != axis else []
                break
    return found


def require_kept(specs: Mapping[Axis, Any], call: Call) -> None:
    """The example must be one of the inputs that its `Dim`s allow."""
    sizes: dict[str, int] = {}
    for axis, spec in specs.items():
        size, name = call.size(axis), name_of(spec) or "a dynamic axis"
        low, high = getattr(spec, "min", None) or 0, getattr(spec, "max", None)
        # As torch has it, a lower bound of 2 admits 0 and 1.
        if (low > 2 and size < low) or (high is not None and size > high):
            raise ValueError(f"The example has the size {size} for {name}, beyond its bounds")
        if isinstance(spec, Dim):
            derive = getattr(spec, "fn", operator.pos)
            root, rest = divmod(size - derive(0), derive(1) - derive(0))
            if rest or sizes.setdefault(getattr(spec, "root", spec).__name__, root) != root:
                raise ValueError(f"The example's size of {size} for {name} doesn't fit its others")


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
