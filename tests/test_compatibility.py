"""What released versions have made public. An entry goes only with its step in CHANGELOG.md."""

import inspect
import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e.contract import INF, NAN
from e2e.cuda import imitation
from e2e.harness import Function
from onnxscript_nanfix import cli
from onnxscript_nanfix.guards._declaration import GUARDS
from onnxscript_nanfix.guards._tracer import IN_FLOAT32
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.targets import SHIPPED, get_target

DATA = Path(__file__).parent / "data"
EMBEDDER = f"{DATA.parents[1] / 'examples' / 'embedder.py'}:make"
CHOICE = "target='onnxruntime', exact=False, only=None, exclude=None"
# Each as a lambda's parameters.
SIGNATURES = {
    "translation_table": f"*, {CHOICE}",
    "export": f"model, args=(), f=None, *, {CHOICE}, assume_finite=False, **options",
    "fixes": "",
    "check": "model, args=(), *, kwargs=None, onnx_model=None, inputs=(), rtol=None, atol=None, "
    "seed=0, runtime='onnxruntime', ignore=(), "
    "**export_options",
    "assert_matches": "model, args=(), **options",
    "repair": "onnx_model, *, target='onnxruntime', exact=False, assume_finite=False",
    "diagnose": "onnx_model, inputs=None, *, runtime='strict', reference=None, rtol=None, "
    "atol=None",
    "run": "onnx_model, inputs, *, runtime='strict'",
    "to_float16": "onnx_model, inputs, *, keep=(), io_types='keep', rtol=None, atol=None",
    "measure": "runtime",
}
FIXES = """
    addmm amax argmax atan2 attention avg_pool batch_norm bessel cdist clamp cross_entropy
    cumulative diagonal division elu embedding_bag epsilon erfc erfinv expm1
    float64_activations float64_functions fmax gamma hypot interpolate isinf lerp log1p
    log_base logaddexp logit logsigmoid long_sums margin_loss max_pool negative_zero norm
    normalization portable scalars scatter search sigmoid_tail sign signbit softmax sort
    sum_dtype threshold unique variance xlogy
""".split()
EXPORTING = "m --inputs i --stock --target t --exact --assume-finite --opset 18 --dynamic --json"
COMMANDS = [
    "list",
    *(f"export {EXPORTING} {flag} f" for flag in ("-o", "--output", "--onnx")),
    f"check {EXPORTING} --onnx f --rtol 1 --atol 1 --seed 1 --reproductions d",
    *(f"repair m {flag} f --in-place --target t --dry-run --json" for flag in ("-o", "--output")),
    "check m --runtime r --ignore n",
    "repair m --exact --assume-finite",
    "diagnose m --inputs i --runtime r --reference f --rtol 1 --atol 1 --json",
    "float16 m --inputs i -o f --in-place --dry-run --rtol 1 --atol 1 --json",
    "float16 m --inputs i j --keep n --io-types float16",
    "measure --runtime r -o f --json",
]
FINDING = {"op", "source", "module", "input", "expected", "actual", "stage", "fix", "effect"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    current = inspect.signature(getattr(nanfix, name)).parameters
    for position, (key, parameter) in enumerate(released.items()):
        assert (current[key].kind, current[key].default) == (parameter.kind, parameter.default)
        assert parameter.kind != parameter.POSITIONAL_OR_KEYWORD or list(current)[position] == key
    assert all(
        current[key].default is not inspect.Parameter.empty for key in current - released.keys()
    )


def test_fixes():
    assert set(FIXES) <= {fix.name for fix in nanfix.fixes()}
    for fix in nanfix.fixes():
        assert set("name summary overloads budget_ulp witness exact target".split()) <= set(
            dir(fix)
        )
        assert {"expression", "inputs", "dtype"} <= set(dir(fix.witness))


def test_a_report():
    report = nanfix.check(Function(lambda x: x.amax(0)), torch.ones(3), only=[])
    assert isinstance(report, nanfix.Report) and isinstance(report.findings[0], nanfix.Finding)
    assert {"ok", "findings", "notes", "compared", "to_json"} <= set(dir(report))
    assert FINDING | {"inputs", "save_reproduction"} <= set(dir(report.findings[0]))
    assert nanfix.Report(findings=(), compared=1, notes=()).ok


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command):
    assert cli._parser().parse_args(command.split()).command == command.split()[0]


