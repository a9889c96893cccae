"""What published files hold: subgraphs, other domains, state, and constants of every size."""

import io
import logging

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxscript_nanfix as nanfix
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.runtimes.strict import Strict
from tests.models import noise, parsed

HALF, FLOAT, YES = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, np.array(True)
W, X = noise(16, 16) / 4, {"x": noise(2, 16)}
ONE = "g(float[2,16] x) => (float[2,16] y)"
BRANCHES = """g(float[2,16] x, bool c) => (float[2,16] y) { [fork] y = If(c) <
    then_branch = t() => (float[2,16] a) { a = MatMul(x, w) },
    else_branch = e() => (float[2,16] a) { n = Neg(x)  a = MatMul(n, v) }> }"""


def converted(model, inputs, **options):
    """It runs as it is, and under "strict" it is as good as the original."""
    result = nanfix.to_float16(model, inputs, **options)
    runs = (nanfix.run(each, inputs) for each in (result, model))
    for ours, originals in zip(*runs, strict=True):
        for actual, expected in zip(ours, originals, strict=True):
            actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
            assert np.linalg.norm(actual - expected) <= 0.03 * np.linalg.norm(expected)
    assert nanfix.run(result, inputs, runtime="onnxruntime")
    return result


def weights(model):
    return {each.name: each.data_type for each in model.graph.initializer}


@pytest.fixture
def said():
    logger, log = logging.getLogger("onnxscript_nanfix"), io.StringIO()
    logger.addHandler(handler := logging.StreamHandler(log))
    logger.setLevel(logging.INFO)
    yield log.getvalue
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


def test_both_branches_of_an_if():
    result = converted(parsed(BRANCHES, w=W, v=-W), [X | {"c": YES}, X | {"c": ~YES}])
    assert weights(result) == {"w": HALF, "v": HALF}


def test_a_branch_that_no_input_reached_is_named_and_left(said):
    result = converted(parsed(BRANCHES, w=W, v=-W), [X | {"c": YES}])
    assert weights(result) == {"w": HALF, "v": FLOAT}
    assert "else_branch of If 'fork'" in said()
    report = nanfix.diagnose(result, [X | {"c": ~YES}])
    assert "then_branch of If 'fork'" in report.not_examined[0]


def test_an_overflow_inside_an_if_is_cured():
    model = parsed("""g(float16[1,4] x, bool c) => (float16[1,4] y) { y = If(c) <
        then_branch = t() => (float16[1,4] a) {
            q = Mul(x, x)  m = ReduceMean(q)  s = Sqrt(m)  a = Div(x, s) },
        else_branch = e() => (float16[1,4] b) { b = Neg(x) }> }""")
    feeds = {"x": np.float16([[1, 2, 300, 4]]), "c": YES}
    result = nanfix.to_float16(model, [feeds])
    np.testing.assert_allclose(Strict()(result, feeds)[0], feeds["x"] / 150, 1e-2)
    unreached = next(a.g for n in result.graph.node for a in n.attribute if "else" in a.name)
    assert [node.op_type for node in unreached.node] == ["Neg"]


@pytest.mark.parametrize(
    "flow",
    [
        """Loop(n, , x) <body = b(int64 i, bool c, float[2,16] s) => (bool d, float[2,16] t)
            { d = Identity(c)  p = MatMul(x, w)  q = Mul(p, small)  t = Add(s, q) }>""",
        """Scan(x, steps) <num_scan_inputs=1, body = b(float[2,16] s, float e) => (float[2,16] t)
            { p = MatMul(x, w)  q = Mul(p, e)  t = Add(s, q) }>""",
    ],
    ids=["Loop", "Scan"],
)
def test_a_body_is_converted_but_for_what_it_adds_up(flow):
    counts = {"n": np.int64(3), "steps": np.full(3, 0.01, np.float32)}
    result = converted(
        parsed(f"{ONE} {{ y = {flow} }}", w=W, small=np.float32(0.01), **counts), [X]
    )
    assert weights(result)["w"] == HALF
    graph = ir.from_proto(result).graph
    assert next(n for n in graph.all_nodes() if n.op_type == "Add").outputs[0].dtype == FLOAT


