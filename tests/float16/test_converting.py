import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import onnxscript_nanfix as nanfix
from onnxscript_nanfix.graphs.marks import GUARDED_FOR
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.runtimes.strict import Strict
from tests.models import masked, noise, number, parse, parsed, rms, rows
from tests.runtimes.test_strict import BODIES

pytestmark = pytest.mark.filterwarnings("ignore:Nothing was converted")


def x_of(scale, seed=0):
    return {"x": rows(scale, "float32", seed)}


def converted(model, *feeds):
    """Convert, and check what holds of every conversion."""
    before = model.SerializeToString()
    result = nanfix.to_float16(model, list(feeds))
    assert model.SerializeToString() == before
    onnx.checker.check_model(result, full_check=True)
    for part in ("input", "output"):
        ends = ([(v.name, v.type) for v in getattr(each.graph, part)] for each in (result, model))
        assert next(ends) == next(ends)
    for node in ir.from_proto(result).graph:
        source = node.inputs[0].producer() if node.op_type == "Cast" else None
        assert (
            source is None
            or source.op_type != "Cast"
            or not source.inputs[0].dtype.is_floating_point()
        )
    return result


def agrees(result, model, feeds):
    np.testing.assert_allclose(
        Strict()(result, feeds)[0], OnnxRuntime()(model, feeds)[0], 5e-3, 2e-3
    )


def dtypes(model):
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(model)).graph
    return {node.name: node.outputs[0].dtype.short_name() for node in graph}


def with_a_product(body, **options):
    """The body reads "p", which is x times a matrix."""
    model = parse(
        body.replace("(x", "(p")
        .replace(" x)", " p)")
        .replace("{", "{ [product] p = MatMul(x, w) ", 1),
        "float",
        **options,
    )
    model.graph.initializer.append(numpy_helper.from_array(np.eye(4, dtype="float32"), "w"))
    return model


@pytest.mark.parametrize(("seen", "unseen"), [(400, 1500), (50, 190), (1e-4, 1e-4)])
def test_overflow_and_underflow_with_headroom(seen, unseen):
    model = with_a_product(rms(1e-12))
    result = converted(model, x_of(seen))
    agrees(result, model, x_of(unseen, seed=1))
    assert dtypes(result)["square"] == "f32"
    assert dtypes(result)["product"] == ("f16" if seen > 1 else "f32")


def test_an_epsilon_survives_though_calibration_never_needed_it():
    model = with_a_product(rms(1e-12))
    result = converted(model, x_of(1))
    agrees(result, model, x_of(0))
    assert [each.data_type for each in result.graph.initializer if each.name == "w"] == [10]


def test_a_mask_survives_though_calibration_had_no_padding():
    model = with_a_product(masked(-3.4028234e38), inputs=", int64[n,4] keep")
    result = converted(model, x_of(1) | {"keep": np.ones((3, 4), "int64")})
    agrees(result, model, x_of(1) | {"keep": np.array([[1, 1, 1, 1], [1, 0, 0, 1], [0, 0, 0, 0]])})


def test_masked_scores_stay_narrow_and_a_hidden_row_keeps_equal_weights():
    model = parse(masked(-3.4028234e38), "float", ", int64[n,4] keep")
    result = converted(model, x_of(100) | {"keep": np.ones((3, 4), "int64")})
    typed = onnx.shape_inference.infer_shapes(result).graph
    (softmax,) = (node for node in typed.node if node.op_type == "Softmax")
    dtypes = {each.name: each.type.tensor_type.elem_type for each in typed.value_info}
    assert dtypes[softmax.input[0]] == onnx.TensorProto.FLOAT16
    x, keep = x_of(100)["x"], np.array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]])
    x[2, 0] = np.nan
    ((y,),) = nanfix.run(result, [{"x": -x, "keep": keep}])
    np.testing.assert_array_equal(y, [[0.25] * 4, [0, 1, 0, 0], [np.nan] * 4])


def test_positions_stay_exact():
    model = parse("{ p = Cast<to=1>(at)  s = Sin(p)  y = Mul(x, s) }", "float", ", int64[n,4] at")
    result = converted(model, x_of(1) | {"at": np.arange(12).reshape(3, 4)})
    agrees(result, model, x_of(1) | {"at": np.arange(5000, 5012).reshape(3, 4)})


