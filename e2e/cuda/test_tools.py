"""`measure`, `check`, `diagnose` and `to_float16` on a GPU, and on a model that lives on one."""

import copy

import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.contract import INF, NAN
from e2e.cuda import imitation
from e2e.harness import noise
from onnxscript_nanfix.measuring.measurement import run_measurement
from onnxscript_nanfix.runtimes.onnxruntime import CUDA, OnnxRuntime
from onnxscript_nanfix.runtimes.registry import get_runtime
from onnxscript_nanfix.targets.target import DTYPES


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')


def on_a_gpu(model, feeds):
    """A user's function. `imitation.Hang` would end the test."""
    return imitation.run(model, feeds)


@pytest.fixture(params=[CUDA, on_a_gpu], ids=["provider", "function"])
def runtime(request, cuda):
    return request.param


def test_measure_takes_the_hang_for_a_fault_without_running_it():
    target = run_measurement(get_runtime(on_a_gpu), only=["ScatterElements", "ScatterND"])
    for op_type in ("ScatterElements", "ScatterND"):
        fault = target.faults[op_type, DTYPES["float32"]]
        assert fault.symptoms == {"hang", "nan"} and not fault.uncured


@pytest.mark.parametrize("reduce", ["amax", "prod"])
def test_check_reports_the_input_that_would_hang(runtime, reduce):
    index = torch.tensor([0, 0, 1])
    model = harness.Function(lambda x: x[:2].scatter_reduce(0, index, x, reduce))
    stock = harness.export_program(model, (noise(3),), "stock")
    report = nanfix.check(model, noise(3), onnx_model=stock, runtime=runtime)
    assert not report.ok and "would never return" in " ".join(str(report).split())
    assert nanfix.check(model, noise(3), runtime=runtime).ok


SCATTER = """g(float[3] x, float[3] u, bool c) => (float[3] y) <int64[3] i = {0, 0, 1}> {
    y = If(c) <
        then_branch = t() => (float[3] a) { a = ScatterElements<reduction = "mul">(x, i, u) },
        else_branch = e() => (float[3] b) { b = Identity(x) }> }"""


@pytest.mark.parametrize(
    ("x", "u", "hangs"),
    [
        ([NAN, 1, 1], [1, 1, 1], True),
        ([1, 1, 1], [NAN, 1, 1], True),
        ([0, 1, 1], [INF, 1, 1], True),
        ([1e30, 1, 1], [1e30, 0, 1], True),
        # No update finds these.
        ([1, 1, NAN], [2, 0, NAN], False),
    ],
)
def test_diagnose_stops_only_where_it_would_hang(runtime, x, u, hangs):
    feeds = {"x": np.float32(x), "u": np.float32(u), "c": np.array(True)}
    report = nanfix.diagnose(
        parsed(SCATTER), inputs=[feeds], runtime=runtime, reference="onnxruntime"
    )
    assert ("would never return" in " ".join(str(report).split())) == hangs
    assert report.ok != hangs


MEAN = """g(T[1, 2, n, n] x) => (T[1, 2, 1, 1] y) <int64[2] axes = {2, 3}>
    { a = Abs(x)  [pool] m = ReduceMean(a, axes)  y = Neg(m) }"""
NORM = """g(T[2, 1, 4] x, T[1] s) => (T[2, 1, 4] y)
    { a = Neg(x)  [pool] m = InstanceNormalization(a, s, s)  y = Neg(m) }"""
INSIDE = {
    "a sum": (MEAN, {"x": np.full((1, 2, 128, 128), 8)}),
    "a count": (MEAN, {"x": np.full((1, 2, 256, 256), 0.25)}),
    "a variance": (NORM, {"x": np.reshape([-400, 400, 300, -200] * 2, (2, 1, 4)), "s": [1]}),
}


def typed(case, name, dtype):
    text, feeds = case
    return parsed(text.replace("T[", f"{name}[")), {k: np.array(v, dtype) for k, v in feeds.items()}


@pytest.mark.parametrize("case", INSIDE.values(), ids=INSIDE)
def test_strict_foretells_an_overflow_inside_a_kernel(cuda, case):
    model, feeds = typed(case, "float16", "e")
    (foretold,), (right,) = get_runtime("strict")(model, feeds), OnnxRuntime()(model, feeds)
    np.testing.assert_array_equal(foretold, *cuda(model, feeds))
    assert not np.allclose(foretold, right, 0.1)
    (finding,) = nanfix.diagnose(model, inputs=[feeds]).findings
    assert finding.node == "pool"
    np.testing.assert_allclose(*get_runtime("strict")(nanfix.repair(model), feeds), right, 2e-3)


def test_strict_finds_nothing_in_a_mean_over_an_inner_axis():
    model = parsed("""g(float16[2, 9000, 2] x) => (float16[2, 1, 2] y) <int64[1] axes = {1}>
        { y = ReduceMean(x, axes) }""")
    assert (get_runtime("strict")(model, {"x": np.full((2, 9000, 2), 8, "e")})[0] == 8).all()


@pytest.mark.parametrize("case", INSIDE.values(), ids=INSIDE)
def test_float16_avoids_it_also_on_a_larger_input(cuda, case):
    model, feeds = typed(case, "float", "f")
    sample = feeds | ({"x": feeds["x"][..., :4, :4]} if case[0] is MEAN else {})
    half = nanfix.to_float16(model, inputs=[sample])
    assert any(node.op_type == "Cast" for node in half.graph.node)
    np.testing.assert_allclose(*cuda(half, feeds), *OnnxRuntime()(model, feeds), 4e-3, 4e-3)


class OnAGpu(torch.Tensor):
    """It says that it is on a GPU, and can only be copied from there."""

    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device="cuda:0"
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return OnAGpu(args[0].held)
        if function is torch.ops.aten._to_copy.default and kwargs["device"].type == "cpu":
            return args[0].held.clone()
        raise NotImplementedError(function)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.device = kind(3, 4), torch.device("cpu")
        self.eval()

    def forward(self, x):
        return self.layer(x)[0] + torch.ones(4, device=self.device)


def moved(model):
    model = copy.deepcopy(model)
    weights = {name: nn.Parameter(OnAGpu(x.detach())) for name, x in model.layer.named_parameters()}
    model.layer._parameters.update(weights)
    model.layer._flat_weights = list(weights.values())
    model.layer._flat_weight_refs = [None] * len(weights)
    model.device = torch.device("cuda:0")
    return model


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.thorough)])
def test_a_model_on_a_gpu_is_captured_as_on_the_cpu(kind):
    model, shapes = Recurrent(kind), ({0: "length", 1: "batch"},)
    theirs, example = moved(model), (OnAGpu(noise(5, 2, 3)),)
    before = list(theirs.parameters())
    program = nanfix.export(theirs, example, dynamic_shapes=shapes, verbose=False)
    x = noise(7, 3, 3)
    np.testing.assert_allclose(*harness.load(program.model_proto)([x]), model(x).detach(), 0, 1e-6)
    assert nanfix.check(theirs, example, onnx_model=program, ignore=["shapes", "nan", "inf"]).ok
    assert all(a is b for a, b in zip(before, theirs.parameters(), strict=True))
    assert theirs.device.type == "cuda"
