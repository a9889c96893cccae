import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e.harness import Function
from onnxscript_nanfix.files import loading
from onnxscript_nanfix.runtimes.registry import get_runtime
from tests.models import parse, rows

SQUARE = "s = Mul(x, x)  {} = Div(s, x)"
BODIES = {
    "plain": f"{{ {SQUARE.format('y')} }}",
    "branch": f"""{{ c = Constant<value=bool{{1}}>()  y = If(c) <
        then_branch = t() => (T[n,4] a) {{ {SQUARE.format("a")} }},
        else_branch = e() => (T[n,4] b) {{ b = Neg(x) }}> }}""",
    "loop": """{ n = Constant<value_int=1>()  y = Loop(n, , x)
        <body = l(int64 i, bool c, v) => (bool d, w)
        { d = Identity(c)  s = Mul(v, v)  w = Div(s, x) }> }""",
    "function": f"""{{ y = my.F(x) }} <domain: "my", opset_import: ["": 18]>
        F(x) => (y) {{ {SQUARE.format("y")} }}""",
}


@pytest.mark.parametrize("body", BODIES)
def test_an_overflow_between_nodes_shows(body):
    (y,) = get_runtime("strict")(parse(BODIES[body]), {"x": rows(1000)})
    assert y.dtype == np.float16 and np.isinf(y).all()


def test_the_cpu_provider_hides_it():
    assert np.isfinite(get_runtime("onnxruntime")(parse(BODIES["plain"]), {"x": rows(1000)})).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_each_node_rounds_as_numpy_does(dtype):
    model = parse(
        "{ a = Mul(x, x)  b = Add(a, x)  c = Sub(b, a)  y = Div(c, b) }", np.dtype(dtype).name
    )
    x = rows(90, dtype)
    (y,) = get_runtime("strict")(model, {"x": x})
    assert y.tobytes() == ((x * x + x - x * x) / (x * x + x)).tobytes()


def test_external_data(tmp_path):
    model = parse("{ s = Mul(x, w)  y = Div(s, w) }", shape="600")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(600, 300, "float16"), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    run = get_runtime("strict").load(loading.load_model(tmp_path / "m.onnx"))
    assert np.isinf(run({"x": np.full(600, 300, "float16")})).all()


def test_check_runs_on_it():
    model, x = Function(lambda x: (x + x) * x / (x * x + 2)), torch.tensor([1, 400]).half()
    report = nanfix.check(model, x, runtime="strict")
    assert report.ok and "strict" in report.runtime, str(report)


def test_a_bad_name():
    with pytest.raises(ValueError, match="Valid runtimes"):
        get_runtime("tpu")
