"""Each rewrite rule that we keep: where it applies, and where it must not."""

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
import torch
from torch import nn

from e2e.harness import load, noise
from onnxscript_nanfix.passes import optimizer


def conv(before="", bias=0, op_type="Conv"):
    return (
        "w = Constant<value=float[1,1,2]{1,2}>()"
        f"b = Constant<value=float[1]{{{bias}}}>() {before or 'p = Neg(x)'} y = {op_type}(p, w, b)"
    )


def padded(pads, value):
    return conv(
        f"n = Constant<value_ints={pads}>() v = Constant<value_float={value}>() p = Pad(x, n, v)", 1
    )


def gemm(bias):
    return f"b = Constant<value=float[1]{{{bias}}}>() y = Gemm<transB=1>(x, x, b)"


def filled(value, to):
    return f"s = Shape(x)  c = ConstantOfShape{value}(s)  y = Cast<to={to}>(c)"


def one_slice(start, end, step):
    bounds = zip("seat", (start, end, 0, step), strict=True)
    return (
        " ".join(f"{n} = Constant<value_ints=[{v}]>()" for n, v in bounds)
        + " y = Slice(x, s, e, a, t)"
    )


def scatter(reduction):
    return f"""s = Shape<start=0>(x)  z = Constant<value_int=0>()  o = Constant<value_int=1>()
        n = Gather<axis=0>(s, z)  r = Range(z, n, o)  a = Constant<value_ints=[-1]>()
        i = Unsqueeze(r, a)  u = Neg(x)  y = ScatterND<reduction="{reduction}">(x, i, u)"""


def reshaped(first, second):
    shapes = f"a = Constant<value_ints={first}>() b = Constant<value_ints={second}>()"
    return f"{shapes} r = Reshape(x, a) y = Reshape(r, b)"


def unsqueezed(first, second):
    axes = f"a = Constant<value_ints=[{first}]>() b = Constant<value_ints=[{second}]>()"
    return f"{axes} u = Unsqueeze(x, a) y = Unsqueeze(u, b)"


SQUEEZED = "a = Constant<value_ints=[-1]>()  s = Squeeze(x)  y = Reshape(s, a)"
# By rule: the input's shape, a graph that it rewrites, and one that it must leave.
RULES = {
    "no_op_cast": ("3", "y = Cast<to=1>(x)", "y = Cast<to=10>(x)"),
    "no_op_expand": ("1", *(f"s = Constant<value_ints=[{n}]>() y = Expand(x, s)" for n in (1, 3))),
    "collapse_slice": ("n", one_slice(0, 2**63 - 1, 1), one_slice(0, 3, 1)),
    "collapse_slice2": ("3", one_slice(-3, 3, 1), one_slice(2, -4, -1)),
    "no_op_transpose": ("2,2", "y = Transpose<perm=[0,1]>(x)", "y = Transpose<perm=[1,0]>(x)"),
    "reshape_reshape": ("n,m", reshaped([-1, 3], [-1, 2]), reshaped([0, -1, 1], [0, 0])),
    "transpose_transpose": (
        "2,3,4",
        "t = Transpose<perm=[1,0,2]>(x)  y = Transpose<perm=[0,2,1]>(t)",
        "t = Transpose<perm=[1,0,2]>(x)  u = Neg(t)  y = Transpose<perm=[0,2,1]>(u)",
    ),
    "unsqueeze_unsqueeze": ("2,3", unsqueezed(1, 0), unsqueezed(-1, 1)),
    "squeeze_reshape_1d": (("n", "n,2"), SQUEEZED, SQUEEZED),
    "successive_relu": ("3", "r = Relu(x)  y = Relu(r)", "r = Relu(x)  n = Neg(r)  y = Relu(n)"),
    "cast_of_zeros": ("n", filled("", 7), "s = Shape(x)  y = Cast<to=1>(s)"),
    "cast_of_a_fill": ("n", *(filled(f"<value=int64[1]{{{n}}}>", 2) for n in (200, 300))),
    "scatter_everything": ("n,2", scatter("none"), scatter("add")),
    "pad_into_conv": ("1,1,4", padded([0, 0, 1, 0, 0, 2], 0.0), padded([0, 0, 1, 0, 0, 2], 1.0)),
    "pad_into_conv_cropping": ("1,1,4", padded([0, 0, 1] * 2, 0.0), padded([0, 0, -1] * 2, 0.0)),
    "conv_bias": ("1,1,4", conv(bias=0), conv(bias=1e-30)),
    "conv_transpose_bias": ("1,1,4", *(conv(bias=n, op_type="ConvTranspose") for n in (0, 1e-30))),
    "gemm_bias": ("2,3", gemm(0), gemm(1e-30)),
}


def outline(model):
    return [(n.op_type, len(n.input)) for n in model.graph.node if n.op_type != "Constant"]


