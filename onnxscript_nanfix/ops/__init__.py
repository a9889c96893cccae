"""Torchlib-style `aten_*` translations, by family, each with its declaration."""

from __future__ import annotations

import importlib
import pkgutil

from onnxscript_nanfix.ops import _declaration

# Every module is a family, so adding a fix touches one file.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def fixes() -> tuple[_declaration.Fix, ...]:
    """The declarations of all fixes, sorted by name."""
    return tuple(fix for _, fix in sorted(_declaration.DECLARED.items()))
