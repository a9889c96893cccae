"""A small error is cured by default wherever it can be seen, and paid for nowhere else."""

import numpy as np
import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnxscript_nanfix as nanfix
from e2e.contract import INF, NAN
from e2e.harness import DOORS, expressions, load, noise

TAIL = torch.tensor([-20.0, -25, -17, -30, -60])
LONG = 3_000_000


def each_alone(calls):
    """One export can hold them all, if no two share a node."""
    return expressions([call.replace("x", f"(x - {n})", 1) for n, call in enumerate(calls)], "x y")


def test_the_tail_of_a_sigmoid_where_it_shows(export):
    calls = ["x.sigmoid()", "x.sigmoid().log()", "x.sigmoid().argsort()", "x.sigmoid() * 1e9"]
    calls += ["F.normalize(x.sigmoid() * y, 1, 0, 0)", "(x.sigmoid() * y).log()"]
    calls += [
        "x.sigmoid() * (-y).sigmoid()",
        "(x.sigmoid() * y).topk(2)",
        "(1 - (-x).sigmoid()).log()",
    ]
    export(each_alone(calls), TAIL, torch.arange(1.0, 6), door="export").check(ulp=8)


@pytest.mark.parametrize("door", DOORS)
def test_a_sigmoid_that_only_gates_keeps_its_kernel(export, door):
    calls = ["F.silu(x)", "x.sigmoid() * y", "F.glu(x)", "F.silu(x) * y @ y.T"]
    exported = export(each_alone(calls), noise(2, 4), noise(2, 4), door=door)
    assert exported.op_types.count("Sigmoid") == len(calls)
    assert "Exp" not in exported.op_types