def test_a_step_that_cancels_is_found_by_trying():
    model = with_a_product(
        f"{{ {number('c', 3000.0)}  [up] a = Add(x, c)  b = Sub(a, c)  y = Neg(b) }}"
    )
    result = converted(model, x_of(1))
    agrees(result, model, x_of(1, seed=1))
    assert (dtypes(result)["up"], dtypes(result)["product"]) == ("f32", "f16")


def test_a_sound_model_is_all_float16():
    result = converted(with_a_product("{ r = Relu(x)  t = Tanh(r)  y = Add(t, x) }"), x_of(1))
    assert [node.op_type for node in result.graph.node] == "Cast MatMul Relu Tanh Add Cast".split()


@pytest.mark.parametrize("body", BODIES)
def test_subgraphs_and_functions(body):
    model = parse(
        BODIES[body].replace(
            "bool c, v) => (bool d, w)", "bool c, T[n,4] v) => (bool d, T[n,4] w)"
        ),
        "float",
    )
    agrees(converted(model, x_of(1000)), model, x_of(1000, seed=1))


def test_a_float16_file_has_its_guilty_nodes_widened():
    model, feeds = parse(rms(1e-3)), {"x": rows(400)}
    result = converted(model, feeds)
    x = feeds["x"].astype(np.float64)
    right = x / np.sqrt(np.mean(x * x, 1, keepdims=True))
    assert not np.allclose(nanfix.run(model, [feeds])[0][0], right, 1e-2)
    np.testing.assert_allclose(nanfix.run(result, [feeds])[0][0], right, 1e-2)
    assert (dtypes(result)["first"], dtypes(result)["square"]) == ("f16", "f32")


def test_guards_are_kept():
    text = "{ p = MaxPool<kernel_shape=[1]>(x)  s = Sign(p)  m = ReduceMax(s)  y = Add(x, m) }"
    model, x = nanfix.repair(parse(text, "float", shape="1,3,4")), rows(1, "float32")[None]
    result = converted(model, {"x": x})
    assert GUARDED_FOR in str(result) and nanfix.repair(result) == result
    x[0, 1, 1] = np.nan
    assert (
        np.isnan(Strict()(result, {"x": x})[0]).all()
        and np.isnan(OnnxRuntime()(result, {"x": x})[0]).all()
    )


def test_an_ir_model_gives_an_ir_model():
    model = ir.from_proto(with_a_product("{ y = Relu(x) }"))
    assert isinstance(nanfix.to_float16(model, [x_of(1)]), ir.Model)
    assert len(model.graph) == 2


@pytest.mark.parametrize(
    ("inputs", "message"), [([x_of(np.nan)], "'x' holds a NaN"), ([], "at least one input")]
)
def test_bad_calibration(inputs, message):
    with pytest.raises(ValueError, match=message):
        nanfix.to_float16(with_a_product("{ y = Relu(x) }"), inputs)


def test_it_refuses_what_it_has_seen_fail(monkeypatch):
    monkeypatch.setattr("onnxscript_nanfix.float16.searching._ROUNDS", 0)
    with pytest.raises(ValueError, match="can't be converted"):
        nanfix.to_float16(
            with_a_product(f"{{ {number('c', 3000.0)}  a = Add(x, c)  y = Sub(a, c) }}"), [x_of(1)]
        )


def test_a_size_that_divides_stays_wide():
    text = """g(float[n,4] x) => (float[n,4] y) { s = Shape(x)  n = Gather(s, first)
        f = Cast<to=1>(n)  twice = Add(f, f)  a = MatMul(x, w)  y = Div(a, twice) }"""
    model = parsed(text, first=np.int64(0), w=np.eye(4, dtype="float32"))
    half = nanfix.to_float16(model, [{"x": noise(50, 4)}])
    ((y,),) = nanfix.run(half, [{"x": np.full((70_000, 4), 700, "float32")}])
    np.testing.assert_allclose(y, 0.005, 1e-2)
