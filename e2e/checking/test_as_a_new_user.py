"""check() on what a new user brings: caches, tokens, detectors and files of other exporters."""

import copy
import io
import re

import onnx
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.quantization import quantize_dynamic
from torch.jit._script import script  # torch 2.16 has no public name for it.
from torch.jit._trace import trace

import onnxscript_nanfix as nanfix
from e2e.harness import Function, noise
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime

X = noise(3, 4)
pytestmark = pytest.mark.filterwarnings("ignore")


def stock(model, *args, **options):
    return torch.onnx.export(model, args, verbose=False, **options)


def torchscript(model, *args, **options):
    torch.onnx.export(model, args, file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


class Decoder(torch.nn.Module):
    """As transformers does, it takes a mask that is too long."""

    def forward(self, x, mask, past):
        layers = []
        for keys, values in past:
            keys, values = (torch.cat([each, x[:, None]], 2) for each in (keys, values))
            seen = mask[:, None, None, : keys.shape[2]].bool()
            x = F.scaled_dot_product_attention(x[:, None], keys, values, seen)[:, 0]
            layers.append((keys, values))
        return x, layers


def decoding(layers, batch=2, new=2, old=2):
    past = [tuple(noise(batch, 1, old, 4, seed=2 * n + i) for i in (0, 1)) for n in range(layers)]
    args = noise(batch, new, 4), torch.ones(batch, old + new, dtype=torch.int64), past
    cached = {0: "batch", 2: "past"}
    return args, ({0: "batch", 1: "new"}, {0: "batch", 1: "total"}, [(cached, cached)] * layers)


def test_a_mask_stays_as_long_as_the_cache_and_the_new_tokens():
    args, axes = decoding(1)
    names = ["x", "mask", "keys", "values"]
    flat = dict(zip(names, [axes[0], axes[1], *axes[2][0]], strict=True))
    file = torchscript(Decoder(), *args, input_names=names, dynamic_axes=flat)
    report = nanfix.check(Decoder(), args, onnx_model=file, ignore=["nan", "inf", "padding"])
    assert report.ok, str(report)
    sizes = [list(map(int, re.findall(r"\d+", each))) for each in report.shapes]
    assert all(each[4] == each[1] + each[7] for each in sizes)
    assert all(len({each[axis] for each in sizes}) > 3 for axis in (0, 1, 7))


@pytest.mark.thorough
def test_reports_have_the_names_of_the_file_and_short_lines():
    args, axes = decoding(3)
    names = ["embeddings", "attention_mask", *(f"past_key_values.{n}.tensor" for n in range(6))]
    program = nanfix.export(Decoder(), args, dynamic_shapes=axes, input_names=names, verbose=False)
    ignore = ["zeros", "magnitudes", "nan", "inf"]
    report = nanfix.check(Decoder(), args, onnx_model=program, ignore=ignore)
    assert report.ok, str(report)
    assert "attention_mask with left padding (0)" in report.inputs
    assert "past_key_values.0.tensor and 5 more [2, 1, 2, 4]" in report.shapes[0]
    assert max(map(len, str(report).splitlines())) < 400


class Pooled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 4, padding_idx=7)

    def forward(self, ids):
        pooled = self.embedding(ids).sum(1)
        return pooled / (pooled.norm(dim=-1, keepdim=True) + 1e-8)


def test_a_row_of_padding_tokens_shows_a_deleted_epsilon():
    model, ids = Pooled().eval(), torch.tensor([[11, 12, 13], [14, 15, 16]])
    (finding,) = nanfix.check(model, ids, onnx_model=stock(model, ids)).findings
    assert (finding.fix, finding.input) == ("epsilon", "ids with a row of token 7")
    assert "ids with other tokens" in nanfix.check(model, ids).inputs


@torch.no_grad()
def test_eager_is_as_the_caller_runs_it():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1).eval(), noise(2, 5, 8)
    kwargs = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    program = stock(model, x, kwargs=kwargs)
    report = nanfix.check(model, x, kwargs=kwargs, onnx_model=program, ignore=["nan", "inf"])
    assert "the example" in [finding.input for finding in report.findings]


