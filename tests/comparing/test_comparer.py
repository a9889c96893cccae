"""What "matches" means, in the commands that need only a file."""

import numpy as np
import onnx
import pytest

import onnxscript_nanfix as nanfix
from onnxscript_nanfix.cli import main
from tests.models import noise, parsed

f16, f32 = np.float16, np.float32


def scaled(factor, kind="float", shape="4,8"):
    dtype = {"float": f32, "float16": f16}[kind]
    text = f"g({kind}[{shape}] x) => ({kind}[{shape}] y) {{ [scale] y = Mul(x, k) }}"
    return parsed(text, k=np.asarray(factor, dtype))


@pytest.mark.parametrize("x", [np.zeros((0, 8)), np.full((4, 8), np.nan)], ids=["empty", "NaN"])
def test_nothing_compared_is_not_ok(x, tmp_path):
    model = scaled(2, shape="n,8")
    report = nanfix.diagnose(model, [{"x": f32(x)}])
    assert not (report.ok or report.findings) and "empty or all NaN" in str(report)
    with pytest.raises(ValueError, match=r"Nothing can be verified|holds a NaN"):
        nanfix.to_float16(model, [{"x": f32(x)}])
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", f32(x))
    assert main(["diagnose", str(tmp_path / "m.onnx"), f"--inputs={tmp_path / 'x.npy'}"]) == 2


def test_a_made_up_input_fills_the_outputs():
    text = "g(float[64] x) => (float[n] y) { keep = Greater(x, k)  y = Compress(x, keep) }"
    report = nanfix.diagnose(parsed(text, k=f32(20)), reference=parsed(text, k=f32(10)))
    assert report.findings[0].op == "Greater"


def classifier(kind="float", classes=2):
    text = f"""g({kind}[n,{classes}] x) => (int64[n] y) {{
        [scores] s = MatMul(x, w)  y = ArgMax<axis=1, keepdims=0>(s) }}"""
    w = np.eye(classes, dtype={"float": f32, "float16": f16}[kind])
    w[0, 1] = 1
    return parsed(text, w=w)


@pytest.mark.parametrize("classes", [2, 10])
def test_one_wrong_label_in_each_run(classes):
    inputs = [{"x": f32([[3000 + 2 * n, 0.9, *[0] * (classes - 2)]])} for n in range(20)]
    converted = nanfix.to_float16(classifier(classes=classes), inputs)
    assert [each[0].item() for each in nanfix.run(converted, inputs)] == [1] * 20
    report = nanfix.diagnose(classifier("float16", classes), [{"x": f16(inputs[0]["x"])}])
    assert [each.node for each in report.findings] == ["scores"]


def test_a_tie_may_go_either_way_if_rounding_has_made_it():
    text = "g(float[1,2] x) => (int64[1,1] y) { s = Mul(x, w)  y = ArgMax<axis=1>(s) }"
    model, other = (parsed(text, w=f32([1, last])) for last in (1, 1 + 2**-23))
    report = nanfix.diagnose(other, [{"x": f32([[5, 5]])}], reference=model)
    assert report.ok and "A tie went the other way" in str(report)


def test_rare_near_ties_do_not_keep_a_product_in_float32():
    model, x = classifier(classes=10), noise(2000, 10)
    x[0] = [4, 1e-3, *[0] * 8]
    converted = nanfix.to_float16(model, [{"x": x}])
    assert converted.graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    assert nanfix.run(converted, [{"x": x}])[0][0][0] == 0
    assert nanfix.diagnose(converted, [{"x": x}], reference=model).ok


@pytest.mark.parametrize(("axis", "rows"), [(2, 8), (1, 8), (2, 1)])
def test_scores_beside_boxes(axis, rows):
    def shape(columns):
        return [1, rows, columns] if axis == 2 else [1, columns, rows]

    model = parsed(
        f"""g(float{shape(4)} box, float{shape(1)} a, float{shape(1)} b) => (float{shape(5)} y) {{
        d = Sub(a, b)  s = Sigmoid(d)  p = Mul(box, k)  y = Concat<axis={axis}>(p, s) }}""",
        k=f32(640),
    )
    logits = 8600 + 100 * noise(*shape(1))
    inputs = [{"box": abs(noise(*shape(4))) + 0.3, "a": logits, "b": logits + 0.7}]
    ((actual,),), ((expected,),) = (
        nanfix.run(each, inputs) for each in (nanfix.to_float16(model, inputs), model)
    )
    np.testing.assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize("runtime", ["strict", "onnxruntime"])
