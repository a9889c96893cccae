"""The default target cures the faults that were read, on a runner that imitates them."""

import numpy as np
import onnx.parser
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import contract, harness
from e2e.contract import INF, NAN
from e2e.cuda import imitation
from e2e.runtimes.exports import run
from onnxscript_nanfix.measuring.probe import probes
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.targets import get_target, read
from onnxscript_nanfix.targets.target import DTYPES

LIMIT = torch.finfo(torch.float32).max
TIED = (harness.noise(2, 700) * 2).round()
WILD = torch.tensor([NAN, INF, LIMIT, 1.0, 0.0, -LIMIT, -INF])[TIED.long() % 7]
CASES = {
    "a NaN": ("x.sort(stable=True)", torch.tensor([1.0, NAN, 2.0])),
    "minus infinity": ("x.topk(3)", torch.tensor([1.0, -INF, 2.0])),
    "ties": ("x.sort(stable=True)", TIED),
    "descending ties": ("x.T.sort(dim=0, stable=True, descending=True)", TIED.half()),
    "special ties": ("[*x.sort(stable=True), x.argsort(stable=True, descending=True)]", WILD),
    "integer ties": ("x.argsort(stable=True)", TIED.long() + 2**60),
    "float64 ties": ("x.argsort(stable=True)", TIED.double() * 1e-13 + 1),
}


def problems(source, x, door, runner):
    model = harness.Function(harness.expressions([source]))
    actual = run(runner, harness.export_program(model, (x,), door).model_proto, [x])
    pairs = zip(actual, contract.arrays(model(x)), strict=True)
    return [found for pair in pairs if (found := contract.difference(*pair, ulp=0))]


@pytest.mark.parametrize(("source", "x"), CASES.values(), ids=CASES)
def test_sorting(provider, source, x):
    assert not problems(source, x, "export", OnnxRuntime(provider))
    assert not problems(source, x, "export", imitation.run)


@pytest.mark.parametrize("name", ["a NaN", "ties"])
def test_the_imitation_spoils_the_stock_export(name):
    assert problems("x.sort()", CASES[name][1], "stock", imitation.run)


FAULTS = [each for each in read.FAULTS[read.CUDA] if each[1] != DTYPES["bfloat16"]]


@pytest.mark.thorough
@pytest.mark.parametrize(("op_type", "dtype", "symptom"), FAULTS, ids=str)
def test_measure_would_find_it_and_repair_cures_it(op_type, dtype, symptom):
    def shown(change):
        tried = [each for each in probes(op_type, dtype) if each.feeds[0]["x0"].size < 10_000]
        return {
            found
            for probe in tried
            for model in [change(probe.model())]
            for found in probe.symptoms([imitation.run(model, each) for each in probe.feeds])
        }

    assert symptom.removeprefix("long_") in shown(lambda model: model)
    assert not shown(nanfix.repair) - {"digits"}


@pytest.mark.parametrize(("k", "length"), [(0, 0), (0, 300), (1, 1), (7, 300), (300, 300)])
@pytest.mark.parametrize("largest", [0, 1])
def test_a_repaired_top_k_of_any_size(provider, k, length, largest):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 11]>
        g(float[n, 2] x, int64[1] k) => (float[m, 2] y, int64[m, 2] i)
        {{ y, i = TopK<axis = -2, largest = {largest}>(x, k) }}""")
    x = TIED.T[:length].contiguous().numpy()
    expected = np.argsort(-x if largest else x, 0, kind="stable")[:k]
    for runner in [OnnxRuntime(provider), imitation.run][: 1 + bool(k)]:
        values, indices = runner(nanfix.repair(model), {"x": x, "k": np.array([k])})
        np.testing.assert_array_equal(indices, expected, strict=True)
        np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 0), strict=True)


def test_a_target_says_what_was_read(tmp_path):
    get_target("portable").save(tmp_path / "target.json")
    text = " ".join(str(get_target(tmp_path / "target.json")).split())
    assert "Read from ONNX Runtime's CUDA kernels: TopK (inf), TopK (long_ties), Sign (nan)" in text
    assert "Read from" not in str(get_target("openvino"))
