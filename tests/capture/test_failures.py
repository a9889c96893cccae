"""The first lines of the error, for programs that can't be captured."""

import inspect
import math

import pytest
import torch
import torch.ao.quantization as tq
from torch import nn
from torch.jit._script import script  # torch 2.16 has no public name for it.

import onnxscript_nanfix as nanfix
from e2e.capture.models import Holding
from e2e.harness import Function

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.ones(2, 3)
ROUTE = ("dynamo=False", "onnxscript-nanfix repair", "onnxscript-nanfix check --onnx")


def message(model, **options):
    with pytest.raises(torch.onnx.OnnxExporterError) as caught:
        nanfix.export(model, (X,), verbose=False, **options)
    return str(caught.value)


def with_a_float(x):
    return x / math.gamma(float(x.max()))


def with_a_library(x):
    return torch.from_numpy(x.numpy().clip(0, 1).tobytes())


def with_an_open_size(x):
    return x[x > 0].unfold(0, 2, 1).chunk(2)


@pytest.mark.parametrize(
    ("function", "cause", "rewrite"),
    [
        (with_a_float, "takes a float out of a tensor", "Keep it a tensor"),
        (with_a_library, "leaves torch", "with torch's operators"),
        (with_an_open_size, "a size or a number that depends on the data", "torch._check"),
    ],
)
def test_the_line_the_cause_and_the_rewrite(function, cause, rewrite):
    source, start = inspect.getsourcelines(function)
    first, quoted, advice, _, heading, *report = message(Function(function)).splitlines()
    assert (
        first.startswith(f"Can't capture the model at {__file__}:{start + 1}: ") and cause in first
    )
    assert quoted.strip() == source[1].strip()
    assert rewrite in advice
    assert heading == "torch's own report:" and "step 1/3" in report[0]


class Broadcasting(nn.Module):
    def forward(self, x):
        y = x.clone()
        y[..., ::2] = x[x > 0][:1]
        return y


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.11 captures it, and rightly")
def test_an_assumption_that_torch_refutes_itself():
    axes = ({0: "rows", 1: "columns"},)
    with pytest.raises(torch.onnx.OnnxExporterError) as caught:
        nanfix.export(Broadcasting(), (torch.ones(4, 6),), dynamic_shapes=axes, verbose=False)
    first, start = str(caught.value).splitlines()[0], inspect.getsourcelines(Broadcasting)[1]
    assert first.startswith(f"Can't capture the model at {__file__}:{start + 3}: torch has assumed")


class Box:
    def __init__(self, x):
        self.x = x


def test_an_output_of_an_unknown_class():
    first, advice = message(Function(Box)).splitlines()[:2]
    assert "which tensors a" in first and "Box holds" in first
    assert "register_dataclass" in advice


class Looping(nn.Module):
    def forward(self, x):
        while x.sum() < 100:
            x = x * 2
        return x


def test_torchscript_and_the_old_exporter_get_the_route_that_works():
    scripted = script(Looping())
    first = message(Holding(lambda m, x: m.part(x), part=scripted)).splitlines()[0]
    assert "its submodule 'part' is TorchScript" in first
    with pytest.raises(ValueError, match="dynamo=False selects") as caught:
        nanfix.export(Looping(), (X,), dynamo=False)
    for text in (first, message(scripted), str(caught.value)):
        assert all(step in text for step in ROUTE)


def test_quantized_models():
    model = nn.Sequential(tq.QuantStub(), nn.Linear(3, 2), tq.DeQuantStub())
    model.qconfig = tq.get_default_qat_qconfig()
    model = tq.prepare_qat(model)
    model(X)
    assert "disable_observer" in message(model.eval())
    first = message(tq.convert(model)).splitlines()[0]
    assert "already converted to int8" in first and "before convert()" in first
