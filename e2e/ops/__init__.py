"""End-to-end tests of onnxscript_nanfix.ops."""
