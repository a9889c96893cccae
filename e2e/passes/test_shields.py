"""Graphs in which ONNX Runtime's own optimizer would change an answer."""

import pytest
import torch

from e2e.harness import expressions, noise
from onnxscript_nanfix.guards.rewrites import REWRITES
from onnxscript_nanfix.measuring import measurement
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.runtimes.registry import get_runtime
from onnxscript_nanfix.targets import Target


class Holding(torch.nn.Module):
    def __init__(self, function, constant):
        super().__init__()
        self.function = function
        self.register_buffer("constant", constant)

    def forward(self, x):
        return self.function(x, self.constant)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(), (1, 1)], ids=str)
@pytest.mark.parametrize(
    ("source", "number"),
    [
        *((each, 1e-60) for each in ("x.abs() + c", "c + x.abs()", "x.abs() - c")),
        *((each, 1 + 1e-12) for each in ("x.abs() * c", "c * x.abs()", "x.abs() / c")),
    ],
)
def test_a_double_that_float32_takes_for_an_identity(export, source, number, shape):
    constant = torch.full(shape, number, dtype=torch.float64)
    model = Holding(expressions([f"({source}).abs()"], "x c"), constant)
    export(model, torch.tensor([[0.0, 1]]).double(), door="export").check()


@pytest.mark.parametrize(
    ("source", "size", "dtype"),
    [
        ("(x * 1e-20) @ x", 1e20, torch.float32),
        ("x @ (x / 1e20).T", 1e20, torch.float32),
        ("(1e30 * x) @ x", 1e-30, torch.float32),
        ("(x * 0.1) @ x", 3, torch.float64),
        ("(x @ x) * 0.1", 3, torch.float64),
    ],
)
def test_a_scale_stays_on_its_side_of_a_product(export, source, size, dtype):
    export(expressions([source]), torch.full((2, 2), size, dtype=dtype), door="export").check(ulp=2)


def test_an_ordinary_scale_stays_free_to_fuse(export):
    exported = export(lambda x: (x * 0.1) @ x + 1, noise(2, 2), door="export")
    assert exported.op_types == ["Mul", "MatMul", "Add"]


def test_a_factor_that_would_overflow_the_weights_of_a_convolution(export):
    weight = torch.full((1, 1, 1), 1e30)
    model = Holding(lambda x, w: torch.conv1d(x, w) * 1e20, weight)
    export(model, torch.full((1, 1, 2), 1e-30), door="export").check(ulp=2)


class HandWritten(torch.nn.Module):
    def __init__(self, source, shape):
        super().__init__()
        self.function = expressions([source], "x w b")
        self.w, self.b = (torch.nn.Parameter(noise(*shape, seed=seed) + 5) for seed in (1, 2))

    def forward(self, x):
        return self.function(x, self.w, self.b)


def layer_norm(first="-1, True", second="-1, True", power=2):
    centred = f"(x - x.mean({first}))"
    return f"{centred} / ({centred}.pow({power}).mean({second}) + 1e-5).sqrt() * w + b"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("source", "shape"),
    [
        (layer_norm("-1", "-1"), (4,)),
        (layer_norm("-1", "-1, True"), (4,)),
        (layer_norm("0, True"), (4,)),
        (layer_norm(power=4), (4,)),
        *((layer_norm(), shape) for shape in ((4, 1), (1,), (4, 4))),
        ("x / (x.pow(2).mean(-1) + 1e-5).sqrt() * w", (4,)),
        ("x / (x.pow(2).mean(0, True) + 1e-5).sqrt() * w", (4,)),
        ("x / (x.pow(2).mean(-1, True) + 1e-5).sqrt() * w", (4, 1)),
    ],
)
def test_what_only_looks_like_a_norm_is_not_fused(export, source, shape):
    model, fixes = HandWritten(source, shape), {"assume_finite": True}
    export(model, noise(4, 4), door="export", fixes=fixes).check(ulp=16, scale=8)


def test_a_true_norm_stays_free_to_fuse(export):
    model, fixes = HandWritten(layer_norm(), (4,)), {"assume_finite": True}
    assert "Sum" not in export(model, noise(4, 4), door="export", fixes=fixes).op_types


def test_a_target_that_was_seen_to_be_sound_gets_no_shield(export):
    with measurement.bench(get_runtime(OnnxRuntime(optimize=False).__call__)) as on:
        sound = frozenset(each.name for each in REWRITES if on.is_sound(each))
    assert sound == {each.name for each in REWRITES}
    for names, count in ((sound, 0), (frozenset(), 1)):
        fixes = {"target": Target("mine", sound_rewrites=names)}
        exported = export(lambda x: (x * 1e-20) @ x, noise(2, 2), door="export", fixes=fixes)
        assert exported.op_types.count("Sum") == count


@pytest.mark.upstream
@pytest.mark.parametrize("rewrite", REWRITES, ids=lambda each: each.name)
def test_each_witness_shows_its_rewrite(rewrite):
    with measurement.bench(get_runtime(OnnxRuntime().__call__)) as on:
        assert not on.is_sound(rewrite)


def test_a_channels_last_image_can_be_shrunk_bicubically(export):
    def shrunk(x):
        image = x.permute(0, 3, 1, 2)
        return torch.nn.functional.interpolate(image, (2, 3), mode="bicubic").permute(0, 2, 3, 1)

    export(shrunk, noise(2, 5, 6, 7), door="export").check(ulp=16, scale=8)
