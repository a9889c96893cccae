"""check() says "ok" only of what it examined, and fails only what is wrong."""

import json

import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from onnxscript import opset18 as op
from torch.export import Dim

import onnxscript_nanfix as nanfix
from e2e.harness import Function, noise

X = noise(4, 3)
BATCH = (({0: "batch"},),)


def file_of(function, *args, **options):
    """The export of other code, with nothing that ties it to torch."""
    model = nanfix.export(Function(function), args, verbose=False, **options).model_proto
    for node in model.graph.node:
        del node.metadata_props[:]
    return model


def overflowing(x):
    return (x + x) * x / (x * x + 2)


@pytest.mark.parametrize("from_file", [False, True])
def test_an_overflow_in_eager_alone_is_a_finding(from_file):
    x = torch.tensor([1, 400]).half()
    model = file_of(overflowing, x) if from_file else None
    finding, *_ = nanfix.check(Function(overflowing), x, onnx_model=model).findings
    assert (finding.op, finding.input) == ("aten.mul.Tensor", "the example")
    assert "Eager overflowed" in finding.effect


def test_an_underflow_in_eager_alone_is_a_finding():
    assert not nanfix.check(Function(lambda x: x / (x * x)), torch.tensor([1, 1e-4]).half()).ok


def test_an_overflow_in_onnx_alone_is_named():
    model = Function(lambda x: torch.logaddexp(x, x))
    x = torch.tensor([1.0, 200])
    report = nanfix.check(model, x, onnx_model=torch.onnx.export(model, (x,), verbose=False))
    assert "ONNX overflowed" in report.findings[0].effect


def test_a_file_that_is_right_at_one_size_only():
    model = file_of(lambda x: x - x.sum(0) / 4, X, dynamic_shapes=BATCH)
    finding, *_ = nanfix.check(Function(lambda x: x - x.mean(0)), X, onnx_model=model).findings
    assert "of shape [" in finding.input


def test_an_operator_that_is_right_at_one_size_only_is_placed():
    table = {torch.ops.aten.mean.dim: lambda x, dim: op.ReduceSum(x, dim, keepdims=0) / 4.0}
    model = Function(lambda x: x - x.mean(0))
    report = nanfix.check(model, X, dynamic_shapes=BATCH, custom_translation_table=table)
    assert report.findings[0].op == "aten.mean.dim"


def sizes(report, position=0):
    return {
        json.loads(each[each.index("[") :].split("]")[position] + "]")[0] for each in report.shapes
    }


@pytest.mark.parametrize(
    ("axis", "tried"),
    [("batch", {0, 1, 2, 3, 4, 5, 8}), (Dim("batch", min=3, max=6), {3, 4, 5, 6})],
)
def test_the_sizes_that_are_tried(axis, tried):
    report = nanfix.check(Function(torch.neg), X, dynamic_shapes=(({0: axis},),))
    assert report.ok, str(report)
    assert sizes(report) == tried


