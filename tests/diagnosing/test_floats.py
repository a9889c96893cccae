import json

import numpy as np
import pytest
import torch

import onnxscript_nanfix as nanfix
from onnxscript_nanfix.runtimes.strict import Strict
from tests.models import masked, number, parse, rms, rows

KEEP = np.array([[1, 1, 0, 0]] * 3)


@pytest.mark.parametrize(
    ("kind", "dtype", "scale"), [("float16", "float16", 400), ("float", "float32", 1e20)]
)
def test_an_overflow_that_ends_as_zeros(kind, dtype, scale):
    report = nanfix.diagnose(
        parse(rms(1e-3), kind), [{"x": rows(1, dtype)}, {"x": rows(scale, dtype)}]
    )
    (finding,) = report.findings
    assert (finding.node, finding.op, finding.input) == ("square", "Mul", "inputs[1]")
    assert f"overflows {dtype}" in finding.effect and finding.actual == 0
    assert finding.fix == {"float16": "to_float16()", "float32": None}[dtype]
    assert json.loads(report.to_json())["findings"][0]["ranges"].keys() == {"d"}


def test_an_underflow_that_ends_as_zero_by_zero():
    model = parse("{ [square] s = Mul(x, x)  [divide] y = Div(s, s) }")
    (finding,) = nanfix.diagnose(model, [{"x": rows(1e-4)}]).findings
    assert finding.node == "divide" and "after Mul 'square' has underflowed" in finding.effect


def test_a_nan_that_the_model_makes_in_any_precision():
    (finding,) = nanfix.diagnose(parse(rms(0.0)), [{"x": rows(0)}]).findings
    assert finding.node == "divide" and "in wider floats too" in finding.effect


def test_a_nan_that_the_runtime_loses():
    model = parse(
        "{ a = Neg(x)  [top] m = ReduceMax(a)  z = Mul(m, m)  s = Shape(x)  y = Expand(z, s) }",
        "float",
    )
    x = rows(1, "float32")
    x[1, 1] = np.nan
    (finding,) = nanfix.diagnose(model, [{"x": x}]).findings
    assert (finding.node, finding.fix) == ("top", "repair()")


def test_a_harmless_overflow_is_not_blamed_for_a_later_one():
    body = "{ big = Exp(x)  t = Tanh(big)  u = Mul(t, x)  [square] s = Mul(u, u)  y = Div(x, s) }"
    assert [each.node for each in nanfix.diagnose(parse(body), [{"x": rows(900)}]).findings] == [
        "square"
    ]


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        (parse(rms(1e-3)), {"x": rows(30)}),
        (parse(rms(1e-3)), {"x": rows() * np.float16([[1], [np.nan], [1]])}),
        (parse("{ big = Exp(x)  y = Tanh(big) }"), {"x": rows(100)}),
        (parse(masked(-65504.0), inputs=", int64[n,4] keep"), {"x": rows(-100), "keep": KEEP}),
        (
            parse("{ z = Add(x, mask)  y = Softmax(z) }", inputs=", T[n,4] mask"),
            {"x": rows(), "mask": np.where(KEEP, 0, -np.inf).astype("float16")},
        ),
        (
            parse(
                f"{{ {number('low', -1e38)}  y = Min(x, low) }}".replace("-1e+38", "-inf"), "float"
            ),
            {"x": rows(1, "float32")},
        ),
    ],
    ids=[
        "rounding",
        "a given NaN",
        "no effect",
        "a mask that overflows",
        "a -inf mask",
        "a constant",
    ],
)
def test_quiet_on_a_sound_file(model, feeds):
    report = nanfix.diagnose(model, [feeds])
    assert report.ok, str(report)


@pytest.mark.thorough
def test_a_fault_of_the_users_own_runtime():
    def careless(model, feeds):
        for node in model.graph.node:
            node.op_type = "Log" if node.op_type == "Abs" else node.op_type
        return Strict()(model, feeds)

    model = parse("{ a = Neg(x)  [size] b = Abs(a)  y = Neg(b) }")
    assert nanfix.diagnose(model, [{"x": rows()}], runtime=careless).findings[0].node == "size"


def test_without_inputs_it_makes_one_and_says_so():
    body = "{ w = Constant<value=float[2,4]{1,2,3,4,5,6,7,8}>()  y = Add(x, x) }"
    report = nanfix.diagnose(parse(body, "float"))
    assert report.ok and "made up" in str(report)


class Squares(torch.nn.Module):
    def forward(self, x):
        return x / (x * x).sum().sqrt()


def test_the_module_and_the_line_where_the_file_has_them():
    x = torch.full((4,), 300).half()
    program = torch.onnx.export(torch.nn.Sequential(Squares()).eval(), (x,), verbose=False)
    (finding,) = nanfix.diagnose(program.model_proto, [{"input": x.numpy()}]).findings
    assert finding.module == "0"
    assert finding.source == f"{__file__}:{Squares.forward.__code__.co_firstlineno + 1}"


@pytest.mark.parametrize("function", [nanfix.diagnose, nanfix.to_float16])
@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"z": rows()}, r"inputs\[0\] has the inputs \['z'\], but the model takes \['x'\]"),
        ({"x": rows().T}, r"'x' has shape \[4, 3\]"),
        ({"x": rows(1e6, "float64")}, "'x' has dtype float64, but the ONNX model takes float16"),
    ],
)
def test_bad_inputs(function, feeds, message):
    with pytest.raises(ValueError, match=message):
        function(parse(rms(1e-3)), [feeds])


def test_a_file_from_onnx_runtimes_converter():
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = parse("{ [square] s = Mul(x, x)  [divide] y = Div(x, s) }", "float")
    model, feeds = convert_float_to_float16(model, keep_io_types=True), {"x": rows(900, "float32")}
    assert nanfix.diagnose(model, [feeds]).findings[0].node == "square"
    assert nanfix.diagnose(nanfix.to_float16(model, [feeds]), [feeds]).ok


def test_a_constant_that_is_read_on_both_sides_of_the_fault():
    model = parse("""{ two = Constant<value = float16 {16384}>()
        [first] a = Pow(x, two)  b = Add(a, x)  c = Neg(b)  d = Abs(c)
        [second] e = Pow(d, two)  y = Div(d, e) }""")
    constant = model.graph.node.pop(0).attribute[0].t
    constant.name = "two"
    model.graph.initializer.append(constant)
    x = np.float16([[1e-4, 2, 20, 3]] * 3)
    assert [each.node for each in nanfix.diagnose(model, [{"x": x}]).findings] == ["second"]
