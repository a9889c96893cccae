"""Which translation each overload gets, by the options that `export()` and the table share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from onnxscript_nanfix import ops
from onnxscript_nanfix.capture import torchlib
from onnxscript_nanfix.ops import _binding, _declaration
from onnxscript_nanfix.targets import DEFAULT, Target, get_target

Names = str | Iterable[str] | None


@dataclasses.dataclass(frozen=True)
class Entry:
    # Such as "aten::add.Tensor", and torch's object for it.
    name: str
    overload: Any
    translation: Callable[..., Any]
    exact: bool


def fix_names(names: Names, argument: str) -> set[str]:
    given = [names] if isinstance(names, str) else list(names or ())
    valid = [fix.name for fix in ops.fixes()]
    if unknown := [name for name in given if name not in valid]:
        raise ValueError(
            f"Unknown fix {', '.join(map(repr, unknown))} in {argument}=. "
            f"Valid fixes: {', '.join(valid)}."
        )
    return set(given)


def choose(target: Target, exact: bool, only: Names, exclude: Names) -> list[Entry]:
    fixes = sorted(ops.fixes(), key=lambda fix: (fix.exact, fix.target is not None))
    if only is None:
        is_other = target != get_target(DEFAULT)
        names = {f.name for f in fixes if (exact or not f.exact) and (is_other or not f.target)}
    else:
        names = fix_names(only, "only")
    names -= fix_names(exclude, "exclude")
    torchlib.check_exporter()
    # An overload that has an exact fix is exact only through it.
    upgradable = {overload for fix in fixes if fix.exact for overload in fix.overloads}
    entries: dict[str, Entry] = {}
    for fix in (fix for fix in fixes if fix.name in names):
        for name, translation in _declaration.translations(fix).items():
            if (overload := torchlib.resolve_overload(name)) is None:
                continue
            if translation is None:
                # Retracing keeps a translation of ours, where an earlier fix has one.
                stock = functools.partial(_binding.retraced, name)
                translation = entries[name].translation if name in entries else stock
            is_exact = fix.exact or (exact and name not in upgradable)
            entries[name] = Entry(name, overload, translation, is_exact)
    return list(entries.values())