@pytest.mark.parametrize("named", [True, False])
def test_tied_axes_stay_tied_and_indices_stay_in_range(named):
    def function(x, longer, index):
        return (x + longer[1:])[index]

    args = (X, noise(5, 3), torch.tensor([3, 0]))
    model = file_of(function, *args, dynamic_shapes=(({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, None),))
    for value in () if named else model.graph.input[:2]:
        value.type.tensor_type.shape.dim[0].ClearField("dim_param")
    report = nanfix.check(Function(function), args, onnx_model=model)
    assert report.ok, str(report)
    assert sizes(report) >= {1, 2, 3, 5, 8}


def test_an_axis_that_came_out_fixed():
    model = Function(lambda x: x.reshape(12))
    static = file_of(model.function, X)
    (finding,) = nanfix.check(model, X, onnx_model=static, dynamic_shapes=BATCH).findings
    assert "asked to be dynamic, and came out fixed at 4" in finding.effect
    report = nanfix.check(Function(lambda x: sum(x.T)), X, dynamic_shapes=(({1: Dim.AUTO},),))
    assert report.ok
    assert "came out fixed at 3" in str(report)


def test_bfloat16_inputs_and_outputs():
    x = X.bfloat16()
    nanfix.assert_matches(Function(lambda x: (x.float().amax(1) * 3).bfloat16()), x)
    model = Function(lambda x: x.float().amax(1).bfloat16())
    assert nanfix.check(model, x, only=[]).findings[0].fix == "amax"


def test_a_missing_kernel_is_named_with_its_node():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 20]>
        g(bfloat16[4,3] x) => (bfloat16[4,3] y) { [growth] y = Exp(x) }""")
    with pytest.raises(ValueError, match="no kernel for the Exp node 'growth' in bfloat16"):
        nanfix.check(Function(torch.exp), X.bfloat16(), onnx_model=model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_what_varies_with_eagers_kernel_is_a_note(dtype):
    model = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v))
    args = tuple(noise(1, 2, length, 8, dtype=dtype, seed=i) for i, length in enumerate((1, 5, 5)))
    report = nanfix.check(model, args)
    assert report.ok, str(report)
    assert "varies with its kernel" in str(report)


@pytest.mark.thorough
def test_an_infinite_key_beside_a_query_whose_sign_goes_by_rounding():
    """In float16 the first query is above 0, and in float32 below. The second is 1."""
    a, b = torch.tensor([[1 + 23 / 1024, 1], [1 + 22 / 1024, 0]]).half()[..., None]

    def model(q, k):
        query = (q * a * a - q * b * b - 5 / 2048).repeat(1, 1, 1, 8)
        return F.scaled_dot_product_attention(query, k, values)

    # The fused kernel gives zeros for a score of inf in a row that fills a vector.
    values = noise(1, 1, 32, 8, dtype=torch.float16, seed=1)
    report = nanfix.check(Function(model), (torch.ones(2, 1).half(), values * 0.5))
    assert report.ok, str(report)
    assert "whose sign goes by rounding" in str(report)


@pytest.mark.thorough
def test_the_order_of_ties_is_a_note_but_a_wrong_index_is_not():
    model, x = Function(lambda x: x.topk(3).indices * 2), noise(2, 40)
    report = nanfix.check(model, x)
    assert report.ok, str(report)
    assert "order of equal elements" in str(report)

    def topk(x, k):
        values, indices = op.TopK(x, [k])
        return values, indices * 0

    table = {torch.ops.aten.topk.default: topk}
    assert not nanfix.check(model, x * 0, custom_translation_table=table, ignore=["nan", "inf"]).ok


def two_faults(x):
    return x.amax(1), x.sign()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ("amax", ["sign"]),
        (["aten.sign", "aten::amax"], []),
        (["aten.sign.default", "argmax"], ["amax"]),
        ("nan", []),
    ],
)
def test_ignoring(ignore, left):
    report = nanfix.check(Function(two_faults), X, only=[], ignore=ignore)
    assert [finding.fix for finding in report.findings] == left
    assert report.ok == (not left)
    for name in [ignore] if isinstance(ignore, str) else ignore:
        assert f"\n - {name}: " in str(report).partition("Ignored")[2]


@pytest.mark.parametrize("name", ["nans", "aten.amax.other", "", "aten", 3])
def test_an_unknown_name_to_ignore_is_an_error(name):
    with pytest.raises(ValueError, match="Can't ignore"):
        nanfix.check(Function(two_faults), X, ignore=[name])


def test_the_report_says_what_was_examined_and_what_was_not():
    model = Function(lambda p, i: F.binary_cross_entropy(p[i], p[i].round()))
    report = json.loads(nanfix.check(model, (X.sigmoid(), torch.tensor([2, 3]))).to_json())
    assert "CPUExecutionProvider" in report["runtime"]
    assert len(report["inputs"]) == report["compared"]
    assert report["shapes"] == ["args_0 [4, 3], args_1 [2]"]
    for text in ("eager rejects it", "no dynamic axis", "Other values of args_1"):
        assert text in " ".join(report["not_examined"])


def test_two_operators_that_do_harm_only_together_are_both_named():
    def spread(x):
        highest = x.amax(1)
        scaled = x * 2
        return highest - scaled.amin(1)

    x = torch.tensor([[1, 2, float("nan"), 3]])
    stock = torch.onnx.export(Function(spread), (x,), verbose=False)
    findings = nanfix.check(Function(spread), x, onnx_model=stock).findings
    assert [each.op for each in findings] == ["aten.amax.default", "aten.amin.default"]
    assert len({each.source for each in findings}) == 2
