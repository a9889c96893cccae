"""Integers, booleans, mixed dtypes and bfloat16."""

import pytest
import torch

from e2e.harness import Function, export_program, expressions, noise


@pytest.mark.thorough
def test_int64_keeps_every_digit(export):
    x = torch.tensor([[2**53, 1, 2], [-(2**62), 3**30, 7], [2**31 + 1, 2**31 + 3, -3]])
    sources = ["x.sum()", "x.sum(1)", "x.prod(1)", "x.prod()", "x.cumsum(1)", "x ** 3", "x.amax(1)"]
    sources += ["x // 7", "x % -5", "x.fmod(9)", "x.relu()", "x.clamp(-5, 2**53 + 1)", "x @ x"]
    sources += ["x.maximum(x.T)", "x.minimum(x.T)", "x.amin(0)", "x.sign()", "x.sort().values"]
    export(expressions(sources), x, door="export", dynamic=True).check()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32], ids=str
)
def test_narrow_integers_and_booleans(export, dtype):
    sources = ["x.isnan()", "x.masked_fill(y > 0, 1)", "torch.where(y > 0, x, x.flip(0))"]
    sources += [
        "x.clamp(0.5, 2)",
        "torch.stack([x, y, y.long()])",
        "x.amax(0)",
        "x.sum(0)",
        "x * x",
    ]
    sources += ["x.maximum(x.flip(0))", "x.tril()", "F.pad(x, (1, 1))", "x.cumsum(1)", "x > x.T"]
    export(
        expressions(sources, "x y"), (noise(3, 3) * 99).long().to(dtype), noise(3, 3), door="export"
    ).check()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8], ids=str)
def test_splits_that_no_optimizer_unpacks(export, dtype):
    function = expressions(["x.split(2, 1)", "x.split([1, 2])", "x.unbind(1)"])
    export(function, (noise(3, 5) * 99).long().to(dtype), door="export", optimize=False).check()


@pytest.mark.parametrize("count", [1, 3])
def test_truncating_division_in_float16(export, count):
    x, y = torch.tensor([7, -7, 3.0]).half(), torch.tensor([0.7, 0.7, 0.1]).half()[:count]
    export(lambda x, y: x.div(y, rounding_mode="trunc"), x, y, door="export").check()


def in_bfloat16(source, door, **fixes):
    args = noise(2, 4, 4).bfloat16(), noise(2, 4, 4).bfloat16()
    model = export_program(Function(expressions([source], "x y")), args, door, fixes).model
    nodes = (node for node in model.graph if node.op_type != "Constant")
    operands = ((node.op_type, node.inputs[node.op_type == "Where"]) for node in nodes)
    return {
        op_type for op_type, x in operands if x.dtype is not None and x.dtype.name == "BFLOAT16"
    }


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*no kernel")
@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
@pytest.mark.parametrize(
    "source",
    [
        *("x.clamp(min=0)", "x.relu()", "x.softmax(-1)", "x.maximum(y)", "x.exp()", "x.sign()"),
        *("x.amax(1)", "F.max_pool1d(x, 2)", "x.isinf()", "x * 0.0 + 1e-9", "x.topk(2)"),
    ],
)
def test_a_fix_needs_no_bfloat16_kernel_that_stock_does_not(source, target):
    # The stock optimizer deletes the user's own Add of an epsilon.
    allowed = in_bfloat16(source, "stock") | {"Cast"} | ({"Add"} if "+" in source else set())
    assert in_bfloat16(source, "export", target=target) <= allowed


def test_bfloat16_stays_and_gets_one_warning():
    with pytest.warns(
        UserWarning, match=r"no kernel for .*Gemm.* in bfloat16.*model.float"
    ) as caught:
        program = export_program(
            torch.nn.Linear(2, 2).bfloat16().eval(), (noise(1, 2).bfloat16(),), "export"
        )
    assert sum("no kernel" in str(each.message) for each in caught) == 1
    assert [node.op_type for node in program.model.graph] == ["Gemm"]


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8], ids=str)
def test_einsum_widens_an_integer_that_it_sums_alone(export, dtype):
    calls = ["torch.einsum('ik,j->ij', x, y)", "torch.einsum('ik,k->i', x, y)"]
    x = torch.full((2, 3), torch.iinfo(dtype).max, dtype=dtype)
    export(
        expressions(calls, "x y"), x, torch.tensor([1, 0, 0], dtype=dtype), door="export"
    ).check()


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bool], ids=str)
@pytest.mark.parametrize("values", [[], 2, [0, 2], [1, 2]], ids=str)
def test_any_and_all(export, values, dtype):
    calls = [f"x.{f}({how})" for f in ("any", "all") for how in ("", "-1, True", "(0,)", "()")]
    export(expressions(calls), torch.tensor(values).to(dtype), door="export").check()
