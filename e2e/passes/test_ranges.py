"""Ranges hold on a real runtime, and the guards that they prove away are not missed."""

import os
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import onnxscript_nanfix as nanfix
from e2e.contract import INF, NAN
from e2e.passes.random_graphs import cases
from onnxscript_nanfix.measuring.measurement import guarded
from onnxscript_nanfix.passes import visibility
from onnxscript_nanfix.passes.guard import GuardPass
from onnxscript_nanfix.passes.ranges import ASSUME_FINITE, Ranges
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.runtimes.strict import Strict
from onnxscript_nanfix.targets import get_target

EXAMPLES = int(os.environ.get("RANGE_EXAMPLES", 150))
many = settings(
    max_examples=EXAMPLES,
    derandomize=EXAMPLES <= 150,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
both_widths = pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float16", marks=pytest.mark.thorough)]
)


def holds(known, y):
    finite = y[np.isfinite(y)].astype(np.float64)
    specials = {np.isnan: known.nan, np.isposinf: known.plus_inf, np.isneginf: known.minus_inf}
    inside = np.all((known.low <= finite) & (finite <= known.high))
    return inside and all(allowed or not test(y).any() for test, allowed in specials.items())


@pytest.mark.thorough
@both_widths
@many
@given(data=st.data())
def test_every_value_lies_in_its_range(dtype, data):
    model, inputs = data.draw(cases(dtype))
    note(onnx.printer.to_text(model))
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(model)).graph
    ranges, run = Ranges(graph), Strict().load(guarded(model, get_target("portable"))[0])
    for feeds in inputs:
        for value, y in zip(graph.outputs, run(feeds), strict=True):
            assert holds(ranges[value], y), (value.name, ranges[value], y)


@pytest.mark.thorough
@both_widths
@many
@given(data=st.data())
def test_pruned_and_unpruned_graphs_agree(dtype, data):
    model, inputs = data.draw(cases(dtype))
    unpruned = ir.from_proto(model)
    GuardPass(get_target("onnxruntime"), lambda _: False)(unpruned)
    # Without ranges no costly cure is taken, and those move the last digits.
    with mock.patch.object(visibility, "is_seen", return_value=False):
        runs = [Strict().load(each) for each in (nanfix.repair(model), unpruned)]
    for feeds in inputs:
        np.testing.assert_equal(*(run(feeds) for run in runs), err_msg=onnx.printer.to_text(model))


def parse(body, inputs="int64[2] ids", weights="float[2,2] w = {1, -2, 3, 4}"):
    header = '<ir_version: 8, opset_import: ["": 18, "my": 1]>'
    return onnx.parser.parse_model(f"{header} g({inputs}) => (float[2,2] y) <{weights}> {{{body}}}")


def is_guarded(model, **options):
    return "Relu" not in [
        n.op_type for n in nanfix.repair(model, target="tvm", **options).graph.node
    ]


LOOKUP = "a = Gather(w, ids)  b = MatMul(a, w)  y = Relu(b)"


def test_a_model_fed_with_ids_needs_no_guard():
    assert nanfix.repair(parse(LOOKUP), target="portable") == parse(LOOKUP)


@pytest.mark.parametrize(
    "model",
    [
        parse(LOOKUP, weights="float[2,2] w = {1, nan, 3, 4}"),
        parse(LOOKUP, weights="float[2,2] w = {1e30, -1e30, 1e30, 1e30}"),
        parse(LOOKUP, "int64[2] ids, float[2,2] w"),
        parse("a = my.Mystery(w)  y = Relu(a)"),
        parse("a = Gather(w, ids)  b = Log(a)  y = Relu(b)"),
    ],
    ids=["a NaN weight", "overflow", "an open weight", "an unknown operator", "a logarithm"],
)
def test_what_can_be_nan_keeps_its_guard(model):
    assert is_guarded(model)


@pytest.mark.parametrize(
    ("step", "stays"),
    [
        *(("Mul(x, x)", False), ("MatMul(x, w)", False), ("Exp(x)", False), ("Softmax(x)", False)),
        *(("Log(x)", True), ("Sqrt(x)", True), ("Div(x, x)", True), ("Add(x, m)", True)),
    ],
)
def test_assume_finite_still_guards_what_the_graph_makes(step, stays):
    weights = "float[2,2] w = {1, -2, 3, 4}, float[2] m = {0, -inf}"
    model = parse(f"a = {step}  b = Sub(a, a)  y = Relu(b)", "float[2,2] x", weights)
    assert is_guarded(model)
    assert is_guarded(model, assume_finite=True) == stays


