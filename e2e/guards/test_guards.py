"""Every cure is right, and each entry of each target is cured or named."""

import json

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.capture.models import Holding
from e2e.guards.nodes import is_valid, probes_of, symptoms
from onnxscript_nanfix.cli import main
from onnxscript_nanfix.guards._declaration import GUARDS
from onnxscript_nanfix.measuring.measurement import guarded
from onnxscript_nanfix.measuring.probe import probes
from onnxscript_nanfix.runtimes.onnxruntime import WEBGPU, OnnxRuntime
from onnxscript_nanfix.targets import FOLDER, NAMES, get_target
from onnxscript_nanfix.targets.target import DTYPES, Fault, Target, union

FLOAT = DTYPES["float32"]
RUNNABLE = [DTYPES[name] for name in ("float32", "float16", "float64", "bool", "int32", "int64")]


def faulty(name):
    """The operators and dtypes with a fault."""
    return set(get_target(name).faults)


def op_types(target):
    return sorted({op_type for op_type, _ in faulty(target)})


def can_run(runtime, model):
    try:
        runtime.load(model)
    except ValueError:
        return False
    return True


ENTRIES = [(t, op) for t in ("onnxruntime", "portable") for op in op_types(t)]


@pytest.mark.parametrize(
    ("target", "op_type"),
    [pytest.param(t, op, marks=[pytest.mark.thorough] * (t == "portable")) for t, op in ENTRIES],
)
def test_right_after_repair_in_each_dtype(op_type, target):
    assert_right_after_repair(op_type, target, other_opsets=())


@pytest.mark.thorough
@pytest.mark.parametrize(("target", "op_type"), ENTRIES)
def test_right_after_repair_in_each_opset(op_type, target):
    assert_right_after_repair(op_type, target, other_opsets=(11, 13, 23))


def assert_right_after_repair(op_type, target, other_opsets):
    tried, faults = 0, faulty(target)
    for dtype in (each for each in RUNNABLE if (op_type, each) in faults):
        for probe in probes(op_type, dtype):
            is_long = probe.feeds[0]["x0"].size > 10_000
            for opset in (18,) if is_long else sorted({probe.opset, *other_opsets}):
                if not onnx.defs.has(op_type, opset) or not is_valid(bare := probe.model(opset)):
                    continue
                model = nanfix.repair(bare, target=target, exact=True)
                onnx.checker.check_model(model, full_check=True)
                assert nanfix.repair(model, target=target, exact=True) == model
                tried += 1
                # An older runtime lacks a few float64 kernels for which there is no cure.
                if can_run(OnnxRuntime(), model) or can_run(OnnxRuntime(), bare):
                    for runtime in (OnnxRuntime(), OnnxRuntime(optimize=False)):
                        assert not symptoms(probe, model, runtime), (dtype, opset, runtime)
                else:
                    assert OnnxRuntime().version < "1.32" or (op_type, dtype) in NO_KERNEL
    assert tried


NO_KERNEL = get_target("onnxruntime").untested
CURES = [(op_type, guard) for op_type, guards in GUARDS.items() for guard in guards]
# No witness shows these two. e2e/passes/test_visibility.py tries their cures.
CURES = [(op, guard) for op, guard in CURES if op != "Einsum" and guard.symptoms != {"tail"}]
# Nor this one, which takes a fusion to show. It has the next test.
CURES = [(op, guard) for op, guard in CURES if (op, guard.name) != ("Tanh", "widened")]


@pytest.mark.parametrize(("length", "reads"), [(3, "Cast"), (4, "Mul")])
def test_the_tanh_of_a_float16_gelu_is_widened_for_an_odd_number_of_elements(length, reads):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))

    x = torch.tensor([9.0, 10, 11, 12][:length]).half()
    stock = harness.export_program(Holding(lambda _, x: gelu(x)), (x,), "stock").model_proto
    faults = {("Tanh", ir.DataType.FLOAT16): Fault(frozenset({"pairs"}))}
    repaired = nanfix.repair(stock, target=Target("test", faults=faults))
    (tanh,) = (node for node in ir.from_proto(repaired).graph if node.op_type == "Tanh")
    assert tanh.inputs[0].producer().op_type == reads
    np.testing.assert_array_equal(harness.load(repaired)([x])[0], gelu(x).numpy())


@pytest.mark.parametrize(
    ("op_type", "guard"), CURES, ids=[f"{op_type}-{guard.name}" for op_type, guard in CURES]
)
def test_a_cure_that_no_target_needs_yet_is_right_too(op_type, guard):
    dtype = next(iter(guard.dtypes or [FLOAT]))
    others = frozenset(each.name for each in GUARDS[op_type]) - {guard.name}
    needed = Target("", faults={(op_type, dtype): Fault(guard.symptoms)})
    measured = get_target(FOLDER / "onnxruntime.json")
    target = union("test", [measured, needed])
    known = target.faults[op_type, dtype].symptoms
    target.faults[op_type, dtype] = Fault(guard.symptoms, failed=others)
    if op_type.startswith("Arg"):
        target.faults.pop(("TopK", dtype), None)
    used = []
    for probe in probes(op_type, dtype):
        model, cures = guarded(probe.model(), target)
        used += cures
        if cures and (OnnxRuntime().version >= "1.32" or can_run(OnnxRuntime(), model)):
            if guard.name == "ranking" and OnnxRuntime().version < "1.32":
                continue  # It is taken only where TopK is sound.
            assert symptoms(probe, model, OnnxRuntime()) <= known - guard.symptoms
    assert guard.name in used


