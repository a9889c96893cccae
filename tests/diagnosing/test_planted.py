"""100 planted faults are placed at their node, and 100 sound pairs give no finding."""

import numpy as np
import onnx.reference
import pytest

import onnxscript_nanfix as nanfix
from tests.diagnosing import graphs

KINDS = ("swapped", "scaled", "saturated")


def with_a_fault(seed, folder):
    """The report, and whether it has the right node on both sides."""
    model, feeds, sites = graphs.random_model(seed)
    kind, (expected,) = KINDS[seed % 3], graphs.on_onnx_runtime(model, feeds)
    for name in map(str, np.random.default_rng(seed).permutation(sites)):
        faulty, guilty = graphs.planted(model, name, kind), (name, f"{name}_after")
        # A norm undoes a scaling, and then there is no fault.
        if not np.allclose(graphs.on_onnx_runtime(faulty, feeds)[0], expected, 1e-3, 1e-3):
            break

    def runtime(part, feeds):
        return graphs.on_onnx_runtime(graphs.planted(part, name, kind), feeds)

    options, counterparts = {
        0: ({"reference": model}, [name]),
        1: ({"reference": graphs.renamed(model)}, [name[::-1]]),
        2: ({"reference": graphs.optimized(model, folder)}, None),
        3: ({"runtime": runtime, "reference": "onnxruntime"}, [None]),
        4: ({"runtime": runtime}, [None]),
    }[seed % 5]
    report = nanfix.diagnose(model if "runtime" in options else faulty, [feeds], **options)
    found = report.findings[0] if report.findings else None
    is_placed = found and found.node in guilty
    return report, is_placed and (counterparts is None or found.reference_node in counterparts)


@pytest.mark.thorough
def test_planted_faults_are_placed(tmp_path):
    results = {seed: with_a_fault(seed, tmp_path) for seed in range(100)}
    missed = {seed: str(report) for seed, (report, is_right) in results.items() if not is_right}
    print(f"{100 - len(missed)} of 100 are placed", *missed.items(), sep="\n")
    assert len(missed) <= 5
    assert not any(report.ok for report, _ in results.values())
    assert sum("It lies inside" in str(report) for report, _ in results.values()) > 20


def on_numpy(model, feeds):
    return onnx.reference.ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.thorough
def test_sound_pairs_give_no_finding(tmp_path):
    for seed in range(100, 200):
        model, feeds, _ = graphs.random_model(seed)
        options = {"reference": model}
        if seed % 5 == 0:
            model = graphs.renamed(model)
        elif seed % 5 == 1:
            model = graphs.optimized(model, tmp_path)
        elif seed % 5 == 2:
            model = nanfix.to_float16(model, [feeds | {"x": feeds["x"][::-1] * 1.5}])
        else:
            options = {"runtime": "onnxruntime", "reference": on_numpy if seed % 5 == 3 else None}
        report = nanfix.diagnose(model, [feeds], **options)
        assert report.ok, f"{seed}: {report}"


@pytest.mark.thorough
@pytest.mark.parametrize("against", ["a file", "a runtime"])
def test_a_fault_among_ten_thousand_nodes(against):
    model, feeds, sites = graphs.random_model(0, blocks=3000, depth=2)
    # An earlier fault fades on its way to the output.
    name = next(each for each in sites[-100:] if each.startswith("Tanh"))
    assert len(model.graph.node) >= 10_000

    def runtime(part, feeds):
        return graphs.on_onnx_runtime(graphs.planted(part, name, "swapped"), feeds)

    if against == "a file":
        faulty = graphs.planted(model, name, "swapped")
        report = nanfix.diagnose(faulty, [feeds], reference=graphs.renamed(model))
    else:
        report = nanfix.diagnose(model, [feeds], runtime=runtime)
    assert [each.node for each in report.findings] == [name]