def test_the_word_is_recorded_and_can_be_taken_back():
    model = parse("y = ReduceMax(x)", "float[2,2] x")
    assumed = nanfix.repair(model, target="portable", assume_finite=True)
    assert [each.key for each in assumed.metadata_props] == [ASSUME_FINITE]
    assert nanfix.repair(assumed, assume_finite=True) == assumed
    (y,) = OnnxRuntime()(nanfix.repair(assumed), {"x": np.float32([[1, NAN], [INF, 2]])})
    assert np.isnan(y).all()


@pytest.mark.parametrize("last", [1, NAN])
def test_external_weights_are_read_to_their_end(tmp_path, last):
    from onnxscript_nanfix.cli import main

    model, weight = parse("a = Gather(w, ids)  y = Relu(a)"), np.ones((3_000_000, 2), "float32")
    weight[-1, -1] = last
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    main(["repair", str(tmp_path / "m.onnx"), "--in-place", "--target", "tvm"])
    repaired = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    assert (len(repaired.graph.node) == 2) == (last == 1)
    # Without its folder, the data can be anything.
    assert is_guarded(model)


@pytest.mark.parametrize(
    ("body", "weights", "x"),
    [
        ("a = Tanh(f)  b = Neg(a)  y = PRelu(b, w)", "float[1] w = {nan}", [0, 1, 2, 3]),
        ("a = Abs(f)  y = PRelu(a, w)", "float[1] w = {inf}", [0, 1, 2, 3]),
        ("a = Abs(f)  b = Add(a, w)  y = Pow(b, e)", "float w = {-inf}, float e = {0.5}", [0] * 4),
        ("a = Abs(f)  b = Add(a, w)  y = Pow(b, e)", "float w = {-inf}, float e = {-0.5}", [0] * 4),
        ("y = InstanceNormalization(f, w, b)", "float[1] w = {1e36}, float[1] b = {0}", [99] * 4),
    ],
    ids=["a NaN slope", "an infinite slope", "a root of -inf", "its inverse", "a huge scale"],
)
def test_the_range_holds_at_the_edges_of_a_rule(body, weights, x):
    model = parse(f"f = Cast<to = 1>(i)  {body}", "uint8[1,1,4] i", weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(model)).graph
    # Both the kernels and the specification's own formulas.
    for runtime in (OnnxRuntime(), lambda m, feeds: ReferenceEvaluator(m).run(None, feeds)):
        with np.errstate(all="ignore"):
            (y,) = runtime(model, {"i": np.uint8([[x]])})
        assert holds(Ranges(graph)[graph.outputs[0]], y), y


def test_a_deep_graph():
    steps = " ".join(f"v{n + 1} = Tanh(v{n})" for n in range(5000))
    assert not is_guarded(parse(f"v0 = Gather(w, ids) {steps} y = Relu(v5000)"))


@pytest.mark.parametrize(("last", "bare"), [("Mul(c, x)", True), ("Mul(c, c)", False)])
def test_a_gate_whose_nan_comes_back_stays_bare(last, bare):
    body = f"a = Div(x, k)  b = Erf(a)  c = Add(b, k)  y = {last}"
    model = parse(body, "float[2,2] x", "float k = {1.4}")
    assert (nanfix.repair(model) == model) == bare


@pytest.mark.parametrize("norm", ["LayerNormalization(x, g, b)", "RMSNormalization(x, g)"])
def test_a_product_behind_a_norm_is_bounded_by_the_length_of_its_row(norm):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 23]>
        g(float16[n, 256] x) => (float16[n, 8] y) {{ h = {norm}  y = MatMul(h, w) }}""")
    g, b, w = (random.normal(size=size).astype(np.float16) for size in (256, 256, (256, 8)))
    stored = {"g": g, "b": b / 100, "w": w}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in stored.items())
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(model)).graph
    known = Ranges(graph)[graph.outputs[0]]
    # Each of these rows is parallel to a column, which comes nearest to the bound.
    ((y,),) = nanfix.run(model, [{"x": np.ascontiguousarray(g * w.T)}])
    assert known.nan and not known.inf and y.max() <= known.high < 1.1 * y.max()
