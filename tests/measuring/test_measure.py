"""`measure()` on runners with planted faults."""

import dataclasses
import json
import os

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e.contract import INF, NAN
from e2e.harness import Function, export_program
from onnxscript_nanfix.cli import main
from onnxscript_nanfix.measuring.measurement import CRASH, NO_KERNEL, run_measurement
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.runtimes.registry import get_runtime
from onnxscript_nanfix.targets import SHIPPED, get_target
from onnxscript_nanfix.targets.target import DTYPES

FLOAT = DTYPES["float32"]
X = np.float32([NAN, INF, -INF, -2.5, 0, 1.5])


def spoiled(node):
    """Relu and Floor take a NaN for 0, and Greater is true on it."""
    make, (x, *_), y = onnx.helper.make_node, node.input or [""], node.output[0]
    if node.op_type == "Greater":
        return [make("LessOrEqual", node.input, [f"{y}?"]), make("Not", [f"{y}?"], [y])]
    if node.op_type in ("Relu", "Floor"):
        return [
            make("IsNaN", [x], [f"{y}?"]),
            make("CastLike", [f"{y}?", x], [f"{y}1"]),
            make("Sub", [f"{y}1", f"{y}1"], [f"{y}0"]),
            make("Where", [f"{y}?", f"{y}0", x], [f"{y}!"]),
            make(node.op_type, [f"{y}!"], [y]),
        ]
    if node.op_type == "Hardmax":
        raise NotImplementedError("Hardmax")
    return [node]


def planted(model, feeds):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    copy.graph.node.extend(new for node in model.graph.node for new in spoiled(node))
    return OnnxRuntime(optimize=False)(copy, feeds)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    only = ["Relu", "Floor", "Ceil", "Hardmax", "ThresholdedRelu"]
    path = tmp_path_factory.mktemp("target") / "planted.json"
    run_measurement(get_runtime(planted), only=only).save(path)
    return path


def test_the_planted_faults_are_found(saved):
    target = get_target(saved)
    assert not any(("Floor", FLOAT) in get_target(name).faults for name in SHIPPED)
    for op_type in ("Relu", "Floor", "Greater"):
        assert target.faults[op_type, FLOAT].symptoms == {"nan"}
        assert not target.uncured(op_type, FLOAT)
    assert ("Ceil", FLOAT) not in target.faults
    assert "Floor" in str(target) and "planted" in str(target)


def test_repair_cures_them_and_leaves_the_rest_bare(saved):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        g(float[6] x) => (float[6] a, float[6] b, bool[6] c, float[6] d)
        { a = Relu(x)  b = Floor(x)  n = Neg(x)  c = Greater(x, n)  d = Ceil(x) }""")
    expected = [np.maximum(X, 0), np.floor(X), X > -X, np.ceil(X)]
    wrong = planted(model, {"x": X})
    assert not any(map(np.array_equal, wrong[:3], expected, [True] * 3))
    repaired = nanfix.repair(model, target=str(saved))
    np.testing.assert_equal(planted(repaired, {"x": X}), expected)
    assert repaired.graph.node[-1] == model.graph.node[-1]


@pytest.mark.parametrize("door", ["table", "export"])
def test_an_export_for_the_target_is_right(saved, door):
    model = Function(lambda x: (x.relu(), x.floor(), x > 0, x.sign(), x.ceil()))
    program = export_program(model, (torch.tensor(X),), door, {"target": saved})
    actual = planted(program.model_proto, {program.model.graph.inputs[0].name: X})
    np.testing.assert_equal(actual, [each.numpy() for each in model(torch.tensor(X))])
    assert program.model.graph.outputs[-1].producer().op_type == "Ceil"


@pytest.mark.thorough
def test_a_cure_whose_block_is_faulty_gives_way_to_another():
    def without_less(model, feeds):
        if any(node.op_type == "Less" for node in model.graph.node):
            raise NotImplementedError("Less")
        return planted(model, feeds)

    target = run_measurement(get_runtime(without_less), only=["Relu"])
    assert target.faults["Greater", FLOAT].cures == {"among_numbers"}
    assert not target.uncured("Relu", FLOAT)


def test_an_operator_that_raises_has_no_kernel(saved):
    assert get_target(saved).untested["Hardmax", FLOAT] == NO_KERNEL


def test_a_runner_that_runs_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"ran no model at all: .*division"):
        nanfix.measure(lambda model, feeds: 1 / 0)


@dataclasses.dataclass(frozen=True)
class Crashing(OnnxRuntime):
    def load(self, model):
        if model.graph.node[0].op_type == "Transpose" and "float[" in onnx.printer.to_text(model):
            os._exit(1)
        return super().load(model)


@pytest.mark.thorough
def test_a_crash_ends_only_its_own_case():
    target = run_measurement(Crashing(), only=["Transpose", "ArgMax"])
    assert target.untested["Transpose", FLOAT] == CRASH
    assert target.faults["ArgMax", FLOAT].cures


@pytest.mark.thorough
def test_the_command_and_the_default_target(tmp_path, capsys):
    assert main(["measure", "-o", str(tmp_path / "here.json"), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((tmp_path / "here.json").read_bytes())
    assert printed["runtime_version"] == OnnxRuntime().version and printed["processor"]
    shipped = get_target("onnxruntime")
    for key, fault in get_target(tmp_path / "here.json").faults.items():
        assert fault.symptoms <= shipped.symptoms(*key, exact=True), key
