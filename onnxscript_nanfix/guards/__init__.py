"""By ONNX operator: the symptoms of runtimes, inputs that show them, and their cures."""

import importlib
import pkgutil

# Every module is a family, so adding a guard touches one file.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
