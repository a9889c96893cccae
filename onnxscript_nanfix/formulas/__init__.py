"""The mathematics, by family, written over ONNX Script's `op`. Nothing here knows of torch."""

# Importing a family registers its replacements with the tracer.
from onnxscript_nanfix.formulas import extrema, scalars  # noqa: F401
