"""Each shipped target, and the portable one, on the runtimes themselves."""

import collections
import itertools

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import contract, harness
from e2e.cuda import imitation
from e2e.guards.nodes import is_valid
from e2e.runtimes import exports
from onnxscript_nanfix.guards._declaration import WITNESSES, costly
from onnxscript_nanfix.measuring.measurement import bench, guarded
from onnxscript_nanfix.measuring.probe import probes
from onnxscript_nanfix.runtimes import registry
from onnxscript_nanfix.targets import SHIPPED, get_target
from onnxscript_nanfix.targets.target import DTYPES

pytestmark = pytest.mark.runtimes
# `repair` takes older models to the first of these.
OPSETS = range(11, 25)


def get_runtime(name):
    return registry.get_runtime(imitation.run.__call__ if name == "cuda" else name)


@pytest.mark.parametrize("portable", [False, True], ids=["own", "portable"])
# The imitation lacks some of the GPU's kernels. e2e/cuda/test_files.py has that target's witnesses.
@pytest.mark.parametrize("name", [each for each in SHIPPED if each != "cuda"])
def test_every_witness_is_right_or_a_named_exception(name, portable):
    own, wrong = get_target(name), {}
    target = get_target("portable") if portable else own
    with bench(get_runtime(name)) as on:
        for key in ((op_type, dtype) for op_type in WITNESSES for dtype in DTYPES.values()):
            if key in own.untested or (portable and key[1] != DTYPES["float32"]):
                continue
            for probe in probes(*key):
                if probe.witness.control and not own.symptoms(*key) & {probe.witness.symptom}:
                    continue  # It has no such fault, or takes no empty tensor at all.
                found = on.symptoms(probe, guarded(probe.model(), target)[0])
                if found := found - own.uncured(*key) - (costly(*key) if portable else set()):
                    wrong[key] = found
    assert not wrong


@pytest.mark.parametrize(
    ("door", "portable"), [("export", False), ("export", True), ("table", True)]
)
@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("source", exports.CASES)
def test_exports_match_eager(source, name, door, portable):
    target = "portable" if portable else name
    assert exports.problem(source, get_runtime(name), door, target) is None


@pytest.mark.parametrize("name", ["openvino", "tvm"])
@pytest.mark.parametrize("fix", [fix for fix in nanfix.fixes() if fix.target], ids=lambda f: f.name)
def test_witness(name, fix):
    function, args = harness.witness_of(fix)
    (expected,) = contract.arrays(function(*args))

    def problem(door):
        fixes = {"target": fix.target, "only": [fix.name]}
        program = harness.export_program(harness.Function(function), tuple(args), door, fixes)
        actual = exports.run(get_runtime(name), program.model_proto, args)
        return contract.difference(actual[0], expected)

    assert problem("table") is None
    assert problem("stock")


@pytest.mark.parametrize("name", ["openvino", "tvm", "tract", "onnxruntime-web", "webgpu"])
def test_check_runs_on_it(name):
    model = harness.Function(lambda x: x.amax(1).relu())
    assert nanfix.check(model, torch.ones(2, 3), runtime=name, target=name).ok
    finding, *_ = nanfix.check(model, torch.ones(2, 3), runtime=name, only=[]).findings
    assert finding.op in ("aten.amax.default", "aten.relu.default")


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')


def test_reports_say_that_openvino_ran_in_float32():
    model, x = harness.Function(torch.neg), torch.ones(2)
    file = parsed("g(float[2] x) => (float[2] y) { y = Neg(x) }")
    for report in (
        nanfix.check(model, x, onnx_model=file, runtime="openvino"),
        nanfix.diagnose(file, runtime="openvino"),
        nanfix.diagnose(file, reference="openvino"),
    ):
        assert report.ok and "INFERENCE_PRECISION_HINT=f32" in " ".join(report.not_examined)


def test_openvino_gives_bfloat16():
    x = np.array([1.5, -1e30, np.nan], ml_dtypes.bfloat16)
    model = parsed("g(bfloat16[3] x) => (bfloat16[3] y) { y = Neg(x) }")
    (actual,) = get_runtime("openvino")(model, {"x": x})
    assert actual.dtype == x.dtype
    np.testing.assert_array_equal(actual.astype(np.float32), -x.astype(np.float32))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(int64[2] y) { y = Shape(x) }", [[2, 3]]),
        ("(int64[2] y, int64 z) <int64 i = {0}> { y = Shape(x)  z = Gather(y, i) }", [[2, 3], 2]),
    ],
)
def test_tvm_gives_shapes(text, expected):
    model, x = parsed(f"g(float[n, 3] x) => {text}"), np.ones((2, 3), np.float32)
    assert [each.tolist() for each in get_runtime("tvm")(model, {"x": x})] == expected


