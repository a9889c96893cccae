"""The capture of the example is what eager computes, whatever the example's tensors share."""

import math

import numpy as np
import pytest
import torch
from onnxscript import opset18 as op
from torch import nn

import onnxscript_nanfix as nanfix
from e2e.capture.models import Holding
from e2e.harness import Function, noise


def test_one_tensor_for_two_inputs(file):
    model = Holding(lambda m, x, h, c: m.lstm(x, (h, c)), lstm=nn.LSTM(2, 3))
    start = torch.zeros(1, 1, 3)
    file(model, noise(4, 1, 2), start, start).check(
        noise(4, 1, 2), noise(1, 1, 3), noise(1, 1, 3, seed=1)
    )


@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter])
def test_a_weight_as_the_example(file, kind):
    model = Holding(lambda m, x: x - 3 * m.anchor, anchor=kind(noise(4)))
    file(model, model.anchor.data if kind is torch.clone else model.anchor).check(noise(4, seed=1))


def test_a_collection_of_shapes_still_finds_its_tensors(file):
    x, shapes = noise(3), torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim.DYNAMIC}
    file(nn.ReLU().eval(), x, dynamic_shapes=shapes).check(noise(5))


def swallowing(x):
    try:
        return x * math.exp(x.sum())
    except Exception:
        return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 3 if isinstance(x.shape[0], int) else x,
        lambda x: x * {"3": 5}.get(f"{x.shape[0]}", 1),
        swallowing,
    ],
    ids=["isinstance", "string", "except"],
)
def test_a_capture_that_is_not_eagers_is_refused(file, function):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"something else than eager.*output 0"):
        file(function, noise(3), axes=({0: "n"},))


@torch.library.custom_op("tests::without_kernel", mutates_args=(), device_types="cuda")
def without_kernel(x: torch.Tensor) -> torch.Tensor:
    return -x


without_kernel.register_fake(torch.empty_like)
SOUND = {
    "onnx export": lambda x: -x if torch.onnx.is_in_onnx_export() else x,
    "exporting": lambda x: -x if torch.compiler.is_exporting() else x,
    "no kernel": without_kernel,
    "unused noise": lambda x: (torch.rand(9), x + torch.rand(3))[1],
    "unseeded noise": lambda x: x + np.random.default_rng().random(),
    "memory": lambda x: torch.empty(3) + x,
}


@pytest.mark.parametrize("name", SOUND)
def test_a_model_with_a_reason_to_differ_is_not_refused(name):
    table = {torch.ops.tests.without_kernel.default: lambda x: op.Neg(x)}
    program = nanfix.export(
        Function(SOUND[name]), (noise(3),), custom_translation_table=table, verbose=False
    )
    assert list(program.model.graph.outputs[0].shape) == [3]


def test_data_is_a_tensor_like_any_other(file):
    def forward(model, x):
        y = x @ model.layer.weight.data
        y.data = y.data / x.data.abs().max()
        y.data.add_(1)
        return y

    file(Holding(forward, layer=nn.Linear(3, 3)), noise(2, 3), axes=({0: "n"},)).check(noise(5, 3))


def test_a_forward_with_another_name_has_its_lines(file):
    class Renamed(nn.Module):
        def compute(self, *xs):
            return xs[0].sin()

        forward = compute

    (node,) = file(Renamed().eval(), noise(3)).program.model.graph
    assert "test_examples.py" in node.metadata_props["pkg.torch.onnx.stack_trace"]


@pytest.mark.parametrize("dim", [0, None])
def test_the_weight_norm_of_a_vector(file, dim):
    layer = nn.utils.parametrizations.weight_norm(nn.PReLU(3, init=-0.5), dim=dim)
    assert not file(layer.eval(), -noise(4, 3).abs()).warnings
