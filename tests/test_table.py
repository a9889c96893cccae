import subprocess
import sys

import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e.harness import Function
from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import torchlib

aten = torch.ops.aten


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_each_call_gives_a_new_table():
    nanfix.translation_table().clear()
    assert aten.xlogy.Tensor in nanfix.translation_table()


@pytest.mark.parametrize("names", ["sign", ["sign"], iter(["sign"])])
def test_only(names):
    assert set(nanfix.translation_table(only=names)) == {aten.sign.default, aten.sgn.default}


def test_only_an_operator_that_torch_has_removed_is_passed_over():
    assert torchlib.resolve_overload("aten::removed") is None
    with pytest.raises(ImportError, match="renamed"):
        torchlib.resolve_overload("aten::add.renamed")
    names = {name for fix in nanfix.fixes() for name in fix.overloads if name.startswith("aten::")}
    assert {name for name in names if not torchlib.resolve_overload(name)} <= {"aten::cholesky"}


def test_exclude():
    left_out = set(nanfix.translation_table()) - set(nanfix.translation_table(exclude=["sign"]))
    assert left_out == {aten.sign.default, aten.sgn.default}
    assert nanfix.translation_table(only=["sign"], exclude=["sign"]) == {}


@pytest.mark.parametrize("argument", ["only", "exclude"])
def test_an_unknown_fix_is_named_with_the_valid_ones(argument):
    with pytest.raises(ValueError, match=rf"'xlogx' in {argument}=.*Valid fixes: .*xlogy"):
        nanfix.translation_table(**{argument: ["sign", "xlogx"]})


def test_an_unknown_target_is_named_with_the_valid_ones():
    with pytest.raises(ValueError, match=r"'tpu'.*Valid targets: onnxruntime"):
        nanfix.translation_table(target="tpu")


def test_a_missing_upstream_name_gives_the_supported_range(monkeypatch):
    monkeypatch.delattr("torch.onnx._internal.exporter._building.OpRecorder")
    with pytest.raises(ImportError, match=r"supports torch>=.* but found torch 2.*OpRecorder"):
        nanfix.translation_table()


@pytest.mark.thorough
def test_a_missing_upstream_module_gives_the_supported_range():
    result = python(
        "import sys; sys.modules['onnxscript.rewriter.rules.common'] = None\n"
        "from onnxscript_nanfix import export"
    )
    assert "supports torch>=" in result.stderr.splitlines()[-1]


def test_the_message_gives_the_declared_ranges(request):
    declared = (request.config.rootpath / "pyproject.toml").read_text()
    for name, versions in _upstream.SUPPORTED.items():
        assert f'"{name}{versions}"' in declared


def test_torch_is_not_loaded_until_needed():
    result = python(
        "import sys, onnxscript_nanfix as nanfix\n"
        "print('onnxscript' in sys.modules, bool(nanfix.fixes()), 'torch' in sys.modules)"
    )
    assert result.stdout.split() == ["False", "True", "False"], result.stderr


def test_the_stock_exporter_is_left_alone():
    class Epsilon(torch.nn.Module):
        def forward(self, x):
            return x + 1e-9

    nanfix.export(Epsilon().eval(), (torch.ones(1),), verbose=False)
    stock = torch.onnx.export(Epsilon().eval(), (torch.ones(1),), verbose=False)
    assert [node.op_type for node in stock.model.graph] == ["Identity"]


def test_two_tables_in_one_process_give_what_they_give_alone():
    def op_types(table):
        model = Function(lambda x: x.relu().amax(0).sigmoid())
        program = torch.onnx.export(
            model, (torch.ones(3),), custom_translation_table=table, verbose=False
        )
        return [node.op_type for node in program.model.graph]

    choices = [{}, {"target": "portable", "exact": True}]
    alone = [op_types(nanfix.translation_table(**each)) for each in choices]
    tables = [nanfix.translation_table(**each) for each in choices]
    assert [op_types(table) for table in tables * 2] == alone * 2
    assert alone[0] != alone[1]
