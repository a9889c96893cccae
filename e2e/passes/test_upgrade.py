"""Repairing models below opset 11."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

import onnxscript_nanfix as nanfix
from e2e.contract import NAN
from e2e.harness import load
from tests.models import parsed

ZOO = Path(onnx.__file__).parent / "backend/test/data/light"
NAMES = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19"


def repaired(model, **options):
    with pytest.warns(UserWarning, match=r"Converted the model from opset \d+ to 11"):
        result = nanfix.repair(model, **options)
    onnx.checker.check_model(result, full_check=True)
    assert (result.graph.input, result.graph.initializer) == (
        model.graph.input,
        model.graph.initializer,
    )
    return result


def parse(body, opset):
    signature = "g(float[1,1,4,4] x) => (float[a,b,c,d] y, float[1,1,1,1] top)"
    header = f'<ir_version: 3, opset_import: ["": {opset}]>'
    return onnx.parser.parse_model(f"{header} {signature} {{ {body}  top = ReduceMax(x) }}")


@pytest.mark.parametrize(
    "name",
    [
        "squeezenet",
        *(pytest.param(n, marks=pytest.mark.slow) for n in [*NAMES.split(), "zfnet512"]),
    ],
)
def test_the_light_zoo_keeps_its_outputs(name):
    model = onnx.load(ZOO / f"light_{name}.onnx")
    expected = numpy_helper.to_array(onnx.load_tensor(ZOO / f"light_{name}_output_0.pb"))
    # The input that ONNX's own test runner makes.
    x = (np.arange(3 * 224 * 224) / (3 * 224 * 224)).astype("float32").reshape(1, 3, 224, 224)
    for target in ("onnxruntime", "portable"):
        np.testing.assert_allclose(
            load(repaired(model, target=target))([x])[0], expected, 2e-3, 1e-7
        )


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Clip<min=-0.5, max=3.0>(x)", 7),
        ("y = Pad<pads=[0,0,1,0,0,0,0,2], value=2.0>(x)", 8),
        ("y = Slice<starts=[1], ends=[3], axes=[2]>(x)", 9),
        ("y, i = TopK<k=2>(x)", 9),
        ("y = Softmax(x)", 7),
        *(
            (f'y = Upsample<mode="{m}", scales=[1.0,1.0,2.5,3.0]>(x)', 7)
            for m in ("nearest", "linear")
        ),
        *(
            (f's = Constant<value=float[4]{{1,1,{n},{n}}}>()  y = Resize<mode="{m}">(x, s)', 10)
            for m in ("nearest", "linear")
            for n in (0.8, 1.7)
        ),
    ],
)
def test_operators_that_changed_keep_their_meaning(body, opset):
    model, x = parse(body, opset), np.arange(16, dtype="float32").reshape(1, 1, 4, 4)
    run = load(repaired(model, target="portable"))
    np.testing.assert_allclose(run([x])[0], load(model)([x])[0], 1e-6)
    x[0, 0, 1, 1] = NAN
    assert np.isnan(run([x])[1])


def test_a_sound_model_keeps_its_opset():
    model = parse("y = Relu(x)", 7)
    del model.graph.node[1], model.graph.output[1]
    assert nanfix.repair(model) == model


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("scales", [(0.6, 0.6), (0.6, 1.7), (1.7, 1)], ids=str)
def test_a_nearest_resize_keeps_its_pixels(scales, is_constant):
    text = "g(float[1,1,5,5] x, float[4] s) => (float[1,1,h,w] y)"
    model = parsed(f"{text} {{ m = ReduceMax<axes=[0]>(x)  y = Resize(m, s) }}", 10)
    args = [np.arange(25, dtype="float32").reshape(1, 1, 5, 5), np.float32([1, 1, *scales])]
    if is_constant:
        model.graph.initializer.append(numpy_helper.from_array(args.pop(), "s"))
        del model.graph.input[1]
    np.testing.assert_array_equal(load(repaired(model))(args)[0], load(model)(args)[0])


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("float16", "Clip<min=0.5, max=6.0>"),
        ("float16", "Clip<min=0.5>"),
        ("float16", "Pad<pads=[1,1], value=2.0>"),
        ("double", "Pad<pads=[1,1], value=2.0>"),
    ],
)
def test_bounds_and_padding_get_their_operands_dtype(kind, step):
    text = f"g({kind}[4] x) => ({kind}[n] y, {kind}[1] top)"
    model = parsed(f"{text} {{ y = {step}(x)  top = ReduceMax(x) }}", 10)
    x = np.array([-1, 1, 3, 9], kind)
    np.testing.assert_array_equal(load(repaired(model))([x])[0], load(model)([x])[0], strict=True)
