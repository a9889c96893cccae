"""The default target sorts as eager does, on the provider and on the imitation of CUDA."""

import numpy as np
import onnx.parser
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import contract, harness
from e2e.contract import INF, NAN
from e2e.cuda import imitation
from e2e.runtimes.exports import run
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime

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
