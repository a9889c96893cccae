"""A model or a refusal."""

import inspect
import json
import warnings

import onnx
import pytest
import torch
from onnxscript import evaluator
from onnxscript import opset18 as op

import onnxscript_nanfix as nanfix
from e2e import kernel_table
from e2e.harness import Function, load

X = torch.ones(3)


def export(function, **options):
    return nanfix.export(Function(function), (X,), verbose=False, **options)


def _schema_named(op_type):
    formal = onnx.defs.OpSchema.FormalParameter
    return onnx.defs.OpSchema(
        op_type,
        "",
        18,
        inputs=[formal("X", "T")],
        outputs=[formal("Y", "T")],
        type_constraints=[("T", ["tensor(float)"], "")],
    )


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.special.airy_ai(x.double()) + x.cos()


LINE = f"{__file__}:{inspect.getsourcelines(Model)[1] + 2}"


def test_an_operator_with_no_translation(tmp_path):
    with pytest.raises(
        torch.onnx.OnnxExporterError, match=f"airy_ai.default on float64, at {LINE}"
    ):
        nanfix.export(Model().eval(), (X,), tmp_path / "m.onnx", verbose=False)
    assert not list(tmp_path.iterdir())


def test_a_translation_that_gives_an_invalid_graph():
    aten = torch.ops.aten
    table = {
        aten.special_airy_ai.default: lambda x: op.Neg(x),
        aten.cos.default: lambda x: op.Det(x),
    }
    with pytest.raises(
        torch.onnx.OnnxExporterError, match=f"aten.cos.default on float32, at {LINE}"
    ):
        nanfix.export(Model().eval(), (X,), custom_translation_table=table, verbose=False)


@pytest.mark.parametrize("op_type", ["Mystery", "Gelu"])
def test_an_operator_that_the_standard_domain_lacks_at_this_opset(op_type):
    def translation(x):
        return evaluator.default().eval(_schema_named(op_type), [x], {})

    table = {torch.ops.aten.cos.default: translation}
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"Can't export.* registered.*{op_type}"):
        export(lambda x: x.cos(), custom_translation_table=table, opset_version=18)


def test_one_that_onnx_runtime_has_there_is_not_refused():
    def translation(x):
        return evaluator.default().eval(_schema_named("Affine"), [x], {})

    program = export(
        lambda x: x.cos(), custom_translation_table={torch.ops.aten.cos.default: translation}
    )
    assert [node.op_type for node in program.model.graph] == ["Affine"]


def test_a_model_that_runs_despite_its_declared_shapes_is_not_refused():
    table = {torch.ops.aten.cos.default: lambda x: op.Concat(x, x, axis=0)}
    with pytest.warns(UserWarning, match="ONNX infers another shape than torch for aten.cos"):
        program = export(lambda x: x.cos(), custom_translation_table=table)
    assert load(program.model_proto)([X])[0].shape == (6,)


def test_an_operator_of_another_domain_is_not_refused():
    def function(x):
        return torch.onnx.ops.symbolic("my::Mystery", [x], dtype=x.dtype, shape=x.shape, version=1)

    assert [node.op_type for node in export(function).model.graph] == ["Mystery"]


@pytest.mark.upstream
def test_the_table_of_kernels_is_current():
    table, installed = json.loads(kernel_table.PATH.read_bytes()), kernel_table.registry()
    assert table.keys() == json.loads(kernel_table.text([])).keys()
    for op_type, by_opset in table.items():
        for opset, dtypes in by_opset.items():
            assert set(dtypes.split()) <= set(installed[op_type][int(opset)]), "nox -s targets"


def test_a_rank_that_torch_has_wrong_is_no_refusal():
    model = Function(lambda x: torch.unique_consecutive(x, dim=-1))
    x = torch.tensor([[[1.0, 1.0, 2.0]]])
    with warnings.catch_warnings(action="ignore"):
        program = nanfix.export(model, (x,), verbose=False)
    assert load(program.model_proto)([x])[0].tolist() == [[[1.0, 2.0]]]
