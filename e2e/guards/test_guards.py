"""Each guard's witnesses are right after it, and each entry of each target is cured or named."""

import json

import onnx
import pytest

import onnxscript_nanfix as nanfix
from e2e.guards.nodes import DTYPES, is_valid, nodes_of, shows
from onnxscript_nanfix.cli import main
from onnxscript_nanfix.guards._declaration import GUARDS
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.targets import TARGETS, Fault, Target


def faults(target):
    return [
        pytest.param(target, fault, id=f"{target}-{fault.op_type}-{fault.symptom}")
        for fault in TARGETS[target].faults
    ]


def dtypes_of(fault):
    return [name for name, dtype in DTYPES.items() if dtype in fault.dtypes]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op_type", GUARDS)
def test_right_after_repair_in_each_dtype_and_opset(provider, op_type, target):
    own = [fault for fault in TARGETS["portable"].faults if fault.op_type == op_type]
    exact, tried = any(fault.costly for fault in own), 0
    for node in nodes_of(op_type):
        for dtype in {name for fault in own for name in dtypes_of(fault)}:
            for opset in (11, 12, 13, 17, 18, 23):
                if is_valid(model := node.model(dtype, opset, dynamic=True)):
                    tried += 1
                    model = nanfix.repair(model, target=target, exact=exact)
                    onnx.checker.check_model(model, full_check=True)
                    assert nanfix.repair(model, target=target, exact=exact) == model
                    for optimize in (False, True):
                        run = OnnxRuntime(provider, optimize).load(model)
                        assert node.problem(run, dtype) is None, (dtype, opset, optimize)
    assert tried


@pytest.mark.parametrize(("target", "fault"), [*faults("onnxruntime"), *faults("portable")])
def test_each_entry_is_cured_or_named(tmp_path, capsys, target, fault):
    for dtype in dtypes_of(fault):
        said = []
        for node in nodes_of(fault.op_type):
            onnx.save(node.model(dtype, 20), tmp_path / "m.onnx")
            main(["repair", str(tmp_path / "m.onnx"), "--dry-run", "--json", "--target", target])
            report = json.loads(capsys.readouterr().out)
            said += [each["op_type"] for each in report["changed"]] + report["notes"][0].split()
        assert {fault.op_type, f"{fault.op_type},"} & set(said), dtype


@pytest.mark.upstream
@pytest.mark.parametrize(("target", "fault"), faults("onnxruntime"))
def test_each_fault_is_real(target, fault):
    assert shows(fault, dtypes_of(fault)[0], OnnxRuntime())


@pytest.mark.parametrize(
    "fault",
    [
        Fault("Tanh", "nan", frozenset([DTYPES["float32"]])),
        Fault("Sin", "digits", frozenset([DTYPES["float32"]])),
    ],
    ids=["another symptom", "another dtype"],
)
def test_a_fault_with_no_cure_is_reported_with_its_node(monkeypatch, export, fault):
    import torch

    monkeypatch.setitem(TARGETS, "new", Target("new", (fault,)))
    model = nodes_of(fault.op_type)[0].model()
    with pytest.warns(UserWarning, match=f"{fault.op_type} 'the node': nothing cures"):
        assert nanfix.repair(model, target="new") == model
    with pytest.warns(UserWarning, match=f"export skipped 1 nodes. {fault.op_type} 'node_"):
        export(lambda x: x.sin().tanh(), torch.ones(2), door="export", fixes={"target": "new"})


def test_portable_has_no_isnan_or_isinf():
    for node in (node for op_type in GUARDS for node in nodes_of(op_type)):
        graph = nanfix.repair(node.model(opset=20), target="portable").graph
        assert not {each.op_type for each in graph.node} & {"IsNaN", "IsInf"}
