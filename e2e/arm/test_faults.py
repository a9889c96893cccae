"""The faults that only the Arm kernels have. `nox -s e2e-arm` runs these on them."""

import numpy as np
import onnx.parser
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.contract import INF, NAN
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')


@pytest.mark.parametrize("door", harness.DOORS)
@pytest.mark.parametrize("length", [3, 40])
def test_a_row_of_minus_infinity(export, door, length):
    x = harness.noise(3, length)
    x[0], x[1, 1] = -INF, -INF
    calls = ["x.softmax(-1)", "x.log_softmax(-1)", "aten._safe_softmax(x, -1)"]
    export(harness.expressions(calls), x, door=door).check(ulp=16, scale=1e-30)


def test_attention_does_not_ask_softmax_for_its_dead_rows(provider):
    x, mask = harness.noise(1, 1, 3, 4), torch.tensor([[0.0] * 3, [-INF] * 3, [0, INF, 0]])
    model = harness.Function(
        lambda x, mask: torch.nn.functional.scaled_dot_product_attention(x, x, x.tanh(), mask)
    )
    proto = harness.export_program(model, (x, mask), "export").model_proto
    (softmax,) = (node for node in proto.graph.node if node.op_type == "Softmax")
    # Like the kernel for SVE, this one gives finite weights to any row.
    position, scores = list(proto.graph.node).index(softmax), softmax.input[0]
    for name, end in (("low", -88), ("high", 88)):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(end), name))
    softmax.input[0] = "clipped"
    clip = onnx.helper.make_node("Clip", [scores, "low", "high"], ["clipped"])
    proto.graph.node.insert(position, clip)
    (actual,) = harness.load(proto, provider)((x, mask))
    np.testing.assert_allclose(actual, model(x, mask), rtol=1e-5)
    assert not actual[0, 0, 1].any() and np.isnan(actual[0, 0, 2]).all()


@pytest.mark.parametrize("outputs", ["", ", int64[1, 1, 3] i"], ids=["unused", "used"])
def test_the_indices_of_a_float16_max_pool(provider, outputs):
    model = parsed(f"""g(float16[1, 1, 6] x) => (float16[1, 1, 3] y{outputs})
        {{ y, i = MaxPool<kernel_shape = [2], strides = [2]>(x) }}""")
    x = np.float16([[[1, NAN, 3, 2, -INF, -INF]]])
    for runtime in (OnnxRuntime(provider), OnnxRuntime(provider, optimize=False)):
        values, *indices = runtime(nanfix.repair(model), {"x": x})
        np.testing.assert_array_equal(values, [[[NAN, 3, -INF]]])
        assert [each.tolist() for each in indices] == [[[[1, 2, 4]]]] * bool(outputs)


def test_only_a_clip_whose_bound_can_be_nan_is_guarded(provider):
    free = parsed("g(float[2] x, float a, float b) => (float[2] y) { y = Clip(x, a, b) }")
    feeds = {"x": np.float32([-1, 9]), "a": np.array(NAN, np.float32), "b": np.array(6, np.float32)}
    np.testing.assert_array_equal(OnnxRuntime(provider)(nanfix.repair(free), feeds), [[-1, 6]])
    relu6 = parsed("""g(float[2] x) => (float[2] y) <float a = {0}, float b = {6}>
        { y = Clip(x, a, b) }""")
    assert nanfix.repair(relu6) == relu6
