"""`measure` finds each fault of the CUDA provider, and `repair` cures it in every form of node."""

import itertools

import ml_dtypes
import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest

import onnxscript_nanfix as nanfix
from e2e.contract import INF, NAN
from e2e.cuda import imitation, target
from e2e.guards.nodes import symptoms
from onnxscript_nanfix.guards._declaration import costly
from onnxscript_nanfix.measuring.probe import probes
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.targets import get_target

CUDA = get_target("cuda")
# The provider has no kernel for these, and doesn't load the bare witness either.
ONLY_IMITATED = {
    (op_type, ir.DataType.BFLOAT16)
    for op_type in ("ConvTranspose", "InstanceNormalization", "QuantizeLinear")
}
RANDOM = np.random.default_rng(0)


def repaired(text, opset=18, **options):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    result = nanfix.repair(model, **options)
    onnx.checker.check_model(result, full_check=True)
    assert nanfix.repair(result, **options) == result
    return model, result


def test_the_target_is_the_measurement_with_what_the_imitation_adds():
    measured, imitated = target.on_the_h100().faults, target.on_the_imitation().faults
    assert CUDA.faults.keys() == measured.keys() | imitated.keys()
    for key, fault in CUDA.faults.items():
        shown = [each[key].symptoms for each in (measured, imitated) if key in each]
        assert fault.symptoms == frozenset().union(*shown) and not fault.uncured, key
        assert fault.symptoms <= get_target("onnxruntime").symptoms(*key, exact=True), key
    # The imitation sums in float64, and so has no drift.
    missed = (
        measured[key].symptoms - imitated.get(key, measured[key]).symptoms for key in measured
    )
    assert frozenset().union(*missed) <= {"digits"}


