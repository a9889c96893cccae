"""The mathematics, by family, written over ONNX Script's `op`. Nothing here knows of torch."""

import importlib
import pkgutil

# Importing a family registers its replacements with the tracer.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