@pytest.mark.parametrize("length", [9, 300])
@pytest.mark.parametrize("name", SHIPPED)
def test_a_portable_sort_is_stable(name, length):
    x = (harness.noise(2, length) * 2).round()
    model = harness.Function(lambda x: x.sort(stable=True))
    file = harness.export_program(model, (x,), "export", {"target": "portable"}).model_proto
    for pair in zip(exports.run(get_runtime(name), file, [x]), model(x), strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.filterwarnings("ignore:The ONNX model raises")
@pytest.mark.parametrize("name", [*SHIPPED, "onnxslim"])
def test_a_check_of_sizes_raises_or_gives_nan(name):
    function = harness.Function(lambda x: x[0] * 2 if x.shape[0] > 8 else x * 2)
    axes = (({0: "n"},),)
    model = harness.export_program(function, (torch.ones(3, 4),), "export", dynamic_shapes=axes)
    proto = model.model_proto
    if name == "onnxslim":
        import onnxslim

        name, proto = "onnxruntime", onnxslim.slim(proto)
    run = get_runtime(name).load(proto)
    assert (run({"args_0": np.ones((8, 4), np.float32)})[0] == 2).all()
    refused = {"args_0": np.ones((9, 4), np.float32)}
    if name == "tvm":
        assert np.isnan(run(refused)[0]).all()
    else:
        with pytest.raises(Exception, match=r"(?i)gather|not exported for|^\d+$"):
            run(refused)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_portable_instance_norm_of_any_size(name):
    model = parsed("""g(float[n, 2, m] x) => (float[n, 2, m] y) <float[2] s = {1, 2}>
        { y = InstanceNormalization(x, s, s) }""")
    feeds, runtime = {"x": harness.noise(2, 2, 3).numpy()}, get_runtime(name)
    repaired = nanfix.repair(model, target="portable")
    np.testing.assert_allclose(runtime(repaired, feeds), runtime(model, feeds), 0, 1e-5)


@pytest.mark.parametrize("name", SHIPPED)
def test_paths_are_followed(name):
    function = harness.Function(lambda x: (x * 2 if x.shape[0] % 2 else x + 5).abs())
    axes = (({0: "n"},),)
    model = harness.export_program(function, (torch.ones(3, 4),), "export", dynamic_shapes=axes)
    run = get_runtime(name).load(model.model_proto)
    for x in (torch.ones(5, 4), torch.ones(6, 4)):
        np.testing.assert_array_equal(run({"args_0": x.numpy()})[0], function(x))


def cures_at_each_opset(target):
    """Each witness and its cure, at each opset that has a new version of one of their operators."""
    for key, opset in itertools.product(target.faults, OPSETS):
        for probe in probes(*key) if onnx.defs.has(key[0], opset) else ():
            if probe.feeds[0]["x0"].size > 10_000 or not is_valid(bare := probe.model(opset)):
                continue
            model = nanfix.repair(bare, target=target, exact=True)
            operators = {node.op_type for node in (*bare.graph.node, *model.graph.node)}
            versions = {onnx.defs.get_schema(op, opset).since_version for op in operators}
            if model != bare and opset in (OPSETS[0], *versions):
                yield probe, opset, bare, model


def in_one_dtype(cures):
    """Of those that differ only in their casts, the first."""
    found = {}
    for cure in cures:
        probe, opset, _, model = cure
        operators = frozenset(node.op_type for node in model.graph.node) - {"Cast"}
        found.setdefault((probe.op_type, id(probe.witness), opset, operators), cure)
    return found.values()


@pytest.mark.filterwarnings("ignore:repair skipped")
@pytest.mark.parametrize("name", SHIPPED)
def test_each_cure_holds_wherever_the_bare_node_runs(name):
    target, wrong, ran = get_target(name), collections.defaultdict(list), 0
    cures = cures_at_each_opset(target)
    # TVM takes over a second to compile each, and picks its converters by the opset alone.
    cures = in_one_dtype(cures) if name == "tvm" else cures
    with bench(get_runtime(name)) as on:
        for probe, opset, bare, model in cures:
            found = on.symptoms(probe, model) - target.uncured(probe.op_type, probe.dtype)
            ran += "missing" not in found
            error = on.errors[-1] if "missing" in found else ""
            if found and "missing" not in on.symptoms(probe, bare):
                wrong[probe.op_type, probe.dtype.name, *sorted(found), error].append(opset)
    print(f"{ran} cures ran", *wrong.items(), sep="\n")
    assert ran > 100 and not wrong
