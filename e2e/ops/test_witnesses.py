"""Each fix's witness is right with it and wrong without it."""

import pytest
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as runtime
from torch.utils import _pytree as pytree

import onnxscript_nanfix as nanfix
from e2e.harness import witness_of

# A fix for other runtimes has its witness tried on those, in e2e/runtimes.
FIXES = [fix for fix in nanfix.fixes() if fix.target is None]
pytestmark = pytest.mark.parametrize("fix", FIXES, ids=lambda fix: fix.name)


def export_witness(export, fix, **options):
    function, inputs = witness_of(fix)
    return export(function, *inputs, **options)


def test_right_with_the_fix_alone(export, fix):
    door = "export" if "Needs export()" in fix.summary else "table"
    export_witness(export, fix, door=door, fixes={"only": [fix.name]}).check(ulp=fix.budget_ulp)


@pytest.mark.thorough
def test_right_in_a_subgraph(export, fix):
    function, inputs = witness_of(fix)

    def body(*operands):
        return tuple(each.clone() for each in pytree.tree_leaves(function(*operands)))

    def branching(condition, *operands):
        # Dynamo, which `torch.cond` calls first, can't trace the witness's `eval`.
        return torch.ops.higher_order.cond(condition, body, body, operands)

    options = {"door": "export", "fixes": {"exact": fix.exact}}
    if fix.name == "sequences":
        # A function that the capture replaces is out of its reach there.
        with pytest.raises(torch.onnx.OnnxExporterError, match="ctc_loss"):
            export(branching, torch.tensor(True), *inputs, **options)
    else:
        export(branching, torch.tensor(True), *inputs, **options).check(ulp=fix.budget_ulp)


@pytest.mark.upstream
@pytest.mark.thorough
def test_wrong_without_it(export, fix):
    try:
        found = export_witness(export, fix, door="stock").differences(ulp=fix.budget_ulp)
    except (
        torch.onnx.OnnxExporterError,
        runtime.NotImplemented,
        runtime.Fail,
        runtime.InvalidGraph,
        runtime.RuntimeException,
    ):
        return  # No answer at all is wrong too.
    assert found, f"upstream has made {fix.name} needless"