@pytest.mark.parametrize("name", ["onnxruntime", pytest.param("cuda", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("op_type", sorted({op_type for op_type, _ in CUDA.faults}))
def test_each_witness_is_right_after_repair(cuda, provider, op_type, name):
    absent = {*CUDA.untested, *(ONLY_IMITATED if provider == imitation.CUDA else ())}
    for key in (key for key in CUDA.faults if key[0] == op_type and key not in absent):
        for probe in probes(*key):
            # A sum's last digits are cured only where they can be seen.
            drifts = "digits" in costly(*key) and probe.witness.symptom is None
            model = nanfix.repair(probe.model(), target=name, exact=drifts)
            assert not symptoms(probe, model, cuda), (key, probe.witness.attributes)


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("op_type", ["Sum", "Prod", "Max", "L2", "LogSum", "LogSumExp"])
def test_a_reduction_over_nothing(cuda, op_type, opset):
    has_input = opset >= (13 if op_type == "Sum" else 18)
    given = ("", ", axes") if has_input else (", axes = [0, -1]", "")
    _, model = repaired(
        f"""g(float[a, b, c] x) => (float[b] y, float z) <int64[2] axes = {{0, -1}}> {{
        y = Reduce{op_type}<keepdims = 0{given[0]}>(x{given[1]})
        z = Reduce{op_type}<keepdims = 0>(x) }}""",
        opset,
    )
    y, z = cuda(model, {"x": np.zeros((0, 1, 3), "f")})
    right = np.float32({"Sum": 0, "Prod": 1, "L2": 0}.get(op_type, -INF))
    np.testing.assert_array_equal(y, right[None], strict=True)
    np.testing.assert_array_equal(z, right, strict=True)


@pytest.mark.parametrize(("axes", "noop"), [([0], 0), ([], 0), ([0], 1), ([], 1)])
def test_its_axes_given_at_run_time(cuda, axes, noop):
    bare, model = repaired(f"""g(int64[a, b] x, int64[n] axes) => (int64[c] y)
        {{ y = ReduceMin<keepdims = 0, noop_with_empty_axes = {noop}>(x, axes) }}""")
    for x in (np.zeros((0, 1), np.int64), np.array([[2**60 + 1, -7], [2**60, -(2**62) - 1]])):
        feeds = {"x": x, "axes": np.array(axes, np.int64)}
        np.testing.assert_array_equal(*cuda(model, feeds), *OnnxRuntime()(bare, feeds), strict=True)


@pytest.mark.parametrize("end", ["Max", "Min"])
def test_the_extrema_of_any_integers(cuda, end):
    _, model = repaired(f"""g(int64[n, 2] x) => (int64[n] y) <int64[1] axes = {{1}}>
        {{ y = Reduce{end}<keepdims = 0>(x, axes) }}""")
    large = [2**53 + 1, 2**62 + 3, 2**63 - 1500, 2**63 - 600, 2**63 - 1]
    values = [-(2**63), -1, 0, 1, *large, *(-each for each in large)]
    x = np.array(list(itertools.product(values, repeat=2)))
    np.testing.assert_array_equal(*cuda(model, {"x": x}), getattr(np, end.lower())(x, 1))


def test_a_reduction_of_fixed_axes_stays_as_it_is():
    text = "g(float[n, 3] x) => (float[n] y) { y = ReduceSum<axes = [1], keepdims = 0>(x) }"
    for opset in (9, 11):
        bare, model = repaired(text, opset)
        assert model == bare


@pytest.mark.parametrize("opset", [16, 18])
@pytest.mark.parametrize("dtype", ["float", "double", "float16"])
def test_a_product_of_any_factors(cuda, dtype, opset):
    _, model = repaired(
        f"""g({dtype}[n, 1] x, int64[n, 3] i, {dtype}[n, 3] u) => ({dtype}[n, 1] y)
        {{ y = ScatterElements<axis = -1, reduction = "mul">(x, i, u) }}""",
        opset,
    )
    kind = np.dtype({"float": "f", "double": "d", "float16": "e"}[dtype])
    values = [NAN, INF, -INF, 0.0, -0.0, -2.0, 0.5]
    # The order of an overflow is kept where scatters can take a minimum.
    values += [np.finfo(kind).max, np.finfo(kind).tiny] * (opset == 18 and dtype != "float16")
    rows = np.array(list(itertools.product(values, repeat=4)), kind)
    feeds = {"x": rows[:, :1], "i": np.zeros((len(rows), 3), np.int64), "u": rows[:, 1:]}
    with np.errstate(all="ignore"):
        expected = np.multiply.accumulate(rows, 1)[:, -1:]
    for runtime in (imitation.run, OnnxRuntime()):
        (actual,) = runtime(model, feeds)
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("shape", [(3, 2, 1), (1, 2, 4), (2, 2, 50), (0, 2, 3)])
def test_an_instance_norm_of_any_batch(cuda, shape):
    bare, model = repaired("""g(float16[n, 2, m] x, float16[2] s, float16[2] b)
        => (float16[n, 2, m] y) { y = InstanceNormalization(x, s, b) }""")
    x = (RANDOM.normal(size=shape) * 900).astype("e")
    feeds = {"x": x, "s": np.float16([2, -3]), "b": np.float16([1, 5])}
    np.testing.assert_allclose(*cuda(model, feeds), *OnnxRuntime()(bare, feeds), 0, 0.02)


@pytest.mark.parametrize("axis", [1, -1])
def test_a_float64_layer_norm_with_its_statistics(cuda, axis):
    bare, model = repaired(
        f"""g(double[2, 3, 4] x, double[4] s)
        => (double[2, 3, 4] y, float[2, a, 1] m, float[2, a, 1] d)
        {{ y, m, d = LayerNormalization<axis = {axis}>(x, s, s) }}""",
        17,
    )
    feeds = {"x": RANDOM.normal(size=(2, 3, 4)), "s": RANDOM.normal(size=4)}
    for actual, expected in zip(cuda(model, feeds), OnnxRuntime()(bare, feeds), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, 1e4 * np.finfo(actual.dtype).eps)


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("mask", ["", ", m"])
def test_attention_with_packed_and_shared_heads(cuda, mask, is_causal):
    bare, model = repaired(
        f"""g(float[1, n, 8] q, float[1, m, 4] k, float[1, m, 4] v, bool[n, m] m)
        => (float[1, n, 8] y) {{ y = Attention<q_num_heads = 2, kv_num_heads = 1,
        is_causal = {is_causal}>(q, k, v{mask}) }}""",
        23,
    )
    q, k, v = (RANDOM.normal(size=(1, 3, width)).astype("f") for width in (8, 4, 4))
    feeds = {"q": q, "k": k, "v": v, "m": np.array([[0, 0, 0], [0, 1, 0], [1, 1, 1]], bool)}
    np.testing.assert_array_equal(*cuda(model, feeds), *cuda(bare, feeds))
    q[0, 2, 5] = NAN
    assert np.isnan(*cuda(model, feeds))[0].tolist() == [[False] * 8] * 2 + [
        [False] * 4 + [True] * 4
    ]
    k[0, :2, 0] = NAN
    (y,) = cuda(model, feeds)
    assert np.isnan(y[0, 1:]).all() and ((y[0, 0] == 0) if mask else np.isnan(y[0, 0])).all()


@pytest.mark.parametrize("lengths", [False, True], ids=["past", "lengths"])
def test_attention_with_a_cache_keeps_its_answers(lengths):
    inputs, outputs = (', "", "", "", n', "") if lengths else (', "", k, v', ", pk, pv")
    bare, model = repaired(
        f"""g(float[1, 2, 2, 4] q, float[1, 2, 3, 4] k, float[1, 2, 3, 4] v, int64[1] n)
        => (float[1, 2, 2, 4] y) {{ y{outputs} = Attention<is_causal = 1>(q, k, v{inputs}) }}""",
        24,
    )
    q, k, v = (RANDOM.normal(size=(1, 2, length, 4)).astype("f") for length in (2, 3, 3))
    feeds = {"q": q, "k": k, "v": v, "n": np.array([2])}
    assert model != bare
    np.testing.assert_array_equal(*OnnxRuntime()(model, feeds), *OnnxRuntime()(bare, feeds))


@pytest.mark.parametrize("exponent", ["int64", "float"])
def test_a_power_of_integers(cuda, exponent):
    _, model = repaired(f"g(int32[n] x, {exponent}[n] e) => (int32[n] y) {{ y = Pow(x, e) }}")
    x, e = np.int32([3, -2, 7, 2, -1]), np.array([1, 5, 0, -1, -3], exponent[0].replace("i", "l"))
    assert cuda(model, {"x": x, "e": e})[0].tolist() == [3, -32, 1, 0, -1]


def test_the_last_index_of_a_tie_of_infinities(cuda, provider):
    # The provider leaves the last index to the CPU, which has no bfloat16 kernel.
    dtype = np.dtype(np.float16 if provider == imitation.CUDA else ml_dtypes.bfloat16)
    _, model = repaired(f"""g({dtype}[n, 2] x) => (int64[2] a, int64[2] b) {{
        a = ArgMax<keepdims = 0>(x)  b = ArgMax<keepdims = 0, select_last_index = 1>(x) }}""")
    found = cuda(model, {"x": np.full((3, 2), -INF, dtype)})
    assert [each.tolist() for each in found] == [[0, 0], [2, 2]]


@pytest.mark.parametrize("zero", [-100, 100, None], ids=["below", "above", "given"])
@pytest.mark.parametrize("operand", ["x", "h"], ids=["input", "computed"])
def test_quantizing_saturates_at_both_ends(cuda, operand, zero):
    given, stored = (", int8 z", "") if zero is None else ("", f", int8 z = {{{zero}}}")
    _, model = repaired(f"""g(float[5] x{given}) => (int8[5] y) <float s = {{2}}{stored}>
        {{ h = Add(x, x)  y = QuantizeLinear({operand}, s, z) }}""")
    for z in [zero] if zero else [-100, 100]:
        feeds = {"x": np.float32([-INF, -1e30, 0, 1e30, INF])}
        feeds |= {} if zero else {"z": np.array(z, np.int8)}
        assert cuda(model, feeds)[0].tolist() == [-128, -128, z, 127, 127]


def test_the_lowest_finite_value_in_a_long_top_k(cuda):
    _, model = repaired(
        """g(bool[300] hidden) => (float[3] y, int64[3] i)
        <float low = {-3.4028234e38}, float one = {1}, int64[1] k = {3}>
        { x = Where(hidden, low, one)  y, i = TopK(x, k) }"""
    )
    assert cuda(model, {"hidden": np.arange(300) != 7})[1].tolist() == [7, 0, 1]


def test_finite_weights_of_a_transposed_convolution_need_no_guard():
    bare, model = repaired("""g(float[1, 1, n] x) => (float[1, 1, m] y) <float[1, 1, 2] w = {1, 2}>
        { y = ConvTranspose(x, w) }""")
    assert model == bare


def test_the_means_of_a_norm_that_the_runtime_fuses_stay_as_they_are():
    bare, model = repaired(
        """g(float16[n, 4] x) => (float16[n, 4] y) <float16[4] w = {15360, 15360, 15360, 15360},
        float16 two = {16384}, float16 eps = {168}> {
        m = ReduceMean<axes = [-1]>(x)  c = Sub(x, m)  p = Pow(c, two)
        v = ReduceMean<axes = [-1]>(p)
        e = Add(v, eps)  s = Sqrt(e)  d = Div(c, s)  t = Mul(d, w)  y = Add(t, w) }""",
        13,
    )
    assert model == bare
