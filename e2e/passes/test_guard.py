"""The guard pass in `export()`."""

import pytest
import torch
import torch.nn.functional as F
from onnxscript import opset18 as op

from e2e.audit.unguarded import unguarded
from e2e.contract import NAN
from e2e.harness import Function, export_program, noise

X = torch.tensor([[1.0, NAN, 2.0], [0.0, 1.0, -1.0]])


@pytest.mark.thorough
@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("function", "op_type"),
    [
        (lambda x: F.embedding_bag(torch.tensor([[0, 1]]), x, mode="max"), "ReduceMax"),
        (lambda x: x.exp2().cumsum(0).nan_to_num(), "IsNaN"),
    ],
)
def test_a_node_of_a_stock_translation_is_guarded(function, op_type, optimize):
    def found(door):
        fixes, args = {"target": "portable"}, (noise(3, 2),)
        program = export_program(Function(function), args, door, fixes, optimize=optimize)
        return unguarded(program.model_proto, "portable")

    assert op_type in found("stock")
    assert found("export") == []


def test_the_maximum_of_a_bag_keeps_only_a_nan_that_comes_first(export):
    bags = torch.tensor([[0, 1], [1, 0]])
    export(lambda x: F.embedding_bag(bags, x, mode="max"), X, door="export").check()


def test_a_node_of_the_users_translation_is_guarded(export):
    table = {torch.ops.aten.amax.default: lambda x, dim: op.ReduceMax(x, dim, keepdims=0)}
    export(lambda x: x.amax(1), X, door="export", custom_translation_table=table).check()


@pytest.mark.parametrize("fixes", [{"only": []}, {"exclude": ["amax"]}], ids=str)
def test_a_fix_that_is_declined_leaves_its_nodes_bare(export, fixes):
    assert export(lambda x: x.amax(1), X, door="export", fixes=fixes).op_types == ["ReduceMax"]


def times_erf(x):
    return x * torch.tensor([0.3], dtype=x.dtype).erf()


def test_a_constant_is_folded_through_its_cure(export):
    exported = export(times_erf, X.double(), door="export", fixes={"target": "onnxruntime"})
    assert exported.op_types == ["Mul"]
    exported.check(ulp=4)


def test_a_constant_that_needs_no_cure_is_not_folded_to_fewer_digits():
    program = export_program(Function(times_erf), (X.double(),), "export", {"target": "cuda"})
    assert [node.op_type for node in program.model.graph] == ["Erf", "Mul"]
