"""Export PyTorch models to ONNX without changing their answers."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxscript_nanfix.checking.checker import assert_matches, check
    from onnxscript_nanfix.comparing.report import Finding, Report
    from onnxscript_nanfix.comparing.running import run
    from onnxscript_nanfix.diagnosing.diagnosis import diagnose
    from onnxscript_nanfix.exporting.exporter import export
    from onnxscript_nanfix.exporting.table import translation_table
    from onnxscript_nanfix.float16.converting import to_float16
    from onnxscript_nanfix.measuring.measurement import measure
    from onnxscript_nanfix.ops import fixes
    from onnxscript_nanfix.repairing import repair
    from onnxscript_nanfix.targets import Target

__all__ = [
    "Finding",
    "Report",
    "Target",
    "assert_matches",
    "check",
    "diagnose",
    "export",
    "fixes",
    "measure",
    "repair",
    "run",
    "to_float16",
    "translation_table",
]

# Loaded on first use, since torch and onnxscript take seconds to import.
_MODULES = {
    "Finding": "comparing.report",
    "Report": "comparing.report",
    "assert_matches": "checking.checker",
    "check": "checking.checker",
    "repair": "repairing",
    "run": "comparing.running",
    "diagnose": "diagnosing.diagnosis",
    "to_float16": "float16.converting",
    "export": "exporting.exporter",
    "fixes": "ops",
    "measure": "measuring.measurement",
    "Target": "targets",
    "translation_table": "exporting.table",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from onnxscript_nanfix import _upstream

    with _upstream.required():
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
