"""check(): what it finds, where it places it, and what it leaves alone."""

import copy
import functools
import inspect
import json
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnxscript import opset18 as op

import onnxscript_nanfix as nanfix
from e2e.harness import Function, noise


class Normalize(torch.nn.Module):
    def forward(self, x):
        norm = x.norm(dim=-1, keepdim=True)
        guarded = norm + 1e-8
        return x / guarded


def normalizer():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 4, bias=False), Normalize(), torch.nn.Linear(4, 4), Normalize()]
    return torch.nn.Sequential(*layers).eval()


def line_of(owner, text):
    lines, first = inspect.getsourcelines(owner)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def stock(model, *args, **options):
    return torch.onnx.export(model, args, verbose=False, **options)


def check_stock(function, *args, **options):
    model = Function(function)
    return nanfix.check(model, args, onnx_model=stock(model, *args), **options)


X = noise(3, 4)


@pytest.fixture(scope="module")
def deleted_epsilon():
    return nanfix.check(normalizer(), X, onnx_model=stock(normalizer(), X))


def test_finds_a_deleted_epsilon_from_a_random_input(deleted_epsilon):
    (finding,) = deleted_epsilon.findings
    assert (finding.op, finding.source) == ("aten.add.Tensor", line_of(Normalize, "1e-8"))
    assert (finding.module, finding.stage, finding.fix) == ("1", "export optimizer", "epsilon")
    assert finding.expected == 0
    assert np.isnan(finding.actual)
    assert not finding.inputs["input"][0].any()
    assert "model's own NaN" in str(deleted_epsilon)


def test_json_is_strict(deleted_epsilon):
    report = json.loads(deleted_epsilon.to_json(), parse_constant=pytest.fail)
    assert (report["ok"], report["findings"][0]["actual"]) == (False, "nan")


@pytest.mark.thorough
def test_the_reproduction_stands_alone(deleted_epsilon, tmp_path):
    deleted_epsilon.findings[0].save_reproduction(tmp_path / "repro.py")
    assert "nanfix" not in (tmp_path / "repro.py").read_text().replace(__file__, "")
    result = subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "nan" in result.stdout.partition("onnx:")[2], result.stderr


@pytest.mark.thorough
@pytest.mark.parametrize(
    "exporter",
    [torch.onnx.export, functools.partial(nanfix.export, exclude="sigmoid")],
    ids=["stock", "ours"],
)
def test_places_a_fault_in_a_file_with_dynamic_shapes(tmp_path, exporter):
    model = Function(lambda x: F.logsigmoid(x * 30).exp().sigmoid().sub(1).mul(60).sigmoid().log())
    names = {"input_names": ["in"], "output_names": ["out"], "dynamic_shapes": (({0: "n"},),)}
    exporter(model, (X,), tmp_path / "m.onnx", verbose=False, **names)
    report = nanfix.check(model, X, onnx_model=tmp_path / "m.onnx", inputs=[noise(7, 4)])
    found = {(finding.op, finding.stage, finding.fix) for finding in report.findings}
    assert ("aten.sigmoid.default", "kernel", "sigmoid") in found, str(report)


def test_without_metadata_it_is_placed_beside_our_own_export():
    proto = stock(normalizer(), X).model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]
    finding, *_ = nanfix.check(normalizer(), X, onnx_model=proto).findings
    assert (finding.module, finding.source) == ("1", line_of(Normalize, "x / guarded"))
    assert finding.fix == "export()"
    with pytest.raises(ValueError, match="no reproduction"):
        finding.save_reproduction("unused.py")


def test_a_harmless_earlier_difference_is_not_blamed():
    def function(x):
        harmless = torch.log1p(x.nan_to_num(0, 0, 0).tanh() * 1e-7) + 1
        return (x * harmless).amax(1)

    (finding,) = check_stock(function, X).findings
    assert (finding.op, finding.source) == ("aten.amax.default", line_of(function, "amax"))


def test_faults_on_finite_inputs_come_first():
    report = check_stock(lambda x: (x.sign(), F.logsigmoid(x)), X)
    assert [finding.fix for finding in report.findings] == ["logsigmoid", "sign"]


def test_a_translation_of_the_users_own_is_blamed():
    table = {torch.ops.aten.cos.default: lambda x: op.Sin(x)}
    model = Function(lambda x: x.cos() + 1)
    (finding,) = nanfix.check(model, X, custom_translation_table=table).findings
    assert (finding.op, finding.stage) == ("aten.cos.default", "translation")


@pytest.mark.thorough
def test_a_fault_of_a_decomposition():
    (finding,) = check_stock(lambda x: torch.special.log_ndtr(x.clamp(-200, 1)) * 2, X).findings[:1]
    assert finding.fix == "erfc"
    (finding,) = check_stock(lambda x: F.multi_margin_loss(x, torch.arange(3)) * 2, X).findings[:1]
    assert (finding.op, finding.stage) == ("aten.multi_margin_loss.default", "decomposition")


