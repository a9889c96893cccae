"""Short forms and `assume_finite` in `export()`."""

import pytest
import torch
import torch.nn.functional as F

import onnxscript_nanfix as nanfix
from e2e.contract import INF, NAN
from e2e.harness import Function, export_program, expressions, noise, specials


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("source", "most"),
    [
        ("F.elu(x.abs())", 2),
        ("F.selu(-1 - x.abs())", 6),
        ("(x.abs() + 1).expm1()", 4),
        ("(x.abs() + 1).log1p()", 4),
        ("x.clamp(0, 1e6) // 4", 3),
    ],
)
def test_an_operand_that_misses_the_hard_region(export, source, most, dtype):
    x = torch.cat([specials(dtype), noise(2000, dtype=dtype)])
    exported = export(expressions([source]), x, door="export")
    exported.check(ulp=4)
    graph = export_program(exported.model, (x,), "export").model.graph
    assert len(graph) <= most


@pytest.mark.parametrize("source", ["x.abs().expm1()", "x.abs().log1p()", "x.clamp(-1, 1) // 4"])
def test_one_that_reaches_it_keeps_the_long_form(export, source):
    export(expressions([source]), torch.tensor([-1e-45, 1e-9, 0.5]), door="export").check(ulp=4)


class Attending(torch.nn.Module):
    def __init__(self, make_mask, merges):
        super().__init__()
        self.table, self.make_mask, self.merges = torch.nn.Embedding(9, 8), make_mask, merges

    def forward(self, ids, keep):
        heads = self.table(ids).unflatten(-1, (2, 4)).transpose(1, 2)
        result = F.scaled_dot_product_attention(heads, heads, heads, **self.make_mask(keep))
        return result.transpose(1, 2).flatten(2) if self.merges else result


MASKS = {
    "boolean": lambda keep: {"attn_mask": keep[:, None]},
    "by head": lambda keep: {"attn_mask": torch.stack([keep, ~keep], 1)},
    "by key": lambda keep: {"attn_mask": keep[:, None, :1]},
    "two axes": lambda keep: {"attn_mask": keep[0]},
    "-inf": lambda keep: {"attn_mask": torch.where(keep[:, None], 0.5, -INF)},
    "lowest": lambda keep: {"attn_mask": ~keep[:, None] * torch.finfo().min},
    "causal": lambda keep: {"is_causal": True},
}


@pytest.mark.thorough
@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_over_finite_values_keeps_its_dead_rows(export, mask, merges):
    torch.manual_seed(0)
    ids, keep = torch.randint(9, (3, 5)), torch.rand(3, 5, 5) < 0.5
    keep[0, 0] = keep[1] = False
    exported = export(Attending(MASKS[mask], merges), ids, keep, door="export", dynamic=True)
    assert not {"IsNaN", "IsInf"} & set(exported.op_types)
    exported.check(ulp=16, scale=4)
    exported.check(ids[:2, :3], keep[:2, :3, :3].contiguous(), ulp=16, scale=4)


def test_the_proof_passes_through_a_split():
    class Model(torch.nn.Embedding):
        def forward(self, ids):
            return [(x.abs() + 1).expm1() for x in super().forward(ids).split(2, -1)]

    program = export_program(Model(3, 4), (torch.tensor([1]),), "export")
    assert len(program.model.graph) <= 12  # Three for the lookup, Split, and four for each part.
    # Nor has checking the model left its weights marked as inputs.
    program = export_program(Model(99, 4), (torch.tensor([1]),), "export")
    assert not any(each.is_graph_input() for each in program.model.graph.initializers.values())


def test_weights_that_the_user_can_override_count_as_inputs():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.ReLU()).eval()
    for is_open in (False, True):
        options = {"keep_initializers_as_inputs": is_open, "fixes": {"target": "portable"}}
        graph = export_program(model, (torch.tensor([1]),), "export", **options).model.graph
        assert ("Relu" in [node.op_type for node in graph]) != is_open


def test_assume_finite_gives_the_stock_graph_and_guards_a_logarithm(export):
    def function(x):
        return F.max_pool1d(x.relu(), 2), x.log().amax(1)

    fixes = {"target": "portable", "assume_finite": True}
    exported = export(function, noise(3, 6), door="export", fixes=fixes)
    exported.check(ulp=4)
    assert exported.op_types.count("MaxPool") == exported.op_types.count("Relu") == 1


def test_check_plants_nothing_under_assume_finite_and_says_so(tmp_path):
    model, x = Function(lambda x: x.max(1)), noise(2, 8)
    nanfix.export(model, (x,), tmp_path / "m.onnx", assume_finite=True, verbose=False)
    for options in ({"assume_finite": True}, {"onnx_model": tmp_path / "m.onnx"}):
        report = nanfix.check(model, x, **options)
        assert report.ok and "assume_finite" in str(report)
        assert not [label for label in report.inputs if "nan" in label or "inf" in label]
    given = torch.arange(8.0).expand(2, 8).clone().index_fill(1, torch.tensor(1), NAN)
    assert not nanfix.check(model, x, inputs=[given], assume_finite=True).ok
