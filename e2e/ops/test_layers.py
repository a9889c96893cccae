"""Recurrent layers, and norms over many pixels."""

import itertools

import pytest
import torch
from torch import nn

import onnxscript_nanfix as nanfix
from e2e.contract import INF, NAN
from e2e.harness import Function, expressions, noise
from e2e.ops.test_attention_forms import NEEDS_OPSET_23


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "bias": False}], ids=["plain", "deep"]
)
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_recurrent_layer_keeps_nan(export, kind, options):
    torch.manual_seed(0)
    layer, x = kind(4, 5, batch_first=True, **options), noise(2, 3, 4)
    state = noise(layer.num_layers * (1 + layer.bidirectional), 2, 5)

    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x, *states):
            return self.layer(x, states if kind is nn.LSTM else states[0])

    args = (x, state, state.flip(0))[: 2 + (kind is nn.LSTM)]
    exported = export(Flat(), *args, door="export")
    for position in range(len(args)):
        for where, value in (
            ((0, 1, 0), NAN),
            *(((1, 1, 0), INF), ((1, 1), INF))[: 2 * (position == 0)],
        ):
            planted = [each.clone() for each in args]
            planted[position][where] = value
            exported.check(*planted, ulp=16, scale=1)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_an_infinite_initial_state(export, kind):
    torch.manual_seed(0)
    model = Function(lambda x, h, c: model.layer(x, (h, c) if kind is nn.LSTM else h))
    model.layer = kind(4, 2, bidirectional=True)
    x, state = noise(3, 2, 4), noise(2, 2, 2)
    exported = export(model, x, state, state.flip(0), door="export")
    for value in (INF, -INF):
        for where in (*itertools.product((0, 1), repeat=3), (0, 1), ...):
            planted = state.clone()
            planted[where] = value
            exported.check(x, planted, state, ulp=16, scale=1)
            exported.check(x, state, planted, ulp=16, scale=1)


@pytest.mark.thorough
def test_a_gru_with_a_dynamic_length_exports_twice():
    for _ in range(2):
        report = nanfix.check(nn.GRU(4, 5), noise(3, 2, 4), dynamic_shapes=({0: "length"},))
        assert report.ok, str(report)
        assert len(report.shapes) > 3


@pytest.mark.thorough
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "layer", [nn.InstanceNorm2d(2), nn.GroupNorm(1, 2)], ids=["instance", "group"]
)
def test_a_norm_over_a_million_pixels(export, layer, dynamic):
    x = noise(1, 2, 1000, 1000) + 50
    shapes = (({2: "h", 3: "w"},),) if dynamic else None
    (actual,) = export(
        layer, x[..., :8, :8] if dynamic else x, door="export", dynamic_shapes=shapes
    ).run(x)
    true = torch.group_norm(x.double(), getattr(layer, "num_groups", 2))
    assert abs(actual - true.numpy()).max() < 1.5e-5


@pytest.mark.parametrize("length", [pytest.param(5, marks=NEEDS_OPSET_23), 10000])
def test_float16_groups_are_normalized_by_one_node(export, length):
    calls = ["F.group_norm(x, 2, w, b)", "F.instance_norm(x.flatten(1)[:, None].repeat(1, 2, 1))"]
    args = [noise(*shape, dtype=torch.float16) + 3 for shape in ((2, 4, length), (4,), (4,))]
    fixes = {"target": "cuda"} if length == 5 else {}
    exported = export(expressions(calls, "x w b"), *args, door="export", fixes=fixes)
    exported.check(ulp=4, scale=8)
    assert exported.op_types.count("LayerNormalization") == 2