@pytest.mark.upstream
def test_a_fault_of_the_runtimes_optimizer():
    # It drops the Not and swaps the branches, and Where loses a -0.0 in its true branch.
    def function(x):
        chosen = torch.where(torch.logical_not(x < 1), x.abs(), x * -0.0)
        return 1 / chosen

    (finding,) = check_stock(function, X).findings
    assert (finding.op, finding.stage) == ("aten.where.self", "runtime optimizer")
    assert finding.source == line_of(function, "torch.where")


class Attend(torch.nn.Module):
    def forward(self, batch, *, attention_mask, scale):
        x = F.embedding(batch["ids"], batch["table"])[:, None]
        keep = attention_mask[:, None, None].bool()
        return {"states": [F.scaled_dot_product_attention(x, x, x, keep) * scale], "none": None}


def test_keyword_and_nested_inputs_and_masks():
    args = ({"ids": torch.tensor([[1, 2, 3], [4, 0, 2]]), "table": noise(5, 4)},)
    kwargs = {"scale": 2.0, "attention_mask": torch.ones(2, 3, dtype=torch.int64)}
    program = torch.onnx.export(Attend().eval(), args, kwargs=kwargs, verbose=False)
    reordered = dict(reversed(kwargs.items()))
    options = {"kwargs": reordered, "onnx_model": program, "inputs": [{"batch": args[0], **kwargs}]}
    (finding,) = nanfix.check(Attend(), args, **options).findings
    assert finding.fix == "attention"
    nanfix.assert_matches(Attend(), args, kwargs=kwargs)


def test_a_dict_as_the_last_argument():
    model = Function(lambda batch: batch["a"].amax(1))
    assert [each.fix for each in nanfix.check(model, ({"a": X},), only=[]).findings] == ["amax"]


def test_a_fault_inside_a_branch_is_placed_at_it():
    def function(x):
        return torch.cond(x[0, 0] > 0, lambda x: x.amax(1), lambda x: x.amin(1), (x,))

    (finding,) = check_stock(function, X).findings
    assert finding.op == "cond"


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_rounding_in_a_sound_model_is_no_finding(dtype):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    head = [torch.nn.Linear(32, 1), torch.nn.Sigmoid()]
    report = nanfix.check(
        torch.nn.Sequential(encoder, *head).to(dtype), noise(2, 5, 32, dtype=dtype)
    )
    assert report.ok, str(report)
    assert report.compared > 10


def test_tolerances_are_obeyed():
    model = Function(lambda x: x.nan_to_num(0, 0, 0) * 0.999995)
    program = stock(model, X)
    assert nanfix.check(model, X, onnx_model=program).ok
    (finding,) = nanfix.check(model, X, onnx_model=program, rtol=1e-7, atol=0).findings
    assert finding.op == "aten.mul.Tensor"


def test_inputs_that_eager_rejects_are_skipped():
    model = Function(lambda x: F.binary_cross_entropy(x, torch.ones_like(x)))
    report = nanfix.check(model, X.sigmoid())
    assert report.ok, str(report)
    assert "Skipped, since eager rejects it" in str(report)


@pytest.mark.parametrize("function", [lambda x: x[:0], torch.rand_like], ids=["empty", "random"])
def test_comparing_nothing_fails(function):
    with pytest.raises(AssertionError, match="Nothing was compared"):
        nanfix.assert_matches(Function(function), X)


@pytest.mark.thorough
def test_another_models_weights_are_a_finding():
    other = normalizer()
    other[2].weight.data += 0.1
    program = nanfix.export(other, (X,), verbose=False)
    assert not nanfix.check(normalizer(), X, onnx_model=program.model_proto).ok
    assert not nanfix.check(normalizer(), X, onnx_model=program).ok


class Restless(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.frozen = torch.nn.BatchNorm1d(4), torch.nn.Dropout().eval()
        self.register_buffer("steps", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.steps += 1
        random.random(), np.random.rand(), torch.rand(1)
        return self.frozen(self.norm(x.mul_(2))).amax(1)


def test_leaves_everything_as_it_was():
    def state():
        flags = [module.training for module in model.modules()]
        tensors = [x, torch.get_rng_state(), *model.state_dict().values()]
        generators = (random.getstate(), np.random.get_state()[1:3][1])
        return copy.deepcopy((flags, model.calls, generators, [each.tolist() for each in tensors]))

    model, x = Restless(), X.clone()
    before = state()
    report = nanfix.check(model, x, only=[])
    assert [finding.op for finding in report.findings] == ["aten.amax.default"]
    assert state() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": [noise(5, 4)]}, r"inputs\[0\]: 'input' has shape \[5, 4\]"),
        ({"inputs": [X.double()]}, "has dtype torch.float64"),
        ({"inputs": [(X, X)]}, "has 2 values, not 1"),
        ({"runtime": "TPUExecutionProvider"}, "'TPUExecutionProvider' is not available"),
        ({"rtol": -1}, "0 or more"),
        ({"onnx_model": onnx.ModelProto()}, "can't load"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        nanfix.check(normalizer(), X, **options)