@pytest.mark.thorough
@pytest.mark.parametrize(
    "target", [pytest.param(n, marks=[pytest.mark.thorough] * (n != "onnxruntime")) for n in NAMES]
)
def test_each_entry_is_cured_or_named(tmp_path, capsys, target):
    for op_type, dtype in get_target(target).faults:
        said = []
        for probe in probes(op_type, dtype):
            onnx.save(probe.model(), tmp_path / "m.onnx")
            main(["repair", str(tmp_path / "m.onnx"), "--dry-run", "--json", "--target", target])
            report = json.loads(capsys.readouterr().out)
            said += [each["op_type"] for each in report["changed"] + report["skipped"]]
            said += report["notes"][0].replace(",", "").split()
            if op_type in said:
                break
        assert op_type in said or not probes(op_type, dtype), (op_type, dtype)


def test_the_target_of_the_provider_is_right_on_the_nodes_that_models_have(provider):
    target = "webgpu" if provider == WEBGPU else "onnxruntime"
    for op_type in ("Relu", "Clip", "ReduceMax", "ArgMax", "Softmax", "TopK", "Pow"):
        for probe in (*probes_of(op_type), *probes_of(op_type, "float16")):
            model = nanfix.repair(probe.model(), target=target)
            assert not symptoms(probe, model, OnnxRuntime(provider)), (op_type, probe.dtype)


def test_log_keeps_its_digits_near_one(provider):
    gaps = np.geomspace(2.0**-23, 0.75, 2000)
    x = np.r_[1 - gaps, 1 + 2 * gaps, 0.5, 1, 2, 0, -1, np.inf, np.nan].astype(np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[n] x) => (float[n] y) { y = Log(x) }'
    )
    (actual,) = OnnxRuntime(provider)(nanfix.repair(model, target="webgpu"), {"x": x})
    with np.errstate(all="ignore"):
        expected = np.log(x.astype(np.float64))
    np.testing.assert_allclose(actual, expected, rtol=2.0**-22, atol=0)


@pytest.mark.parametrize(
    ("op_type", "symptom"), [("Transpose", "nan"), ("Sin", "digits")], ids=["operator", "dtype"]
)
def test_a_fault_with_no_cure_is_reported_with_its_node(export, op_type, symptom):
    target = Target("new", faults={(op_type, FLOAT): Fault(frozenset([symptom]))})
    model = probes_of(op_type)[0].model()
    with pytest.warns(UserWarning, match=f"{op_type} 'node0': nothing cures"):
        assert nanfix.repair(model, target=target) == model
    with pytest.warns(UserWarning, match=f"export skipped 1 nodes. {op_type} 'node_"):
        export(lambda x: x.sin().T, torch.ones(2, 3), door="export", fixes={"target": target})


def test_portable_has_no_isnan_or_isinf():
    for probe in (each for op_type in GUARDS for each in probes_of(op_type)[:1]):
        graph = nanfix.repair(probe.model(), target="portable").graph
        assert not {each.op_type for each in graph.node} & {"IsNaN", "IsInf"}


@pytest.mark.parametrize("resets_last", [0, 1])
def test_an_infinite_initial_state_in_an_old_file(resets_last):
    model = onnx.parser.parse_model(f"""<ir_version: 6, opset_import: ["": 11]>
        g(float[2, 1, 1] x, float[1, 1, 1] h) => (float[2, 1, 1, 1] y)
        <float[1, 3, 1] w = {{1, 1, 1}}, float[1, 3, 1] r = {{-1, 1, 1}}>
        {{ y = GRU<hidden_size = 1, linear_before_reset = {resets_last}>(x, w, r, "", "", h) }}""")
    repaired, x = nanfix.repair(model), np.ones((2, 1, 1), np.float32)
    onnx.checker.check_model(repaired, full_check=True)
    # The update gate is 0, and multiplies the infinity.
    assert np.isnan(OnnxRuntime()(repaired, {"x": x, "h": x[:1] * np.inf})[0]).all()
    feeds = {"x": x, "h": x[:1]}
    np.testing.assert_array_equal(OnnxRuntime()(repaired, feeds), OnnxRuntime()(model, feeds))


@pytest.mark.parametrize("target", ["webgpu", "portable"])
def test_xlogy_corrects_its_logarithm_once(export, target):
    function, x = torch.special.xlogy, torch.ones(2)
    own = export(function, x, x + 1, door="export", fixes={"target": target}).op_types
    default = export(function, x, x + 1, door="export", fixes={"target": "onnxruntime"}).op_types
    assert own.count("Div") == default.count("Div") == 1
