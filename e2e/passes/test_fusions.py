"""ONNX Runtime applies to our export every fusion that it applies to the stock one."""

import collections

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from e2e.harness import export_program, noise


def vision():
    block = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    tail = [nn.Conv2d(4, 4, 1), nn.ReLU6(), nn.Conv2d(4, 4, 1), nn.Hardsigmoid(), nn.SiLU()]
    return nn.Sequential(*block, *tail), noise(1, 4, 8, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(80, 4), nn.ReLU()), noise(2, 5, 16)


def fused_nodes(program, path):
    options = onnxruntime.SessionOptions()
    # The level above only changes layouts, to suit the processor.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    model = program.model_proto.SerializeToString()
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    standard = ("Gelu", "Gemm", "LayerNormalization")
    return collections.Counter(
        n.op_type for n in onnx.load(path).graph.node if n.domain or n.op_type in standard
    )


@pytest.mark.parametrize("opset", [18, 20])
@pytest.mark.parametrize("make", [vision, transformer])
def test_no_fusion_is_lost(tmp_path, make, opset):
    torch.manual_seed(0)
    model, x = make()
    stock, table, export = (
        fused_nodes(
            export_program(model.eval(), (x,), door, opset_version=opset), tmp_path / "m.onnx"
        )
        for door in ("stock", "table", "export")
    )
    assert stock.total() >= 4
    assert not stock - table
    assert not stock - export
