"""ONNX Runtime applies to our export every fusion that it applies to the stock one."""

import onnx.parser
import pytest
import torch
from torch import nn

import onnxscript_nanfix as nanfix
from e2e import contract, fusions
from e2e.harness import export_program, load, noise


def vision():
    block = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    tail = [nn.Conv2d(4, 4, 1), nn.ReLU6(), nn.Conv2d(4, 4, 1), nn.Hardsigmoid(), nn.SiLU()]
    return nn.Sequential(*block, *tail), noise(1, 4, 8, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(80, 4), nn.ReLU()), noise(2, 5, 16)


@pytest.mark.parametrize("opset", [18, pytest.param(20, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("make", [vision, transformer])
def test_no_fusion_is_lost(make, opset):
    torch.manual_seed(0)
    model, x = make()
    stock, table, export = (
        fusions.fused_nodes(
            export_program(model.eval(), (x,), door, opset_version=opset).model_proto
        )
        for door in ("stock", "table", "export")
    )
    assert stock.total() >= 4
    assert not stock - table
    assert not stock - export


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.w, self.b, self.formula = nn.Parameter(noise(32)), nn.Parameter(noise(32) + 1), formula

    def forward(self, x):
        return self.formula(x, x - x.mean(-1, keepdim=True), self.w, self.b)


def root(x):
    return (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()


FUSED = {
    "layer": lambda x, centred, w, b: w * (centred / root(centred)) + b,
    "no bias": lambda x, centred, w, b: centred / root(centred) * w,
    "rms": lambda x, centred, w, b: x / root(x) * w,
}
APART = {
    "rsqrt": lambda x, centred, w, b: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
    "no scale": lambda x, centred, w, b: x / root(x),
    "another numerator": lambda x, centred, w, b: centred / root(x) * w,
    "a root that is kept": lambda x, centred, w, b: (x / root(x) * w, root(x)),
}


@pytest.mark.parametrize("name", FUSED | APART)
def test_a_norm_that_is_written_by_hand(name):
    """With 32 rows, since ONNX Runtime 1.20 has the root of infinity wrong only in vectors."""
    model, x = Norm((FUSED | APART)[name]).eval(), noise(32, 32)
    stock, ours = (export_program(model, (x,), door).model_proto for door in ("stock", "export"))
    assert fusions.fused_nodes(stock).total() == (name in FUSED)
    x[0] *= 1e20
    x[1, 1], x[2, 2] = torch.inf, torch.nan
    for file in (ours, nanfix.repair(stock)):
        assert not fusions.lost(stock, file)
        assert ("Clip" in {node.op_type for node in file.graph.node}) == (name in APART)
        expected = contract.arrays(model(x))[0]
        assert not contract.difference(load(file)((x,))[0], expected, ulp=16, scale=4)


def test_a_norm_in_a_file_without_shapes():
    model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 12]>
        g(float[a, b] x) => (float[a, b] y) <float two = {2}, float eps = {1e-5}> {
            w = Constant<value = float[3] {1, 2, 3}>()
            m = ReduceMean<axes = [-1]>(x)  c = Sub(x, m)  p = Pow(c, two)
            v = ReduceMean<axes = [-1]>(p)  e = Add(v, eps)  s = Sqrt(e)  n = Div(c, s)
            t = Mul(n, w)  y = Add(t, w)
        }""")
    assert fusions.fused_nodes(model) and nanfix.repair(model) == model
