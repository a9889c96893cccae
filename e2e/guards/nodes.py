"""The guards' witnesses as models."""

import onnx

from onnxscript_nanfix.measuring.probe import probes
from onnxscript_nanfix.targets.target import DTYPES


def probes_of(op_type, dtype="float32"):
    return probes(op_type, DTYPES[dtype])


def is_valid(model):
    """Whether the specification has the node in this dtype at this opset."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return False
    return True


def symptoms(probe, model, runtime):
    return probe.symptoms(list(map(runtime.load(model), probe.feeds)))
