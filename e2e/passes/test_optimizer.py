"""Faults that arise after translation, and the optimizer that `export()` uses."""

import pytest
import torch

from e2e.contract import FLOATS
from e2e.harness import expressions, noise, specials


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_successive_clamps(export, dtype):
    steps = [".clamp(0, 1)", ".clamp(2, 3)", ".clamp(-3, -1)", ".clamp(2, -2)", ".clamp(min=0.5)"]
    steps += [".relu()", ".minimum(x.new_tensor(-2))", ".maximum(x.new_tensor(nan))"]
    sources = [f"x{first}{second}" for first in steps for second in steps]
    export(expressions(sources), specials(dtype), door="export").check()


@pytest.mark.parametrize("optimize", [True, False])
def test_float16_reductions_stay_float16(export, optimize):
    sources = [
        "x.sum(0)",
        "x.sum()",
        "x.prod(1)",
        "x.cumsum(0)",
        "x.var(0)",
        "x.std()",
        "x.amax(0)",
    ]
    x = torch.tensor([[1, 2], [3, 4]]).half()
    export(expressions(sources), x, door="export", optimize=optimize).check(ulp=1)


def test_the_optimizer_alone_keeps_values(export):
    sources = ["x + 1e-9", "x * 0.999995", "x / 0.999995", "x - 1e-9"]
    sources.append("x.index_put((torch.arange(2),), x + 1, accumulate=True)")
    export(expressions(sources), torch.tensor([0.0, 1]), door="export", fixes={"only": []}).check()


def test_a_cast_that_rounds_is_kept(export):
    x = torch.tensor([1 + 2**-11 + 2**-30], dtype=torch.float64)
    exported = export(lambda x: x.float().half(), x, door="export")
    assert exported.op_types == ["Cast", "Cast"]
    exported.check()


def test_it_still_folds_fuses_and_cleans_up(export):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3))

        def forward(self, x):
            y = (self.block(x) * 1 + 0).relu().clamp(max=6)
            return y * torch.tensor(2.0).sqrt()

    exported = export(Model(), noise(1, 2, 3, 3), door="export", fixes={"target": "onnxruntime"})
    assert exported.op_types == ["Conv", "Clip", "Mul"]
    exported.check(ulp=4, scale=1.0)


def test_opset_23_still_fuses_rms_normalization(export):
    def rms_norm(x, weight):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight

    exported = export(rms_norm, noise(2, 8), noise(8), door="export", opset_version=23)
    assert exported.op_types == ["RMSNormalization"]
    exported.check(ulp=4)