def test_probabilities_near_zero_are_no_alarm(runtime):
    text = "g(float[n] x) => (float[n] y) { a = Mul(x, k)  y = Sigmoid(a) }"
    inputs = [{"x": f32(np.linspace(-20, -16, 64))}]
    assert nanfix.diagnose(parsed(text, k=f32(0.9432)), inputs, runtime=runtime).ok


def test_other_small_outputs_count_at_their_own_scale():
    report = nanfix.diagnose(scaled(3e-8), [{"x": noise(4, 8)}], reference=scaled(9e-8))
    assert report.findings[0].node == "scale"


def test_an_error_of_a_quarter_is_a_finding():
    text = "g(float16[2] x) => (float16[2] y) { [up] a = Add(x, k)  y = Sub(a, k) }"
    report = nanfix.diagnose(parsed(text, k=f16(1024)), [{"x": f16([1.4, 1.4])}])
    assert [(each.node, each.fix) for each in report.findings] == [("up", "to_float16()")]


@pytest.mark.parametrize(
    "node",
    [
        "n = RandomNormalLike(a)",
        "n = RandomUniformLike<low=-1.0>(a)",
        "n = RandomNormal<shape=[1,64]>()",
        "p = Sigmoid(x)  n = Bernoulli(p)",
        "d = Multinomial<sample_size=64>(x)  n = Cast<to=1>(d)",
    ],
)
def test_both_sides_get_the_same_noise(node):
    text = f"g(float[b,64] x) => (float[b,64] y) {{ a = MatMul(x, w)  {node}  y = Add(a, n) }}"
    model, inputs = parsed(text, w=noise(64, 64) / 8), [{"x": noise(1, 64)}]
    assert nanfix.diagnose(model, inputs).ok
    converted = nanfix.to_float16(model, inputs)
    assert converted.graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    assert not np.array_equal(*(each[0] for each in nanfix.run(converted, inputs * 2)))
    assert not nanfix.diagnose(parsed(text, w=noise(64, 64)), inputs, reference=model).ok


def test_rtol_and_atol_are_your_own_test():
    inputs = [{"x": noise(4, 8)}]
    for factor, options, is_ok in [
        (1.01, {}, False),
        (1.01, {"rtol": 0.02}, True),
        (1.01, {"rtol": 0, "atol": 0.1}, True),
        (1.00001, {}, True),
        (1.00001, {"rtol": 1e-6, "atol": 0}, False),
    ]:
        assert nanfix.diagnose(scaled(factor), inputs, reference=scaled(1), **options).ok == is_ok
    half = [{"x": f16(noise(4, 8))}]
    assert not nanfix.diagnose(scaled(1.3, "float16"), half, rtol=1e-5, atol=0).ok


def test_a_conversion_keeps_to_your_tolerance():
    text = "g(float[4,8] x) => (float[4,8] y) { a = MatMul(x, w)  y = Tanh(a) }"
    model, inputs = parsed(text, w=noise(8, 8)), [{"x": noise(4, 8)}]
    ((expected,),) = nanfix.run(model, inputs)
    ((actual,),) = nanfix.run(nanfix.to_float16(model, inputs, rtol=0, atol=5e-4), inputs)
    assert np.abs(actual - expected).max() <= 5e-4
    assert (
        np.abs(nanfix.run(nanfix.to_float16(model, inputs), inputs)[0][0] - expected).max() > 5e-4
    )


def test_the_smallest_of_a_gated_state_are_no_band_of_their_own():
    gates = np.float32([*np.geomspace(1, 1e-3, 60), *[3e-5] * 4])
    text = "g(float[64] x) => (float[64] y) { a = Mul(x, gates)  y = Add(a, error) }"
    exact, rounded = (parsed(text, gates=gates, error=np.float32(each)) for each in (0, 1e-6))
    assert nanfix.diagnose(rounded, [{"x": np.ones(64, np.float32)}], reference=exact).ok
