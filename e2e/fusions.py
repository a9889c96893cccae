"""The nodes that ONNX Runtime's optimizer makes by fusing others."""

import collections
import tempfile
from pathlib import Path

import onnx
import onnxruntime

from onnxscript_nanfix.files import protos

# Those of its results that are in ONNX's own domain.
_STANDARD = ("Gelu", "Gemm", "LayerNormalization", "SimplifiedLayerNormalization", "QLinearConv")


def _kind(node):
    activations = (each.s.decode() for each in node.attribute if each.name == "activation")
    return " ".join([node.op_type, *activations])


def optimized_nodes(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # The level above only changes layouts, to suit the processor.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = str(Path(folder, "optimized.onnx"))
        source = model.SerializeToString()
        onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        return [node for body in protos.bodies([onnx.load(path).graph]) for node in body.node]


def fused_nodes(model):
    nodes = optimized_nodes(model)
    return collections.Counter(_kind(n) for n in nodes if n.domain or n.op_type in _STANDARD)


def lost(stock, ours):
    return dict(fused_nodes(stock) - fused_nodes(ours))