@pytest.mark.parametrize("applies", [True, False])
@pytest.mark.parametrize("rule", RULES)
def test_simplifications(rule, applies):
    shape, body = RULES[rule][0], RULES[rule][2 - applies]
    shape = shape if isinstance(shape, str) else shape[not applies]
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g(float[{shape}] x) => (y) {{ {body} }}'
    )
    model = onnx.shape_inference.infer_shapes(model)
    optimized = ir.from_proto(model)
    optimizer.OptimizePass()(optimized)
    optimized = ir.to_proto(optimized)
    x = noise(*eval(f"[{shape}]", {"n": 5, "m": 6}))
    actual, expected = load(optimized)([x])[0], load(model)([x])[0]
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, 1e-6)
    assert (outline(optimized) != outline(model)) == applies


def test_two_axes_with_one_name_are_not_taken_for_equal(export):
    exported = export(
        lambda x: (x * 2).reshape(x.shape[1], x.shape[0]) + 1,
        noise(2, 3),
        door="export",
        dynamic_shapes=(({0: "n", 1: "n"},),),
    )
    exported.check()
    assert list(map(str, exported.program.model.graph.inputs[0].shape)) == ["n", "n"]


@pytest.mark.parametrize(("width", "is_constant"), [(4, True), (0, False)])
def test_a_reshape_gets_a_constant_shape(export, width, is_constant):
    def function(x):
        return x.reshape(x.shape[0], width // 2, 2)

    exported = export(function, noise(3, width), door="export", dynamic_shapes=(({0: "n"},),))
    exported.check(noise(5, width))
    assert (exported.op_types == ["Reshape"]) == is_constant


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_grouped_layers_take_their_batch_norms(export, dtype):
    torch.manual_seed(0)
    layers = nn.Conv1d(4, 6, 2, groups=2, bias=False), nn.ConvTranspose1d(6, 4, 2, groups=2)
    model = nn.Sequential(layers[0], nn.BatchNorm1d(6), layers[1], nn.BatchNorm1d(4))
    for seed, tensor in enumerate(x for norm in model[1::2] for x in norm.state_dict().values()):
        tensor.copy_(noise(*tensor.shape, seed=seed).abs() + 0.5 if tensor.ndim else 0)
    exported = export(model.to(dtype), noise(2, 4, 5, dtype=dtype), door="export")
    exported.check(ulp=8, scale=4)
    assert exported.op_types == ["Conv", "ConvTranspose"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "weight", "variance", "folds"),
    [
        (torch.float32, 300, 0, True),
        (torch.float32, 1e37, 0, False),
        (torch.float16, 300, 0, False),
        (torch.float16, 3, 0, True),
        (torch.float16, 1e-3, 6e4, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("layer", [nn.Conv1d, nn.ConvTranspose1d, nn.Linear])
def test_batch_norm_is_folded_only_where_the_weights_hold_it(
    export, layer, dtype, weight, variance, folds
):
    model = nn.Sequential(layer(*[1, 2, 1][: 2 if layer is nn.Linear else 3]), nn.BatchNorm1d(2))
    nn.init.constant_(model[0].weight, weight), nn.init.zeros_(model[0].bias)
    model[1].running_var.fill_(variance)
    x = torch.full((2, 1) if layer is nn.Linear else (2, 1, 2), 1e-3, dtype=dtype)
    exported = export(model.to(dtype), x, door="export")
    exported.check(ulp=4)
    assert ("BatchNormalization" not in exported.op_types) == folds


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize(
    ("function", "dtype", "shape", "fuses"),
    [
        (lambda x, w: rms(x) * w, torch.float32, [8], True),
        (lambda x, w: w * rms(x.float()).half(), torch.float16, [8], True),
        (lambda x, w: (rms(x.float()) * (1 + w.float())).half(), torch.float16, [8], True),
        (lambda x, w: rms(x) * w, torch.float32, [3, 2, 8], False),
        (lambda x, w: rms(x) * w, torch.float64, [8], False),
    ],
)
def test_rms_norm_fusion(export, function, dtype, shape, fuses):
    args = noise(2, 8, dtype=dtype), noise(*shape, dtype=dtype)
    exported = export(function, *args, door="export", opset_version=23)
    exported.check(ulp=4)
    assert ("RMSNormalization" in exported.op_types) == fuses


@pytest.mark.parametrize(("shape", "fuses"), [((2, 3), True), ((1, 3), False), ((2, 1), False)])
def test_rotary_fusion(export, shape, fuses):
    def rotary(x, angles):
        angles, turned = torch.cat([angles, angles], -1), torch.cat([-x[..., 4:], x[..., :4]], -1)
        return x * angles.cos().unsqueeze(1) + turned * angles.sin().unsqueeze(1)

    exported = export(rotary, noise(2, 2, 3, 8), noise(*shape, 4), door="export", opset_version=23)
    exported.check(ulp=4, scale=1)
    assert ("RotaryEmbedding" in exported.op_types) == fuses
