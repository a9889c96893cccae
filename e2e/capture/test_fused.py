"""torch's Transformer modules take the path that eager takes in the caller's grad mode."""

import pytest
import torch
from torch import nn

import onnxscript_nanfix as nanfix
from e2e.contract import NAN
from e2e.harness import noise

X = noise(2, 4, 8)
CLOSE = {"ulp": 64, "scale": 1}
# At the end of each row, one row of nothing else, and in the middle.
PADDINGS = torch.tensor(
    [[[0, 0, 0, 1], [0, 0, 1, 1]], [[0, 0, 0, 0], [1, 1, 1, 1]], [[0, 1, 0, 1], [1, 1, 1, 1]]]
).bool()

pytestmark = pytest.mark.filterwarnings("ignore:.*nested")


class Calling(nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *args):
        return self.function(self.module, *args)


def layer(**options):
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


def encoder(**options):
    net = nn.TransformerEncoder(layer(), 2, nn.LayerNorm(8), **options)
    nn.init.ones_(net.norm.bias)
    return Calling(net, lambda net, x, padding: net(x, src_key_padding_mask=padding))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("grad", "mask_check"),
    [(False, True), (True, True), pytest.param(False, False, marks=pytest.mark.thorough)],
)
def test_an_encoder_with_padding(export, grad, mask_check):
    with torch.set_grad_enabled(grad):
        model = encoder(mask_check=mask_check)
        exported = export(model, X, PADDINGS[0], door="export", dynamic=not grad)
        for padding in PADDINGS:
            exported.check(X, padding, **CLOSE)
        exported.check(X.masked_fill(PADDINGS[0, ..., None], NAN), PADDINGS[0], **CLOSE)
        assert (exported.run()[0][1, 3] == 1).all() != grad


@pytest.mark.thorough
def test_frozen_weights_take_the_fused_path_with_gradients_on(export):
    exported = export(encoder().requires_grad_(False), X, PADDINGS[0], door="export")
    exported.check(**CLOSE)
    assert (exported.run()[0][1, 3] == 1).all()


@pytest.mark.parametrize(
    "options",
    [
        {"activation": nn.GELU("tanh")},
        pytest.param({"norm_first": True}, marks=pytest.mark.thorough),
    ],
    ids=["gelu", "norm_first"],
)
@torch.no_grad()
def test_a_fused_layer_takes_any_mask_for_a_boolean_one(export, options):
    model = Calling(layer(**options), lambda net, x, mask, padding: net(x, mask, padding * -0.5))
    mask = torch.eye(4).roll(1, 1) * -0.5
    exported = export(model, X, mask, PADDINGS[0], door="export")
    for padding in PADDINGS:
        exported.check(X, mask, padding, **CLOSE)


@torch.no_grad()
def test_fused_attention_gives_nan_for_a_query_that_sees_no_key(export):
    def attend(net, x, mask):
        return net(x, x, x, attn_mask=mask, need_weights=False, is_causal=True)[0]

    mask = torch.eye(4).bool().repeat(4, 1, 1)
    mask[1, 2] = True
    exported = export(Calling(layer().self_attn, attend), X, mask, door="export")
    exported.check(**CLOSE)
    assert torch.tensor(exported.run()[0]).isnan().any(-1).nonzero().tolist() == [[0, 2]]


@pytest.mark.thorough
@torch.no_grad()
def test_check_follows_the_grad_mode_too():
    model, args = encoder().eval(), (X, PADDINGS[0])
    with torch.enable_grad():
        ordinary = nanfix.export(model, args, verbose=False).model_proto
    for node in ordinary.graph.node:
        del node.metadata_props[:]
    assert not nanfix.check(model, args, onnx_model=ordinary).ok