@pytest.mark.thorough
@pytest.mark.parametrize("door", DOORS)
def test_long_sums(export, door):
    calls = ["x.mean(0)", "x.sum()", "x.T.sum(1)", "x.cumsum(0)[-1]", "x.var(0)", "x.norm(dim=0)"]
    calls += ["F.mse_loss(x, x * 2)", "F.nll_loss(x, x[:, 0].long())"] * (door == "export")
    calls += ["torch.einsum('ij->j', x)", "F.group_norm(x.T[None], 1)"] * (door == "export")
    function, x = expressions(calls), torch.tensor([[0.1, 0.7], [0.3, 0.2]]).repeat(LONG // 2, 1)
    exported = export(function, x[:8], door=door, dynamic_shapes=(({0: "rows"},),))
    for actual, (call, true) in zip(exported.run(x), function(x.double()).items(), strict=True):
        np.testing.assert_allclose(actual, true, 1e-5, err_msg=call)


def test_a_long_layer_norm(export):
    x = torch.tensor([0.1, 0.7, 0.3]).repeat(1, LONG // 3)
    exported = export(lambda x: F.layer_norm(x, (LONG,)), x, door="export")
    np.testing.assert_allclose(exported.run()[0], F.layer_norm(x.double(), (LONG,)), 1e-5)


@pytest.mark.parametrize("door", DOORS)
def test_a_short_sum_keeps_its_kernel(export, door):
    function = expressions(["x.sum(1)", "x.mean(-1)", "x.cumsum(1)"])
    shapes = (({0: "batch"},),)
    assert (
        "Cast" not in export(function, noise(2, 3, 8192), door=door, dynamic_shapes=shapes).op_types
    )


def test_a_file_gets_the_same_cures():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        g(float[n] x) => (float[n] a, float[n] b, float[1] c, float[1] d, float[1] e) {
        s = Sigmoid(x)  a = Log(s)  t = Sigmoid(x)  b = Mul(x, t)
        c = ReduceMean(x)  d = ReduceSumSquare(x)  e = ReduceLogSumExp(x) }""")
    repaired = nanfix.repair(model)
    assert [node.output[0] for node in repaired.graph.node if node.op_type == "Sigmoid"] == ["t"]
    assert nanfix.repair(repaired) == repaired
    x = np.tile(np.float32([-20.1, -20.7]), LONG // 2)
    a, _, *sums = load(repaired)([x])
    np.testing.assert_allclose(a, x, 1e-6)
    x = x.astype(np.float64)
    np.testing.assert_allclose(np.ravel(sums), [x.mean(), x @ x, np.log(np.exp(x).sum())], 1e-6)


def test_a_bias_tells_that_a_sum_is_short_where_the_rank_is_lost():
    def repaired(bias):
        model = onnx.parser.parse_model(f"""<ir_version: 6, opset_import: ["": 11]>
            g(float[n] x, int64[k] shape) => (float[n] y) <{bias}>
            {{ a = Reshape(x, shape)  c = Add(a, b)  y = ReduceMean<axes = [-1]>(c) }}""")
        return [node.op_type for node in nanfix.repair(model).graph.node]

    assert "Cast" not in repaired("float[2] b = {1, 2}")
    assert "Cast" in repaired("float[1] b = {1}")


def test_a_subnormal_weight_of_a_softmax_where_it_shows(export):
    """Without AVX-512, ONNX Runtime's Softmax gives 0 for it. The graph tells on any processor."""
    calls = ["x.softmax(0).log()", "x.softmax(0) @ y", "x.softmax(0).topk(3).indices"]
    x, y = torch.tensor([0.0, -95, -90]), torch.tensor([1.0, INF, 1])
    exported = export(each_alone(calls), x, y, door="export")
    assert "Softmax" not in exported.op_types
    # A subnormal number has few digits.
    exported.check(ulp=64)


def test_any_other_softmax_keeps_its_kernel(export):
    calls = ["x.softmax(0)", "x.softmax(0) @ y.nan_to_num(0, 0, 0).tanh()", "x.softmax(0).argmax()"]
    exported = export(each_alone(calls), noise(3), noise(3), door="export")
    assert exported.op_types.count("Softmax") == len(calls)


def test_attention_with_a_tiny_weight_on_an_infinite_value(export):
    q, k = torch.ones(1, 1, 1, 1), torch.tensor([0.0, -95]).view(1, 1, 2, 1)
    exported = export(F.scaled_dot_product_attention, q, k, k * 0 + INF, door="export")
    assert "Softmax" not in exported.op_types
    assert exported.run()[0].item() == INF


@pytest.mark.parametrize(("door", "opset"), [("table", 20), ("export", 20), ("export", 23)])
def test_an_unmasked_row_whose_scores_are_all_minus_infinity(export, door, opset):
    q, k = torch.tensor([[[[-INF, 1], [1, 2], [NAN, 0]]]]), noise(1, 1, 3, 2).abs()
    exported = export(F.scaled_dot_product_attention, q, k, k + 1, door=door, opset_version=opset)
    actual = exported.run()[0][0, 0]
    assert (actual[0] == 0).all() and np.isnan(actual[2]).all()
    # Each key has its infinity in another feature.
    q, k = torch.tensor([[[[1.0, 2], [1, -2], [0, 1]]]]), k.clone()
    k[..., [0, 1, 2], [0, 1, 0]] = -INF
    actual = exported.run(q, k, torch.ones_like(k))[0][0, 0]
    assert (actual[0] == 0).all() and np.isnan(actual[1:]).all()


def test_attention_behind_a_layer_norm_pays_for_nothing(export):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
    exported = export(layer, noise(2, 3, 8), door="export", opset_version=20)
    assert "Softmax" in exported.op_types
    assert not {"ReduceSum", "Where"} & set(exported.op_types)
    for value in (NAN, INF, 1e30):
        x = noise(2, 3, 8)
        x[0, 1, 2] = value
        assert np.isfinite(exported.run(x)[0][1]).all()
        assert value == 1e30 or not exported.differences(x, ulp=64, scale=1)