def test_exit_codes_and_json_keys(tmp_path, capsys):
    def run(*arguments):
        return cli.main([*map(str, arguments), "--json"]), json.loads(
            capsys.readouterr().out or "0"
        )

    code, printed = run("export", EMBEDDER, "-o", tmp_path / "m.onnx")
    assert code == 0 and {"output", "inputs", "outputs"} <= printed.keys()
    assert run("check", EMBEDDER, "--onnx", tmp_path / "m.onnx")[0] == 0
    code, printed = run("check", EMBEDDER, "--stock")
    assert code == 1 and {"ok", "compared", "findings", "notes"} <= printed.keys()
    assert printed["findings"][0].keys() >= FINDING

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18, "my": 1]>
        g(float[3] x) => (float[1] y, int64[1] i)
        { y = ReduceMax(x)  a = my.F(x)  i = ArgMax(a) }""")
    onnx.save(model, tmp_path / "in.onnx")
    code, printed = run("repair", tmp_path / "in.onnx", "--dry-run")
    assert code == 0 and {"target", "output", "changed", "skipped", "notes"} <= printed.keys()
    assert printed["changed"][0].keys() >= {"op_type", "node", "where"}
    assert printed["skipped"][0].keys() >= {"op_type", "node", "where", "reason"}
    assert run("repair", tmp_path / "absent.onnx", "--dry-run")[0] == 2


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_a_file_that_an_earlier_release_repaired(target):
    model = onnx.load(DATA / f"repaired_0.1.0_{target}.onnx")
    again = nanfix.repair(model, target=target)
    assert nanfix.repair(again, target=target) == again
    x = np.float32([[[INF, NAN, -INF, -INF]]])
    for each in (model, again, nanfix.repair(model, target="portable")):
        outputs = [output.ravel() for output in OnnxRuntime()(each, {"x": x})]
        np.testing.assert_equal(outputs, [[NAN], [NAN, -INF], [INF, NAN, 0, 0], [NAN] * 4])


def test_the_checks_that_an_earlier_release_wrote():
    def function(x):
        x = x[0] if x.shape[0] > 8 else x
        return (x[0] if x.sum() > 100 else x) * 2

    model, x = onnx.load(DATA / "checked_0.2.0.onnx"), np.ones((3, 4), np.float32)
    refused = {"sizes": np.ones((9, 4), np.float32), "values": x * 50}
    report = nanfix.check(
        Function(function),
        torch.tensor(x),
        onnx_model=model,
        inputs=map(torch.tensor, refused.values()),
        ignore="refusals",
    )
    assert report.ok and " ".join(report.notes + report.not_examined).count("built to raise") >= 2
    # On a GPU the old check of values let anything through.
    imitation.run(model, {"args_0": refused["values"]})
    repaired, half = nanfix.repair(model), nanfix.to_float16(model, [{"args_0": x}])
    assert nanfix.repair(repaired) == repaired
    for runtime, each in (
        (OnnxRuntime(), half),
        (OnnxRuntime(), repaired),
        (imitation.run, repaired),
    ):
        np.testing.assert_array_equal(runtime(each, {"args_0": x})[0], x * 2)
        for y in refused.values():
            with pytest.raises(Exception, match="This model was not exported for"):
                runtime(each, {"args_0": y})


def test_a_target_that_counts_the_faults_read_from_the_source_of_cuda(tmp_path):
    target = get_target(DATA / "target_with_sources_read.json")
    assert (target.name, target.runtime) == ("mine", "ONNX Runtime, CPUExecutionProvider")
    assert "bound" in target.symptoms("Clip", ir.DataType.FLOAT)
    for op_type, symptom in (
        ("TopK", "inf"),
        ("TopK", "long_ties"),
        ("Sign", "nan"),
        ("CumSum", "finite"),
    ):
        assert symptom in target.symptoms(op_type, ir.DataType.FLOAT16)
    target.save(tmp_path / "again.json")
    assert get_target(tmp_path / "again.json") == target


def test_the_names_of_the_cures_in_the_shipped_targets_are_declared():
    for name in SHIPPED:
        for (op_type, _), fault in get_target(name).faults.items():
            assert fault.cures | fault.failed <= {
                IN_FLOAT32,
                *(g.name for g in GUARDS.get(op_type, ())),
            }


def test_provider_is_gone_for_runtime():
    assert "provider" not in inspect.signature(nanfix.check).parameters
    with pytest.raises(SystemExit):
        cli._parser().parse_args("check m --provider CPUExecutionProvider".split())


def test_a_target_that_an_earlier_release_saved():
    target = get_target(DATA / "target_version_1.json")
    for (op_type, _), fault in target.faults.items():
        assert fault.cures | fault.failed <= {IN_FLOAT32, *(g.name for g in GUARDS[op_type])}
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        g(float[3] x) => (float[3] y) { y = Relu(x) }""")
    assert nanfix.repair(model, target=target).graph.node[-1].op_type == "Where"
