"""The portable target on OpenVINO and TVM, and the proof of the data behind it."""

import pytest

import onnxscript_nanfix as nanfix
from e2e import contract, harness
from e2e.runtimes import exports, runners
from e2e.runtimes.nodes import NODES
from e2e.runtimes.proofs import shows
from onnxscript_nanfix.targets import TARGETS

pytestmark = pytest.mark.runtimes
on_each_runtime = pytest.mark.parametrize("runner", runners.RUNNERS.values(), ids=runners.RUNNERS)
OTHERS = (runners.openvino, runners.tvm)


@on_each_runtime
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", NODES)
def test_repaired_nodes_are_right(runner, name, opset):
    model = nanfix.repair(NODES[name].model(opset=opset), target="portable")
    assert NODES[name].problem(runner(model)) is None


@on_each_runtime
@pytest.mark.parametrize("door", ["table", "export"])
@pytest.mark.parametrize("source", exports.CASES)
def test_portable_exports_match_eager(runner, source, door):
    assert exports.problem(source, runner, door) is None
    assert not exports.op_types(source, door) & {"IsNaN", "IsInf"}


@pytest.mark.parametrize(
    "fault",
    [
        fault
        for fault in TARGETS["portable"].faults
        # IsNaN is kept out for runtimes that lack it. These two have it.
        if fault not in TARGETS["onnxruntime"].faults and fault.op_type != "IsNaN"
    ],
    ids=lambda fault: f"{fault.op_type}-{fault.symptom}",
)
def test_each_fault_is_real(fault):
    assert any(shows(fault, "float32", runner) for runner in OTHERS)


@pytest.mark.parametrize("runner", OTHERS, ids=lambda runner: runner.__name__)
@pytest.mark.parametrize("fix", [fix for fix in nanfix.fixes() if fix.target], ids=lambda f: f.name)
def test_witness(runner, fix):
    function, args = harness.witness_of(fix)
    (expected,) = contract.arrays(function(*args))

    def problem(door):
        fixes = {"target": fix.target, "only": [fix.name]}
        program = harness.export_program(harness.Function(function), tuple(args), door, fixes)
        return contract.difference(runner(program.model_proto)(contract.arrays(args))[0], expected)

    assert problem("table") is None
    assert problem("stock")
