"""Quantization-aware models."""

import pytest
import torch
import torch.ao.quantization as tq
from torch import nn

from e2e.capture.models import Holding
from e2e.contract import NAN
from e2e.harness import noise

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range|quant_min)")
KINDS = ["fake_quant", "fused_per_channel_wt_fake_quant"]
MORE = """weight_fake_quant per_channel_weight_fake_quant fused_act_fake_quant fused_wt_fake_quant
    fixed_qparams_range_0to1_fake_quant""".split()


@pytest.mark.parametrize(
    "kind", [*KINDS, *(pytest.param(k, marks=pytest.mark.thorough) for k in MORE)]
)
def test_a_module_is_a_pair_of_nodes(file, kind):
    module, x = getattr(tq, f"default_{kind}")().eval(), noise(3, 4)
    # Rows on one side of 0 have a zero point at an end of the range.
    x[1], x[2] = x[1].abs(), x[2] * 1e-4
    module(x)
    module.disable_observer()
    exported = file(Holding(lambda m, x: m.fake(x), fake=module), x, axes=({1: "n"},))
    exported.check(noise(3, 7))
    wide = x * 3
    wide[0, 0], wide[1, 1] = NAN, 1e6
    exported.check(wide)
    assert exported.count("QuantizeLinear") == exported.count("DequantizeLinear") == 1
    assert not exported.count("If") and not exported.checks


@pytest.mark.thorough
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_a_prepared_network(file, version):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)
    model, x = nn.Sequential(tq.QuantStub(), *layers, tq.DeQuantStub()), noise(2, 2, 4, 4)
    model.qconfig = tq.get_default_qat_qconfig("x86", version)
    model = tq.prepare_qat(tq.fuse_modules_qat(model, [["1", "2", "3"]]))
    model(x)
    exported = file(model.apply(tq.disable_observer).eval(), x)
    exported.check(x * 2)
    assert exported.count("QuantizeLinear") == 5