def test_the_operators_of_onnx_runtimes_optimizer():
    model = parsed(
        """g(float[1,4,16] x, int32[1,4] mask) => (float[1,4,16] y) {
        a = com.microsoft.Attention<num_heads=2, mask_filter_value=-3.4e38>(x, qkv, b, mask)
        s = com.microsoft.SkipLayerNormalization<epsilon=1e-12>(a, x, gamma, beta)
        p = MatMul(s, w)  y = com.microsoft.BiasGelu(p, beta) }""",
        **{"qkv": noise(16, 48) / 4, "b": noise(48), "gamma": noise(16), "beta": noise(16), "w": W},
    )
    result = converted(model, [{"x": noise(1, 4, 16), "mask": np.int32([[1, 1, 1, 0]])}])
    assert set(weights(result).values()) == {HALF}


@pytest.mark.filterwarnings("ignore:These inputs and outputs need float32")
@pytest.mark.parametrize("io_types", ["keep", "float16"])
def test_state_that_is_fed_back_does_not_stall(said, io_types):
    model = parsed(
        """g(float[2,16] x, float[2,16] state) => (float[2,16] next) { p = MatMul(x, w)
        d = Sub(p, state)  e = Mul(d, k)  next = Add(state, e) }""",
        w=W,
        k=np.float32(1e-3),
    )
    result = nanfix.to_float16(model, [X | {"state": noise(2, 16, seed=1)}], io_types=io_types)
    x = X["x"].astype("float32" if io_types == "keep" else "float16")
    run, state = Strict().load(result), np.zeros((2, 16), np.float32)
    for _ in range(10_000):
        (state,) = run({"x": x, "state": state})
    np.testing.assert_allclose(state, X["x"] @ W, atol=5e-3)
    assert weights(result)["w"] == HALF and "'next' into 'state'" in said()


def test_a_quiet_stream_is_tried_though_calibration_was_loud():
    model = parsed(
        """g(float[2,16] x, float[2,16] h) => (float[2,16] y, float[2,16] hn) { p = MatMul(x, w)
        a = Add(p, four)  b = Sub(a, four)  old = Mul(h, half)  hn = Add(old, b)  y = Neg(hn) }""",
        **{"w": W, "four": np.float32(4), "half": np.float32(0.5)},
    )
    result = converted(model, [X | {"h": noise(2, 16, seed=1)}])
    quiet = {"x": X["x"] / 100, "h": np.zeros((2, 16), np.float32)}
    np.testing.assert_allclose(Strict()(result, quiet)[0], -quiet["x"] @ W, atol=1e-4)


def test_an_output_of_the_same_shape_is_not_taken_for_state(said):
    text = "g(float[2,16] hidden_states) => (float[2,16] y)"
    model = parsed(f"{text} {{ p = MatMul(hidden_states, w)  y = Add(p, hidden_states) }}", w=W)
    converted(model, [{"hidden_states": X["x"]}])
    assert "No node had to stay" in said() and "fed back" not in said()


def test_a_tiny_constant_keeps_no_product_in_float32():
    text = f"{ONE} {{ a = Gemm(x, v, bias)  b = Add(a, tiny)  y = MatMul(b, w) }}"
    result = converted(parsed(text, v=W, w=W, tiny=np.float32(3e-6), bias=noise(16) * 1e-6), [X])
    assert (weights(result)["v"], weights(result)["w"]) == (HALF, HALF)


def test_an_epsilon_reaches_a_logarithm_through_a_product():
    text = f"{ONE} {{ a = Abs(x)  b = Add(a, tiny)  p = MatMul(b, w)  y = Log(p) }}"
    result = converted(parsed(text, w=abs(W), tiny=np.float32(1e-10)), [X])
    assert np.isfinite(Strict()(result, {"x": X["x"] * 0})[0]).all()


