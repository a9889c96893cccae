"""diagnose() against another runtime and another file."""

import json

import numpy as np
import onnx
import pytest

import onnxscript_nanfix as nanfix
from onnxscript_nanfix.cli import main
from tests.diagnosing.graphs import on_onnx_runtime
from tests.models import noise, parsed

INPUTS = [{"x": noise(4, 8)}]


def layers(body="[act] t = Tanh(a)", **weights):
    text = (
        f"g(float[4,8] x) => (float[4,8] y) {{ [in] a = MatMul(x, w)  {body}  y = MatMul(t, w) }}"
    )
    return parsed(text, w=noise(8, 8) / 3, **weights)


def with_softsign(model, feeds):
    model = onnx.load_from_string(model.SerializeToString())
    for node in model.graph.node:
        node.op_type = "Softsign" if node.op_type == "Tanh" else node.op_type
    return on_onnx_runtime(model, feeds)


@pytest.mark.thorough
def test_a_finite_error_of_a_runtime_and_the_target_that_mends_it():
    report = nanfix.diagnose(layers(), INPUTS, runtime=with_softsign, reference="onnxruntime")
    (finding,) = report.findings
    assert (finding.op, finding.node) == ("Tanh", "act")
    assert finding.fix == "repair(target=measure(runtime))"


def test_a_wrong_fusion():
    def fusing(model, feeds):
        outputs = {each.name for each in model.graph.output}
        has_both = {"in", "act"} <= {node.name for node in model.graph.node}
        return (with_softsign if has_both and "a" not in outputs else on_onnx_runtime)(model, feeds)

    (finding,) = nanfix.diagnose(layers(), INPUTS, runtime=fusing).findings
    assert (finding.node, finding.stage) == ("in", "runtime optimizer")


def test_a_name_that_means_something_else_in_the_other_file():
    """As when a converter folds a scaling into the product before it."""
    weights = {"k": np.float32(2), "half": np.float32(0.5)}
    reference = layers("b = Mul(a, k)  c = Neg(b)  [act] t = Tanh(c)", **weights)
    model = layers("c = Neg(a)  [wrong] t = Softsign(c)", **weights)
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(8, 8) / 3 * 2, "folded"))
    model.graph.node[0].input[1] = "folded"
    (finding,) = nanfix.diagnose(model, INPUTS, reference=reference).findings
    assert (finding.node, finding.reference_node) == ("wrong", "act")


def test_a_deleted_epsilon():
    text = "g(float[4,8] x) => (float[4,8] y) {{ n = ReduceL2<axes=[1]>(x)  {} }}"
    reference = parsed(text.format("[guard] d = Add(n, e)  y = Div(x, d)"), e=np.float32(1e-9))
    model, x = (
        parsed(text.format("[divide] y = Div(x, n)")),
        noise(4, 8) * np.float32([[0], *[[1]] * 3]),
    )
    (finding,) = nanfix.diagnose(model, [{"x": x}], reference=reference).findings
    assert finding.node == "divide"


def test_inputs_and_outputs_correspond_by_name_or_else_by_order():
    text = "g({0}[4,8] {1}) => ({0}[4,8] {2}, {0}[4,8] {3}) {{ p = Abs({1})  q = Neg({1}) }}"
    model = parsed(text.format("float", "x", "p", "q"))
    assert nanfix.diagnose(model, INPUTS, reference=parsed(text.format("double", "z", "q", "p"))).ok
    with pytest.raises(ValueError, match="but the reference gives"):
        nanfix.diagnose(model, INPUTS, reference=layers())


def test_rounding_that_the_reference_magnifies_too_is_no_finding():
    text = "g(float[4,8] x) => (float[4,8] y) {{ {}  y = Sub(b, k) }}"
    one, other = (
        parsed(text.format(body), k=np.float32(1e5))
        for body in ("a = Add(x, k)  b = Add(a, x)", "a = Add(x, x)  b = Add(a, k)")
    )
    report = nanfix.diagnose(one, INPUTS, reference=other)
    assert report.ok and "only by rounding" in str(report)


@pytest.mark.parametrize("op_type", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_node_has_no_wider_kernel(op_type):
    gates = {"LSTM": 8, "GRU": 6, "RNN": 2}[op_type]
    text = f"g(float[5,1,3] x) => (float[5,1,1,2] y) {{ y = {op_type}<hidden_size=2>(x, w, r) }}"
    model = parsed(text, w=noise(1, gates, 3), r=noise(1, gates, 2))
    assert nanfix.diagnose(model, [{"x": noise(5, 1, 3)}]).ok


def test_an_overflow_inside_a_branch():
    model = parsed(
        """g(float16[1,4] x, bool c) => (float16[1,4] y) { y = If(c) <
        then_branch = t() => (float16[1,4] a) {
            [square] q = Mul(x, x)  m = ReduceMean(q)  s = Sqrt(m)  a = Div(x, s) },
        else_branch = e() => (float16[1,4] b) { b = Identity(x) }> }"""
    )
    inputs = [{"x": np.float16([[1, 2, 300, 4]]), "c": np.array(True)}]
    assert [each.node for each in nanfix.diagnose(model, inputs).findings] == ["square"]


@pytest.mark.parametrize(
    ("reference", "error", "message"),
    [
        ("tpu", ValueError, "none of the runtimes"),
        ("no.onnx", OSError, "not exist"),
        (3, TypeError, "not int"),
    ],
)
def test_a_bad_reference(reference, error, message):
    with pytest.raises(error, match=message):
        nanfix.diagnose(layers(), INPUTS, reference=reference)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(layers(), "a.onnx")
    onnx.save(layers("[other] t = Softsign(a)"), "b.onnx")
    assert main("diagnose b.onnx --reference a.onnx --json".split()) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["node"], finding["reference_node"]) == ("other", "act")
    assert main("diagnose b.onnx --reference a.onnx --atol 10".split()) == 0
    assert main("diagnose a.onnx --reference onnxruntime".split()) == 0
    assert main(["diagnose", "a.onnx", "--reference", f"{__file__}:with_softsign"]) == 1


