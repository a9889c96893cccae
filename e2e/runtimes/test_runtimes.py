"""The portable target on OpenVINO and TVM, and the proof of the data behind it."""

import pytest

import onnxscript_nanfix as nanfix
from e2e import contract, harness
from e2e.guards.nodes import is_valid, shows
from e2e.runtimes import NODES, RUNTIMES, exports
from onnxscript_nanfix.targets import TARGETS

pytestmark = pytest.mark.runtimes
on_each_runtime = pytest.mark.parametrize("runner", RUNTIMES.values(), ids=RUNTIMES)
OTHERS = (RUNTIMES["OpenVINO"], RUNTIMES["TVM"])


@on_each_runtime
@pytest.mark.parametrize("name", NODES)
def test_repaired_nodes_are_right(runner, name):
    for model in filter(is_valid, (NODES[name].model(opset=opset) for opset in (11, 18))):
        assert NODES[name].problem(runner.load(nanfix.repair(model, target="portable"))) is None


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


@pytest.mark.parametrize("runner", OTHERS, ids=lambda runner: type(runner).__name__)
@pytest.mark.parametrize("fix", [fix for fix in nanfix.fixes() if fix.target], ids=lambda f: f.name)
def test_witness(runner, fix):
    function, args = harness.witness_of(fix)
    (expected,) = contract.arrays(function(*args))

    def problem(door):
        fixes = {"target": fix.target, "only": [fix.name]}
        program = harness.export_program(harness.Function(function), tuple(args), door, fixes)
        return contract.difference(exports.run(runner, program.model_proto, args)[0], expected)

    assert problem("table") is None
    assert problem("stock")
