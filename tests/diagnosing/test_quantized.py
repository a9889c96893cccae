"""int8 files. Each list is proved by quantizing again with ONNX Runtime."""

import functools

import numpy as np
import pytest
from onnxruntime.quantization import QuantFormat

import onnxscript_nanfix as nanfix
from tests.diagnosing.quantizing import excluded, head, quantized
from tests.models import noise, parsed

FORMATS = [QuantFormat.QDQ, QuantFormat.QOperator]


def dense(outlier=1):
    w = noise(32, 32, seed=2) / 6
    w[:, 0] *= outlier
    last = noise(32, 16) / 6
    last[0] /= outlier
    model = parsed(
        """g(float[8,32] x) => (float[8,16] y) { [first] a = MatMul(x, u)  [act] r = Relu(a)
        [second] b = Gemm(r, w, c)  [squash] t = Sigmoid(b)  [third] y = MatMul(t, v) }""",
        **{"u": noise(32, 32) / 6, "w": w, "c": noise(32), "v": last},
    )
    return model, [{"x": noise(8, 32, seed=seed)} for seed in range(3)]


@pytest.fixture
def quantize(tmp_path):
    return functools.partial(quantized, tmp_path)


def error(model, original, inputs, columns=slice(None)):
    actual, expected = (np.array(nanfix.run(m, inputs))[..., columns] for m in (model, original))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("with_original", [True, False])
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_boxes_and_scores_under_one_scale(quantize, form, with_original):
    model, inputs = head()
    int8, scores = quantize(model, inputs, form), slice(4, None)
    report = nanfix.diagnose(int8, inputs, reference=model if with_original else None)
    assert excluded(report) == ["join"] and report.findings[0].node == "join"
    assert error(int8, model, inputs, scores) > 0.5
    again = quantize(model, inputs, form, nodes_to_exclude=excluded(report))
    assert error(again, model, inputs, scores) < 0.03
    assert nanfix.diagnose(again, inputs, reference=model if with_original else None).ok


@pytest.mark.parametrize("with_original", [True, False])
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_a_file_that_saturates_everywhere(quantize, form, with_original):
    model, inputs = dense()
    calibration = [{"x": each["x"] / 20} for each in inputs]
    int8 = quantize(model, calibration, form)
    report = nanfix.diagnose(int8, inputs, reference=model if with_original else None)
    again = quantize(model, calibration, form, nodes_to_exclude=excluded(report))
    assert error(int8, model, inputs) > 0.2 and error(again, model, inputs) < 0.1


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", [*FORMATS, "dynamic"], ids=str)
def test_a_sound_file(quantize, form, per_channel):
    model, inputs = dense()
    int8 = quantize(model, inputs, form, per_channel=per_channel)
    for reference in (None, model):
        report = nanfix.diagnose(int8, inputs, reference=reference)
        assert report.ok, str(report)


@pytest.mark.parametrize("form", [*FORMATS, "dynamic"], ids=str)
def test_a_weight_with_an_outlier(quantize, form):
    model, inputs = dense(outlier=300)
    report = nanfix.diagnose(quantize(model, inputs, form), inputs, reference=model)
    assert next(iter(report.findings[0].costs)).startswith("second")
    again = quantize(model, inputs, form, nodes_to_exclude=excluded(report))
    assert error(again, model, inputs) < 0.1 and "first" not in excluded(report)


def test_your_own_tolerance_lengthens_the_list(quantize):
    model, inputs = dense()
    int8 = quantize(model, inputs, QuantFormat.QDQ)
    report = nanfix.diagnose(int8, inputs, reference=model, rtol=0, atol=1e-4)
    again = quantize(model, inputs, QuantFormat.QDQ, nodes_to_exclude=excluded(report))
    assert error(again, model, inputs) < 1e-4


def test_an_offset_of_the_logits_hides_nothing():
    text = "g(float[1,200] x) => (float[1,200] y) {{ {}  y = Sub(a, k) }}"
    rounding = "q = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(q, scale, zero)"
    model = parsed(text.format("a = Identity(x)"), k=np.float32(10))
    int8 = parsed(text.format(rounding), k=np.float32(10), scale=np.float32(2), zero=np.int8(0))
    assert nanfix.diagnose(int8, [{"x": noise(1, 200)}], reference=model).findings


@pytest.mark.parametrize("with_original", [True, False])
def test_an_input_that_was_calibrated_without_negative_numbers(quantize, with_original):
    model, inputs = dense()
    int8 = quantize(model, [{"x": abs(each["x"])} for each in inputs], QuantFormat.QDQ)
    report = nanfix.diagnose(int8, inputs, reference=model if with_original else None)
    assert "first" in excluded(report)


def linear_layers():
    """As torch exports `nn.Linear`, with an outlier that the next layer takes back."""
    w, last = noise(32, 32) / 6, noise(16, 32) / 6
    w[0], last[:, 0] = w[0] * 300, last[:, 0] / 300
    text = """g(float[8,32] x) => (float[8,16] y) { [first] a = Gemm<transB=1>(x, w, c)
        t = Tanh(a)  [second] y = Gemm<transB=1>(t, v) }"""
    return parsed(text, w=w, c=noise(32), v=last), [{"x": noise(8, 32)}]


def test_a_linear_layer_whose_weight_the_quantizer_transposes(quantize):
    model, inputs = linear_layers()
    # With weights of 8 bits, MatMulInteger saturates on a processor without VNNI.
    quantize = functools.partial(quantize, reduce_range=True)
    report = nanfix.diagnose(quantize(model, inputs, "dynamic"), inputs, reference=model)
    assert excluded(report) == ["first_MatMul"]
    again = quantize(model, inputs, "dynamic", nodes_to_exclude=excluded(report))
    assert error(again, model, inputs) < 0.05


@pytest.mark.parametrize("form", [*FORMATS, "dynamic"], ids=str)
def test_nodes_without_names_get_no_list(quantize, form):
    model, inputs = dense(outlier=300)
    for node in model.graph.node:
        node.ClearField("name")
    report = nanfix.diagnose(quantize(model, inputs, form), inputs, reference=model)
    assert report.findings[0].fix is None and "confirmed" not in str(report)


def test_it_says_where_it_has_no_advice():
    text = """g(float[2,32] x) => (float[2,4] y) {
        y = com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=32>(x, w, scales) }"""
    model = parsed(text, w=np.full((4, 1, 16), 0x9A, np.uint8), scales=np.ones(4, np.float32))
    assert any("no advice for MatMulNBits" in each for each in nanfix.diagnose(model).not_examined)
