"""Every function on what other tools write, and on what is malformed."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxscript_nanfix as nanfix
from onnxscript_nanfix.cli import main
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from tests.models import noise, parsed

W, X = noise(16, 16) / 4, {"x": noise(2, 16)}
ONE = "g(float[2,16] x) => (float[2,16] y)"


def class_map():
    text = """g(float[2,16] x) => (seq(map(int64, float)) y) { p = MatMul(x, w)
        m = ReduceMax<axes=[1]>(p)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[7]>(m) }"""
    return parsed(text, w=W)


def sparse(name):
    places = np.flatnonzero(W > 0)
    values, indices = numpy_helper.from_array(W.flat[places], name), numpy_helper.from_array(places)
    return helper.make_sparse_tensor(values, indices, W.shape)


def with_a_constant(**value):
    model = parsed(f"{ONE} {{ y = MatMul(x, w) }}")
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], **value))
    return model


def with_a_weight_in_a_branch(field, weight):
    model = parsed(
        ONE
        + """{ y = If(c) <then_branch = t() => (float[2,16] a) { a = MatMul(x, w) },
        else_branch = e() => (float[2,16] b) { b = Identity(x) }> }""",
        c=True,
    )
    getattr(model.graph.node[0].attribute[0].g, field).append(weight)
    return model


MODELS = {
    "a map": class_map,
    "a sparse constant": lambda: with_a_constant(sparse_value=sparse("w")),
    "a sparse weight": lambda: with_a_weight_in_a_branch("sparse_initializer", sparse("w")),
    "a constant": lambda: with_a_constant(value=numpy_helper.from_array(W, "w")),
    "a branch": lambda: with_a_weight_in_a_branch("initializer", numpy_helper.from_array(W, "w")),
    "unsorted": lambda: parsed(f"{ONE} {{ y = Sign(p)  p = MatMul(x, w) }}", w=W),
}


def numbers(model):
    (y,) = OnnxRuntime()(model, X)
    return [each[7] for each in y] if isinstance(y, list) else y


@pytest.mark.filterwarnings("ignore:repair knows nothing")
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_command_and_function_takes_the_path(tmp_path, name, external):
    path, out, x = tmp_path / "m.onnx", tmp_path / "out" / "m.onnx", tmp_path / "x.npz"
    out.parent.mkdir()
    np.savez(x, **X)
    expected = numbers(MODELS[name]())
    options = {"save_as_external_data": external, "convert_attribute": True, "location": "m.bin"}
    onnx.save(MODELS[name](), path, **options)
    assert nanfix.diagnose(path, x).ok
    results = [nanfix.repair(path), nanfix.to_float16(str(path), [x])]
    for command in (["repair"], ["float16", "--inputs", str(x)]):
        assert main([*command, "-o", str(out), str(path)]) == 0
        results.append(onnx.load(out))
    for result in results:
        assert result.graph.output == MODELS[name]().graph.output
        np.testing.assert_allclose(numbers(result), expected, atol=5e-3)


def test_a_map_and_a_sequence_as_inputs():
    model = parsed(
        """g(map(string, float) m, seq(float[1,2]) s) => (float[1,2] y) {
        v = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(m)
        t = SequenceAt(s, first)  y = Mul(v, t) }""",
        first=np.int64(0),
    )
    feeds = {"m": {"a": 2.0, "b": 3.0}, "s": [np.float32([[1, 2]])]}
    assert nanfix.diagnose(model, [feeds]).ok
    assert OnnxRuntime()(nanfix.to_float16(model, [feeds]), feeds)[0].tolist() == [[2, 6]]


def test_repair_names_what_it_does_not_know_and_goes_on_behind_it():
    text = "g(float[n] x) => (int64[1] y) { a = com.microsoft.Gelu(x)  y = ArgMax(a) }"
    with pytest.warns(UserWarning, match="knows nothing of these operators: Gelu"):
        result = nanfix.repair(parsed(text))
    assert OnnxRuntime()(result, {"x": np.float32([1, np.nan, 2])})[0] == 1


def short(field):
    model = parsed(f"{ONE} {{ y = MatMul(x, w) }}", w=W)
    weight = model.graph.initializer[0]
    weight.raw_data = weight.raw_data[:-4]
    if field == "float_data":
        weight.ClearField("raw_data")
        weight.float_data.extend([1, 2])
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parsed(f"{ONE} {{ a = Add(x, y)  y = Relu(a) }}"), "has a cycle"),
        (parsed(f"{ONE} {{ y = Add(x, lost) }}"), "reads 'lost', which nothing gives"),
        (with_a_weight_in_a_branch("initializer", numpy_helper.from_array(W, "v")), "reads 'w'"),
        (parsed(f"{ONE} {{ z = Relu(x) }}"), "nothing gives its output 'y'"),
        (short("raw_data"), "'w' has too little data"),
        (short("float_data"), "'w' has too little data"),
    ],
)
def test_a_malformed_model_is_refused(tmp_path, capsys, model, message):
    with pytest.raises(ValueError, match=message):
        nanfix.repair(model)
    onnx.save(model, tmp_path / "m.onnx")
    assert main(["repair", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "out.onnx")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out.onnx").exists()


def test_a_repair_that_would_do_damage_is_refused(monkeypatch):
    monkeypatch.setattr("onnxscript_nanfix.passes.upgrade._Mending._typed", lambda _, node: [node])
    text = "g(float16[4] x) => (float16[1] y) { c = Clip<min=0.0>(x)  y = ReduceMax(c) }"
    with pytest.raises(ValueError, match="would damage the model"):
        nanfix.repair(parsed(text, 10))