def test_run_is_strict():
    text = "g(float16[1] x) => (float16[1] y) { s = Mul(x, x)  y = Div(s, x) }"
    inputs = [{"x": np.float16([300])}, {"x": np.float16([2])}]
    assert nanfix.run(parsed(text), inputs) == [[np.inf], [2]]
    assert nanfix.run(parsed(text), inputs, runtime="onnxruntime") == [[300], [2]]


def test_branches_are_named_where_no_run_can_enter_them():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "own": 1]>
        g(float[2] x) => (float[2] y) <bool c> {
            c = own.Decide(x)
            [choice] y = If(c) <
                then_branch = a() => (float[2] p) { p = Exp(x) },
                else_branch = b() => (float[2] q) { q = Sin(x) }>
        }""")

    def runner(_, feeds):
        return [np.exp(feeds["x"])]

    report = nanfix.diagnose(model, {"x": np.ones(2, np.float32)}, runtime=runner, reference=runner)
    assert "else_branch of If 'choice'" in " ".join(report.not_examined)


def of_rows(body, outputs="float[n,4] y", **weights):
    return parsed(f"g(float[n,4] x) => ({outputs}) {{ {body} }}", **weights)


@pytest.mark.parametrize(
    ("body", "new", "old"),
    [
        ("[at] c = OP(x, three)  y = Where(c, x, low)", "Less", "LessOrEqual"),
        ("[at] c = OP(x, three)  y = Where(c, x, low)", "GreaterOrEqual", "Greater"),
        ("h = Div(x, two)  [at] y = OP(h)", "Floor", "Round"),
        (
            "h = Min(x, three)  [at] i = OP(h)  y = Cast<to=1>(i)",
            "ArgMax<axis=1, select_last_index=1>",
            "ArgMax<axis=1>",
        ),
    ],
)
def test_a_tie_excuses_nothing_on_the_same_operands(body, new, old):
    numbers = {"two": np.float32(2), "three": np.float32(3), "low": np.float32(-99)}
    new, old = (of_rows(body.replace("OP", op), "float[n,m] y", **numbers) for op in (new, old))
    report = nanfix.diagnose(new, [{"x": np.float32([[1, 2, 3, 4]] * 50)}], reference=old)
    assert [each.node for each in report.findings] == ["at"]


def test_a_dropout_that_was_left_on():
    def dropping(is_on):
        return of_rows("[drop] y = Dropout(x, rate, on)", rate=np.float32(0.1), on=is_on)

    inputs = [{"x": noise(50, 4)}]
    assert [
        x.node for x in nanfix.diagnose(dropping(True), inputs, reference=dropping(False)).findings
    ] == ["drop"]
    assert nanfix.diagnose(dropping(True), inputs, reference=dropping(True)).ok


def test_an_output_that_is_missing_is_a_finding_and_an_added_one_is_not():
    one, two = (
        of_rows("y = Relu(x)"),
        of_rows("y = Relu(x)  z = Neg(x)", "float[n,4] y, float[n,4] z"),
    )
    assert "has the output 'z', and the model doesn't" in " ".join(
        str(nanfix.diagnose(one, reference=two)).split()
    )
    assert nanfix.diagnose(two, reference=one).ok


@pytest.mark.parametrize(
    "body",
    [
        "[at] y = Mul(x, scale)  h = Cast<to=10>(x)  z = Cast<to=1>(h)",
        "h = Cast<to=10>(zero)  z = Cast<to=1>(h)  [at] a = Mul(x, scale)  y = Add(a, z)",
    ],
    ids=["of another output", "of a constant that fits"],
)
def test_a_float16_value_widens_only_the_tolerance_that_it_rounds_into(body):
    outputs = f"float[n,4] y, float{'[n,4]' * ('Add' not in body)} z"
    new, old = (of_rows(body, outputs, scale=np.float32(x), zero=np.float32(0)) for x in (1.009, 1))
    report = nanfix.diagnose(new, [{"x": noise(9, 4)}], reference=old)
    assert [each.node for each in report.findings] == ["at"]


def test_names_that_are_not_utf_8(tmp_path):
    contents = layers("[NODE] inner = Tanh(a)  t = Relu(inner)").SerializeToString()
    path = tmp_path / "model.onnx"
    path.write_bytes(contents.replace(b"inner", b"inn\xe9r").replace(b"NODE", b"n\xf6de"))
    (finding,) = nanfix.diagnose(path, INPUTS, runtime=with_softsign).findings
    assert finding.node == r"n\xf6de"
    np.testing.assert_allclose(
        nanfix.run(nanfix.to_float16(path, INPUTS), INPUTS), nanfix.run(path, INPUTS), atol=0.01
    )
