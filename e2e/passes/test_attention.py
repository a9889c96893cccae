"""What becomes of attention for CUDA and by default, and that it keeps its answers."""

import collections
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnxscript_nanfix as nanfix
from e2e import contract, harness
from e2e.contract import INF, NAN
from e2e.cuda import imitation
from e2e.harness import noise
from e2e.ops.test_attention_forms import NEEDS_OPSET_23, repeated, split

HALF, FLOAT, CUDA = torch.float16, torch.float32, {"target": "cuda"}
AXES = ({0: "batch", 1: "length"},) * 2
pytestmark = [pytest.mark.filterwarnings("ignore:.*axis name"), NEEDS_OPSET_23]


class Block(nn.Module):
    """`attend` takes the block, q, k, v and a mask of the keys."""

    def __init__(self, attend, *, is_normed=True, gain=1, groups=1):
        super().__init__()
        torch.manual_seed(0)
        self.norm = nn.LayerNorm(32) if is_normed else nn.Identity()
        self.q, self.k, self.v = nn.Linear(32, 32), *(nn.Linear(32, 32 // groups) for _ in "kv")
        self.q.weight.data *= gain
        self.attend, self.groups = attend, groups
        self.register_buffer("triangle", torch.ones(16, 16).tril().view(1, 1, 16, 16))
        self.bias = nn.Parameter(noise(4, 1, 1))
        self.eval()

    def forward(self, x, keep):
        x = self.norm(x)
        q, k, v = (split(project(x)) for project in (self.q, self.k, self.v))
        k, v = (repeated(each, self.groups) if self.groups > 1 else each for each in (k, v))
        return self.attend(self, q, k, v, keep[:, None, None]).transpose(1, 2).flatten(2)


def inputs(dtype, length=6):
    keep = torch.ones(3, length, dtype=torch.bool)
    keep[1, : length // 2] = keep[2] = False
    return noise(3, length, 32, dtype=dtype), keep


@torch.no_grad()
def exported(model, dtype, fixes=CUDA, door="export", **options):
    options.setdefault("dynamic_shapes", AXES)
    return harness.export_program(model.to(dtype), inputs(dtype), door, fixes, **options).model


def counts(model):
    return collections.Counter(node.op_type for node in model.graph.all_nodes())


def node_of(model):
    (node,) = (each for each in model.graph.all_nodes() if each.op_type == "Attention")
    return node


@torch.no_grad()
def assert_same(file, model, dtype, lengths=(5, 8), specials=(NAN, INF)):
    session, tolerance = imitation.Session(ir.to_proto(file)), 2e-2 if dtype == HALF else 1e-4
    for length in lengths:
        for special in (1, *specials):
            x, keep = inputs(dtype, length)
            x[0, length // 2, 3] = x[1, 0, 0] = special
            with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
                (expected,) = contract.arrays(model(x, keep))
            (actual,) = harness.run_session(session, (x, keep))
            np.testing.assert_allclose(actual, expected, tolerance, tolerance)


def masked(make):
    return lambda block, q, k, v, keep: F.scaled_dot_product_attention(
        q, k, v, make(block, q, keep)
    )


def positions(q):
    return torch.arange(q.shape[2])


PADDED = masked(lambda _, q, keep: keep)
OPEN = {
    "ones": lambda _, q, keep: keep.new_ones(q.shape[2], q.shape[2]),
    "zeros": lambda _, q, keep: q.new_zeros(q.shape[2], q.shape[2]),
    "positions": lambda _, q, keep: (positions(q)[:, None] >= 0).expand(-1, q.shape[2]),
}
CAUSAL = {
    "tril": lambda _, q, keep: keep.new_ones(q.shape[2], q.shape[2]).tril(),
    "triu": lambda _, q, keep: q.new_full((q.shape[2], q.shape[2]), -INF).triu(1),
    "positions": lambda _, q, keep: positions(q) <= positions(q)[:, None],
    "lowest": lambda _, q, keep: (positions(q) > positions(q)[:, None]) * q.new_tensor(-6e4),
    "buffer": lambda block, q, keep: block.triangle[:, :, : q.shape[2], : q.shape[2]] == 1,
}
NEITHER = {
    "strict": lambda _, q, keep: positions(q) < positions(q)[:, None],
    "shifted": lambda _, q, keep: keep.new_ones(q.shape[2], q.shape[2]).tril(1),
    "upper": lambda _, q, keep: positions(q) >= positions(q)[:, None],
    "padded": lambda _, q, keep: keep & (positions(q) <= positions(q)[:, None]),
    "soft": lambda _, q, keep: q.new_full((q.shape[2], q.shape[2]), -3).triu(1),
    "one row": lambda _, q, keep: positions(q) <= torch.arange(1)[:, None],
}


def sample(names, quick):
    return [pytest.param(n, marks=[pytest.mark.thorough] * (n not in quick)) for n in names]


def test_behind_a_norm_the_node_is_packed_and_needs_no_guard():
    model = Block(lambda _, q, k, v, keep: F.scaled_dot_product_attention(q, k, v), groups=2)
    file = exported(model, HALF)
    assert counts(file).keys() == {"LayerNormalization", "MatMul", "Add", "Attention"}
    assert node_of(file).attributes["kv_num_heads"].value == 2
    assert_same(file, model, HALF)


def test_shared_float16_heads_are_not_packed_for_the_cpu():
    file = exported(Block(PADDED, groups=2), HALF, fixes={}, opset_version=23)
    assert node_of(file).inputs[1].shape[1] == 2 and "q_num_heads" not in node_of(file).attributes


class Stacked(Block):
    """With one projection for q, k and v, as in timm."""

    def __init__(self, pick):
        super().__init__(None)
        self.all, self.pick = nn.Linear(32, 96), pick

    def forward(self, x, keep):
        stacked = self.all(self.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(*self.pick(stacked), keep[:, None, None])
        return y.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("pick", [torch.unbind, lambda x: (x[2], x[0], x[1])])
def test_heads_of_one_projection_are_packed(pick):
    file = exported(model := Stacked(pick).eval(), HALF)
    assert "Transpose" not in counts(file) and counts(file)["MatMul"] == 1
    assert_same(file, model, HALF)


def test_projections_are_merged_where_the_heads_are_not_packed():
    def attend(_, q, k, v, keep):
        return F.scaled_dot_product_attention(q.flip(-1), k, v)

    file = exported(model := Block(attend, groups=2), HALF)
    assert [counts(file)[each] for each in ("MatMul", "Add", "Split", "Transpose")] == [1, 1, 1, 2]
    assert_same(file, model, HALF)


def test_heads_that_are_tiled_are_not_taken_for_shared():
    def attend(_, q, k, v, keep):
        k, v = (x[:, :2].repeat(1, 2, 1, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    assert_same(exported(model := Block(attend), HALF), model, HALF)


@pytest.mark.parametrize("name", sample(OPEN, ["positions"]))
def test_a_mask_that_hides_nothing_goes(name):
    file = exported(model := Block(masked(OPEN[name])), HALF)
    assert len(node_of(file).inputs) == 3 and not node_of(file).attributes["is_causal"].value
    assert_same(file, model, HALF)


@pytest.mark.parametrize("name", sample(CAUSAL, ["positions", "buffer"]))
def test_a_causal_mask_becomes_the_attribute(name):
    file = exported(model := Block(masked(CAUSAL[name])), HALF)
    assert len(node_of(file).inputs) == 3 and node_of(file).attributes["is_causal"].value
    assert_same(file, model, HALF)


@pytest.mark.parametrize("name", sample(NEITHER, ["strict", "padded"]))
def test_any_other_mask_stays(name):
    file = exported(model := Block(masked(NEITHER[name])), HALF)
    assert len(node_of(file).inputs) == 4
    assert_same(file, model, HALF)


@pytest.mark.parametrize(("length", "pads"), [(None, 3), (6, 3), (8, 0)])
def test_masked_keys_come_in_fours_for_the_fused_kernel(length, pads):
    model, axes = Block(PADDED).half(), None if length else AXES
    program = harness.export_program(
        model, inputs(HALF, length or 6), "export", CUDA, dynamic_shapes=axes
    )
    assert counts(program.model)["Pad"] == pads
    assert_same(program.model, model, HALF, [length] if length else range(1, 6), specials=())


def test_a_causal_mask_stays_where_a_later_key_may_be_infinite():
    file = exported(model := Block(masked(CAUSAL["tril"]), is_normed=False), HALF)
    assert len(node_of(file).inputs) == 4
    assert_same(file, model, HALF)


def by_hand(step, dtype=None):
    def attend(block, q, k, v, keep):
        scores = step(block, q @ k.mT / 8**0.5, keep)
        return scores.softmax(-1, dtype=dtype).to(v.dtype) @ v

    return attend


def as_bias(keep, like, fill):
    return like.new_zeros(keep.shape).masked_fill(~keep, fill)


STEPS = {
    "bare": lambda _, s, keep: s,
    "-inf": lambda _, s, keep: s.masked_fill(~keep, -INF),
    "filled": lambda _, s, keep: s.masked_fill(~keep, -1e4),
    "added -inf": lambda _, s, keep: s + as_bias(keep, s, -INF),
    "bias": lambda block, s, keep: torch.where(keep, s + block.bias, torch.finfo(s.dtype).min),
    "causal": lambda block, s, keep: s.masked_fill(
        block.triangle[:, :, : s.shape[2], : s.shape[2]] == 0, -INF
    ),
}


@pytest.mark.parametrize("dtype", [HALF, pytest.param(FLOAT, marks=pytest.mark.thorough)], ids=str)
@pytest.mark.parametrize("name", sample(STEPS, ["-inf", "bias"]))
def test_attention_by_hand_gets_the_node(name, dtype):
    file = exported(model := Block(by_hand(STEPS[name], FLOAT)), dtype)
    assert not {"Softmax"} & counts(file).keys() and "q_num_heads" in node_of(file).attributes
    assert (len(node_of(file).inputs) == 3) == (name in ("bare", "causal"))
    assert_same(file, model, dtype)


def lowest(_, s, keep):
    return s + as_bias(keep, s, torch.finfo(s.dtype).min)


def test_a_float32_mask_that_swallows_the_scores_still_does():
    file = exported(model := Block(by_hand(lowest)), FLOAT)
    assert node_of(file)
    assert_same(file, model, FLOAT)


def test_one_head_by_hand():
    def attend(_, q, k, v, keep):
        q, k, v = q[:, 0], k[:, 0], v[:, 0]
        return ((q * 0.3 @ k.mT).masked_fill(~keep[:, 0], -INF).softmax(-1) @ v)[:, None]

    file = exported(model := Block(attend), HALF, fixes=CUDA | {"assume_finite": True})
    assert node_of(file)
    assert_same(file, model, HALF, specials=())


def with_its_weights(_, q, k, v, keep):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.mean(-1, keepdim=True)


@pytest.mark.parametrize(
    "model",
    [
        Block(by_hand(STEPS["bare"]), gain=4e4),
        Block(by_hand(lowest)),
        Block(by_hand(lambda _, s, keep: s.masked_fill(~keep, -2))),
        Block(with_its_weights),
    ],
    ids=["overflows", "rounds a hidden row", "hides too little", "reads its weights"],
)
def test_attention_by_hand_stays_where_the_node_would_differ(model):
    assert "Attention" not in counts(exported(model, HALF))


def dtype_of_scores(file):
    (softmax,) = (node for node in file.graph if node.op_type == "Softmax")
    return softmax.outputs[0].dtype.name


@pytest.mark.parametrize(
    ("options", "fixes", "scores"),
    [
        ({}, {}, "FLOAT16"),
        # Only the length of a head bounds these well enough.
        ({"gain": 1200}, {}, "FLOAT16"),
        ({"gain": 1e4}, {}, "FLOAT"),
        ({"is_normed": False}, {}, "FLOAT"),
        ({"is_normed": False}, {"assume_finite": True}, "FLOAT16"),
    ],
    ids=str,
)
def test_scores_are_wide_only_if_they_may_overflow_and_then_it_is_said(options, fixes, scores):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        file = exported(model := Block(PADDED, **options), HALF, fixes)
    assert dtype_of_scores(file) == scores
    assert sum('target="cuda"' in str(each.message) for each in caught) == (scores == "FLOAT")
    if options.get("gain") != 1200:
        assert_same(file, model, HALF, specials=() if fixes else (NAN, INF))


@pytest.mark.filterwarnings("ignore:The 16-bit attention")
@pytest.mark.parametrize("door", harness.DOORS)
def test_scores_beyond_float16_at_opset_23(export, door):
    q, k, v = (300 + noise(1, 2, 4, 64, dtype=HALF, seed=seed) for seed in range(3))
    attention = export(F.scaled_dot_product_attention, q, k, v, door=door, opset_version=23)
    assert np.isfinite(attention.run()).all()


@pytest.mark.parametrize("door", harness.DOORS)
def test_a_causal_row_ignores_a_later_key_at_opset_23(export, door):
    q, k, v = (noise(1, 2, 16, 8, seed=seed) for seed in range(3))
    k[0, 0, 3, 0] = NAN
    attend = harness.expressions(
        ["F.scaled_dot_product_attention(q, k, v, is_causal=True)"], "q k v"
    )
    export(attend, q, k, v, door=door, opset_version=23).check(ulp=16, scale=1.0)


@pytest.mark.parametrize(
    ("layer", "opset"), [(nn.ReLU(), 23), (nn.MaxPool1d(2), 20), (nn.InstanceNorm1d(2), 20)]
)
def test_cuda_picks_an_opset_at_which_it_has_every_kernel(layer, opset):
    def opset_of(**options):
        program = harness.export_program(layer.eval(), (noise(1, 2, 4),), "export", CUDA, **options)
        return program.model.opset_imports[""]

    assert (opset_of(), opset_of(opset_version=21)) == (opset, 21)


def test_rotated_halves_keep_every_bit():
    def rotated(x, sin):
        return torch.cat([-x[..., 4:], x[..., :4]], -1) * sin, torch.cat(
            [-x[..., 2:], x[..., :2]], -1
        ) * sin

    x, sin = noise(2, 3, 8, dtype=HALF), noise(3, 8, dtype=HALF, seed=1)
    x[0, 0, 1], x[1, 2, 6] = NAN, INF
    file = harness.export_program(harness.Function(rotated), (x, sin), "export", CUDA)
    assert (counts(file.model)["Gather"], counts(file.model)["Neg"]) == (1, 1)
    actual = harness.run_session(imitation.Session(file.model_proto), (x, sin))
    np.testing.assert_equal(actual, contract.arrays(rotated(x, sin)))


@pytest.mark.parametrize("mask", [OPEN["positions"], NEITHER["padded"]], ids=["open", "padded"])
def test_repair_simplifies_the_stock_file(mask):
    model = Block(masked(mask), groups=2)
    stock = ir.to_proto(exported(model, HALF, door="stock", opset_version=23))
    repaired = nanfix.repair(stock, target="cuda")
    onnx.checker.check_model(repaired, full_check=True)
    assert nanfix.repair(repaired, target="cuda") == repaired
    file = ir.from_proto(repaired)
    assert "Transpose" not in counts(file) and node_of(file).attributes["kv_num_heads"].value == 2
    assert len(node_of(file).inputs) == 3 + (mask is NEITHER["padded"])
    assert_same(file, model, HALF, specials=())
    assert nanfix.repair(stock, target="openvino").graph.node[-1] == stock.graph.node[-1]


def test_repair_leaves_a_short_mask_that_hides_the_keys_beyond_it():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 24]>
        g(int8[1, 1, 3, 4] n) => (float[1, 1, 3, 4] y) <bool[3, 2] m = {1, 1, 1, 1, 1, 1}>
        { x = Cast<to = 1>(n)  y = Attention(x, x, x, m) }""")
    assert nanfix.repair(model) == model
