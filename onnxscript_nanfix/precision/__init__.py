"""`diagnose()` and `to_float16()`: what narrow floats do to a model, from its file alone."""
