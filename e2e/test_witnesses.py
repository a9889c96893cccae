"""Each fix's witness is right with it and wrong without it."""

import pytest
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import onnxscript_nanfix as nanfix
from e2e.harness import expressions

pytestmark = pytest.mark.parametrize("fix", nanfix.fixes(), ids=lambda fix: fix.name)


def export_witness(export, fix, **options):
    witness = fix.witness
    inputs = [
        torch.tensor(values, dtype=getattr(torch, witness.dtype))
        if torch.tensor(values).is_floating_point()
        else torch.tensor(values)
        for values in witness.inputs.values()
    ]
    return export(expressions([witness.expression], " ".join(witness.inputs)), *inputs, **options)


def test_right_with_the_fix_alone(export, fix):
    export_witness(export, fix, fixes={"only": [fix.name]}).check(ulp=fix.budget_ulp)


def test_wrong_without_it(export, fix):
    try:
        stock = export_witness(export, fix, door="stock")
    except (torch.onnx.OnnxExporterError, runtime.NotImplemented):
        return  # No model at all is wrong too.
    assert stock.differences(ulp=fix.budget_ulp), f"upstream has made {fix.name} needless"
