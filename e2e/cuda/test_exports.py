"""Each fault of the CUDA provider, as a model meets it: wrong as stock exports it, and cured."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import onnxscript_nanfix as nanfix
from e2e import contract, harness
from e2e.contract import INF, NAN
from e2e.cuda import imitation
from e2e.harness import DOORS, noise
from e2e.runtimes.exports import run
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime

LOWEST = torch.finfo(torch.float32).min
ROWS = torch.tensor([[-INF, -INF, -INF], [-INF, LOWEST, -INF], [-INF, NAN, 1.0], [-INF, 2, INF]])
Q = noise(1, 2, 3, 4)
PADDED = torch.tensor([[-INF] * 3, [LOWEST] * 3, [LOWEST / 2, -INF, LOWEST]])
INDEX = torch.tensor([0, 0, 0, 1, 1, 2, 2, 3, 3, 3])
FACTORS = torch.tensor([0, 1e30, 1e30, INF, 0, NAN, 2, 1e30, 1e30, 0])
SDPA = "F.scaled_dot_product_attention"


def spoilt(x, index, value=NAN):
    x = x.clone()
    x[index] = value
    return x


# The call, its inputs, and the opset.
CASES = {
    "a maximum of -inf": ("[x.amax(1), (-x).amin(1), x.double().amax(1)]", [ROWS]),
    "its index": ("[x.argmax(0), (-x).argmin(0), y.argmax(0)]", [ROWS.T + 0, ROWS.T.half()]),
    "a padded row": (f"{SDPA}(x, x, x, y)", [Q, PADDED]),
    "a padded row in float16": (f"{SDPA}(x, x, x, y > -inf)", [Q.half(), PADDED]),
    "a low mask in the node": (f"{SDPA}(x, x, x, y)", [Q, PADDED], 23),
    "a NaN query in the node": (f"{SDPA}(x, y, y[..., :2])", [spoilt(Q, (0, 1, 2, 0)), Q + 1], 23),
    "a NaN in the only key": (
        f"{SDPA}(x, y, x[..., :2], is_causal=True)[:, :, 0]",
        [Q, spoilt(Q, (0, 1, 0, 0))],
        23,
    ),
    "nothing to reduce": ("[x.sum(0), x.prod(0), x.long().sum(0), x.norm(dim=0)]", [noise(0, 3)]),
    "a logarithm of nothing": ("x.logsumexp(1, True)", [noise(2, 0)]),
    "a large pool": ("F.adaptive_avg_pool2d(x, 1)", [torch.full((1, 2, 128, 128), 8.0).half()]),
    "a large loss": ("F.mse_loss(x, -x)", [torch.full((5000,), 2.0).half()]),
    "a large variance": (
        "[F.instance_norm(x), F.group_norm(x, 2)]",
        [noise(2, 4, 3, 3).half() * 600],
    ),
    "a group of one": ("F.group_norm(x, 2, bias=x[0, :, 0])", [noise(3, 2, 1) * 1e-3]),
    "an odd gelu": ("F.gelu(x, approximate='tanh')", [noise(3, 3).half() + 3]),
    "a gelu of one": ("F.gelu(x, approximate='tanh')", [noise(1).half()]),
    "a NaN in a scatter": (
        "[x.scatter_reduce(0, y, z, 'amax'), x.scatter_reduce(0, y, z, 'amin')]",
        [torch.tensor([1, NAN, 1, 1, NAN]), INDEX, FACTORS],
    ),
    "a NaN in a product": (
        "x.scatter_reduce(0, y, z, 'prod')",
        [torch.tensor([-1.0, 1, 1, 1, NAN]), INDEX, FACTORS],
    ),
    "counting": ("x.index_put((y,), y, accumulate=True)", [torch.arange(4), INDEX]),
    "a far row": ("x.log_softmax(1)", [torch.tensor([[LOWEST] * 3, [-1e9] * 3])]),
    "float64 digits": (
        "[x.softmax(1), x.log_softmax(1), F.layer_norm(x, (5,))]",
        [noise(2, 5).double()],
    ),
    "quantizing": (
        "torch.fake_quantize_per_tensor_affine(x, 0.5, 128, 0, 255)",
        [torch.tensor([NAN, 1.0, -INF])],
    ),
    "quantizing a large value": (
        "torch.fake_quantize_per_channel_affine(x, y, y.int(), 0, 0, 255)",
        [torch.tensor([[1e12, 1.0], [4.0, 1e12]]), torch.tensor([1.0, 2.0])],
    ),
    "a pool of -inf": ("F.max_pool1d(x, 3)", [ROWS.half()]),
    "a NaN weight": (
        "F.conv_transpose1d(x, y, stride=2)",
        [noise(1, 1, 3), torch.tensor([[[NAN, 1.0]]])],
    ),
    "a NaN weight in a group": (
        "F.conv_transpose2d(x, y, stride=2, padding=1, groups=2)",
        [noise(2, 4, 3, 3), spoilt(noise(4, 3, 3, 3), (3, 1, 0, 1))],
    ),
    "neighbours that cancel": (
        "F.interpolate(x, scale_factor=2, mode='bilinear')",
        [torch.tensor([[[[-683.0, 2050.0]] * 2]]).half()],
    ),
    "a whole power": ("x ** y", [torch.tensor([3, 2]), torch.tensor([1, 5])]),
    "a large integer": ("[x.amax(0), x.amin(0)]", [torch.tensor([2**53 + 1, 2**53 + 3])]),
}


def problems(name, door, runtime, **fixes):
    source, args, *opset = CASES[name]
    model = harness.Function(harness.expressions([source], " ".join("xyz"[: len(args)])))
    options = {"opset_version": opset[0]} if opset else {}
    file = harness.export_program(model, tuple(args), door, fixes, **options).model_proto
    pairs = zip(run(runtime, file, args), contract.arrays(model(*args)), strict=True)
    return [found for pair in pairs if (found := contract.difference(*pair, ulp=16, scale=0.25))]


@pytest.mark.parametrize(
    ("door", "target"),
    [
        ("export", "onnxruntime"),
        ("table", "onnxruntime"),
        *(pytest.param(door, "cuda", marks=pytest.mark.thorough) for door in DOORS),
        pytest.param("export", "portable", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_it_is_cured(cuda, name, door, target):
    assert not problems(name, door, cuda, target=target)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_the_cure_is_right_on_the_cpu_too(name):
    assert not problems(name, "export", OnnxRuntime())


@pytest.mark.upstream
@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_the_stock_export_meets_it(name):
    try:
        assert problems(name, "stock", imitation.run)
    except (RuntimeError, imitation.Hang) as error:
        assert "while running" in str(error) or "never return" in str(error)


@pytest.mark.parametrize("opset", [18, 23])
def test_attention_asks_no_maximum_for_an_infinity(opset):
    """Even with no guard, as for a target whose ReduceMax has no known fault."""
    model = harness.Function(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask))
    fixes = {"target": nanfix.Target("faultless")}
    file = harness.export_program(model, (Q, PADDED), "export", fixes, opset_version=opset)
    (actual,) = run(imitation.run, file.model_proto, (Q, PADDED))
    np.testing.assert_allclose(actual, model(Q, PADDED), 1e-5, 1e-6)


@pytest.mark.filterwarnings("ignore:The ONNX model raises")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[0] if x.shape[0] > 3 else x).argmax(0),
        lambda x: (x[0] if x.sum() > 12 else x).argmax(0),
    ],
    ids=["sizes", "values"],
)
def test_a_check_raises_in_a_model_of_integers(cuda, function):
    model, x = harness.Function(function), torch.ones(3, 4)
    file = harness.export_program(model, (x,), "export", dynamic_shapes=(({0: "n"},),)).model_proto
    np.testing.assert_array_equal(run(cuda, file, [x])[0], model(x))
    with pytest.raises(Exception, match="This model was not exported for"):
        run(cuda, file, [torch.ones(4, 4)])


@pytest.mark.filterwarnings("ignore:The ONNX model raises")
def test_no_size_comes_out_of_an_if(cuda):
    def function(x):
        y, width = (-x, x.shape[1] // 2) if x.shape[0] > 8 else (x.abs(), x.shape[1] + 3)
        return y.new_ones(width) * y.amax(), *x.chunk(2, 0), *x.split((x.shape[1] + 1) // 2, 1)

    model = harness.Function(function)
    shapes = harness.dynamic_shapes([x := noise(10, 10)])
    program = harness.export_program(model, (x,), "export", dynamic_shapes=shapes)
    chosen = [x for node in program.model.graph if node.op_type == "If" for x in node.outputs]
    assert chosen and all(each.dtype.is_floating_point() for each in chosen)
    for x in (noise(14, 4), noise(5, 9)):
        np.testing.assert_equal(run(cuda, program.model_proto, [x]), contract.arrays(model(x)))


def gelu_by_hand(x):
    return 0.5 * x * (1.0 + torch.tanh(x * math.sqrt(2 / math.pi) * (1.0 + 0.044715 * x * x)))


@pytest.mark.parametrize("door", DOORS)
def test_an_even_gelu_stays_in_float16(door):
    model = harness.Function(lambda x: (F.gelu(x, approximate="tanh"), gelu_by_hand(x)))
    x, shapes = noise(3, 4).half(), (({0: "n"},),)
    graph = harness.export_program(model, (x,), door, dynamic_shapes=shapes).model.graph
    kernels = [node for node in graph if node.op_type in ("Gelu", "Tanh")]
    assert [node.inputs[0].dtype.bitwidth for node in kernels] == [16, 16]