@pytest.mark.parametrize("window", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_a_window(window):
    converted(parsed(f"{ONE} {{ w = {window}(n)  y = Mul(x, w) }}", n=np.int64(16)), [X])


def test_a_bitcast_keeps_its_bits():
    text = "g(float[2,16] x) => (int32[2,16] y, float[2,16] z)"
    model = parsed(f"{text} {{ y = BitCast<to=6>(x)  z = MatMul(x, w) }}", 26, w=W)
    bits = OnnxRuntime()(converted(model, [X]), X)[0]
    np.testing.assert_array_equal(bits, X["x"].view(np.int32))


def test_a_bfloat16_file():
    text = "g(bfloat16[2,16] x) => (bfloat16[2,16] y) { p = MatMul(x, w)  y = Relu(p) }"
    model = parsed(text, w=W.astype(ml_dtypes.bfloat16))
    result = converted(model, [{"x": X["x"].astype(ml_dtypes.bfloat16)}])
    assert weights(result) == {"w": HALF} and result.graph.input == model.graph.input


def test_the_callers_nodes_keep_their_order():
    model = ir.from_proto(parsed(f"{ONE} {{ y = Relu(p)  p = MatMul(x, w) }}", w=W))
    nanfix.to_float16(model, [X])
    assert [node.op_type for node in model.graph] == ["Relu", "MatMul"]


@pytest.mark.parametrize("keep", [["/head/MatMul"], ["/head/*"], "/head/*"])
def test_keep(keep):
    model = parsed(f"{ONE} {{ p = MatMul(x, v)  y = MatMul(p, w) }}", v=W, w=W)
    model.graph.node[1].name = "/head/MatMul"
    assert weights(converted(model, [X], keep=keep)) == {"v": HALF, "w": FLOAT}
    with pytest.warns(UserWarning, match="Nothing was converted"):
        assert weights(converted(model, [X], keep=["MatMul"])) == {"v": FLOAT, "w": FLOAT}
    with pytest.raises(ValueError, match=r"no node to keep .* 'tail'"):
        nanfix.to_float16(model, [X], keep=["tail"])


@pytest.mark.filterwarnings("ignore:Adjusted the inputs")
def test_a_cache_crosses_an_if_in_float16_without_a_cast():
    model = parsed(
        """g(float[2,16] x, float[n,16] past, bool c) => (float[m,16] present) { present = If(c) <
        then_branch = t() => (float[m,16] a) { k = MatMul(x, w)  a = Concat<axis=0>(past, k) },
        else_branch = e() => (float[m,16] b) { b = MatMul(x, w) }> }""",
        w=W,
    )
    inputs = [X | {"past": noise(3, 16), "c": each} for each in (YES, ~YES)]
    graph = ir.from_proto(converted(model, inputs, io_types="float16")).graph
    assert [(v.name, v.dtype) for v in (*graph.inputs[:2], *graph.outputs)] == [
        (name, HALF) for name in ("x", "past", "present")
    ]
    assert "Cast" not in {node.op_type for node in graph.all_nodes()}


def test_an_input_that_float16_cannot_hold_keeps_its_type():
    model = parsed(
        """g(float[2,16] x, float[16] mask) => (float[2,16] y)
        { p = MatMul(x, w)  a = Add(p, mask)  y = Softmax(a) }""",
        w=W,
    )
    feeds = X | {"mask": np.float32([0, -3e38] * 8)}
    with pytest.warns(UserWarning, match="need float32, and keep it: mask"):
        result = nanfix.to_float16(model, [feeds], io_types="float16")
    assert [each.type.tensor_type.elem_type for each in result.graph.input] == [HALF, FLOAT]


@pytest.mark.filterwarnings("ignore:Nothing was converted")
@pytest.mark.parametrize(
    ("step", "count"),
    [("p{n} = Pow(v{n}, half)  v{m} = Add(v{n}, p{n})", 40), ("v{m} = Add(v{n}, tiny)", 1200)],
    ids=["exponential", "recursive"],
)
def test_long_chains(step, count):
    steps = " ".join(step.format(n=n, m=n + 1) for n in range(count))
    text = f"g(float[4] v0) => (float[4] y) {{ {steps}  s = Mul(v{count}, v{count})  y = Sqrt(s) }}"
    model = parsed(text, half=np.float32(0.5), tiny=np.float32(1e-7))
    converted(model, [{"v0": np.float32([0, 1, 2, 3])}])


@pytest.mark.thorough
def test_ten_thousand_nodes():
    step = "a{n} = MatMul(v{n}, w{n})  b{n} = Add(a{n}, c)  t{n} = Tanh(b{n})  v{m} = Add(t{n}, v0)"
    steps = " ".join(step.format(n=n, m=n + 1) for n in range(2500))
    matrices = {f"w{n}": noise(8, 8, seed=n) / 4 for n in range(2500)}
    model = parsed(f"g(float[2,8] v0) => (float[2,8] v2500) {{ {steps} }}", c=noise(8), **matrices)
    result = nanfix.to_float16(model, [{"v0": noise(2, 8)}])
    assert set(weights(result).values()) == {HALF}
