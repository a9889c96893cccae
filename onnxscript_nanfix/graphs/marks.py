"""The metadata of a node whose symptoms do no harm."""

# The target's name.
GUARDED_FOR = "pkg.onnxscript_nanfix.guarded_for"
# Those symptoms.
GUARDED_AGAINST = "pkg.onnxscript_nanfix.guarded_against"