def test_a_model_that_asks_for_the_grad_mode():
    model = Function(lambda x: x * (2 if torch.is_grad_enabled() else 3))
    with torch.no_grad():
        tripling = stock(model, X)
        assert nanfix.check(model, X, onnx_model=tripling).ok
    assert not nanfix.check(model, X, onnx_model=tripling).ok


class Peak(torch.nn.Module):
    def forward(self, x):
        return x.amax(1, keepdim=True)


def network(middle):
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Tanh(), middle)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), block, torch.nn.Softsign()).eval()


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["eager", "scripted", "traced"])
def test_a_file_of_the_torchscript_exporter_that_repair_cures(form):
    model = network(Peak())
    model[0] = torch.nn.Identity()
    file = torchscript(model, X)
    if form != "eager":
        model = script(model) if form == "scripted" else trace(model, X)
    (finding,) = nanfix.check(model, X, onnx_model=file).findings
    assert (finding.module, finding.node, finding.fix) == ("1.1", "/1/1.1/ReduceMax", "repair()")
    assert nanfix.check(model, X, onnx_model=nanfix.repair(file)).ok


def test_a_wrong_translation_in_a_file_of_the_torchscript_exporter():
    model = network(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LogSigmoid()))
    model[1][1][0].weight.data *= 200
    report = nanfix.check(model, X, onnx_model=torchscript(model, X))
    assert (report.findings[0].module, report.findings[0].fix) == ("1.1.1", "export()")


@pytest.mark.thorough
def test_export_is_not_named_for_a_fault_that_it_shares():
    def softsign_for_tanh(file, feeds):
        file = copy.deepcopy(file)
        for node in (each for each in file.graph.node if each.op_type == "Tanh"):
            node.op_type = "Softsign"
        return OnnxRuntime()(file, feeds)

    model, ignore = network(torch.nn.Identity()), ["nan", "inf", "magnitudes", "zeros"]
    options = {"onnx_model": torchscript(model, X), "runtime": softsign_for_tanh, "ignore": ignore}
    (finding,) = nanfix.check(model, X, **options).findings
    assert finding.module == "1.0" and finding.fix != "export()"


def test_a_scripted_module_without_a_file_is_told_the_way():
    with pytest.raises(Exception, match="dynamo=False"):
        nanfix.check(script(network(Peak())), X)


def detect(x, factor=2):
    scores = x.sum(1)
    found = x[scores > 12] * factor
    return found, (scores > 12).sum()


@pytest.mark.thorough
def test_inputs_are_made_that_fill_an_output():
    wrong = nanfix.export(Function(lambda x: detect(x, 3)), (X,), verbose=False)
    options = {"onnx_model": wrong.model_proto, "ignore": ["nan", "inf"]}
    report = nanfix.check(Function(detect), -X.abs() * 1e-6, **options)
    assert report.findings[0].input.startswith("noise of")


def test_outputs_that_nothing_fills_are_not_ok():
    model = Function(lambda x: detect(x.tanh()))
    report = nanfix.check(model, X, dynamic_shapes=(({0: "n"},),))
    assert not (report.ok or report.findings) and "always empty" in str(report)
    assert not nanfix.check(Function(lambda x: (-x.abs() - 1).sqrt()), X).ok


def test_an_int8_file_is_not_blamed_on_an_epsilon(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), Function(lambda x: x + 1)).eval()
    x = noise(2, 3, 4)
    file = stock(model, x).model_proto
    del file.graph.value_info[:]
    quantize_dynamic(file, tmp_path / "int8.onnx")
    (finding,) = nanfix.check(model, x, onnx_model=tmp_path / "int8.onnx").findings
    assert (finding.op, finding.fix) == ("quantization", None)


def test_a_fix_is_named_only_if_it_cures_the_guilty_operator():
    model = Function(lambda x: x.sum(1) + 1)
    file = stock(model, X).model_proto
    next(node for node in file.graph.node if node.op_type == "ReduceSum").op_type = "ReduceMean"
    (finding,) = nanfix.check(model, X, onnx_model=file).findings
    assert (finding.op, finding.fix) == ("aten.sum.dim_IntList", None)
