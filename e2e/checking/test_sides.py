"""`check()` tries both sides of each condition on sizes, and a second call."""

import pytest
import torch
import torch.nn.functional as F

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.capture.models import Holding, last_64, running_total
from e2e.harness import Function, noise

pytestmark = pytest.mark.filterwarnings("ignore:The (ONNX model raises|model keeps state)")
LENGTH = (({1: "t"},),)
VALUES = ("zeros", "magnitudes", "nan", "inf")


def check(model, door, axes=LENGTH, args=(), **options):
    args = args or (noise(2, 16),)
    program = harness.export_program(model, args, door, dynamic_shapes=axes, **options)
    return nanfix.check(model, args, onnx_model=program.model_proto, ignore=VALUES)


def test_a_branch_that_the_stock_export_lost_is_named():
    report = check(Function(last_64), "stock")
    (finding,) = (each for each in report.findings if each.stage == "capture")
    assert finding.source.endswith(f"models.py:{last_64.__code__.co_firstlineno + 1}")
    assert "t <= 64" in finding.effect


@pytest.mark.thorough
def test_every_path_of_our_export_is_tried():
    def model(x):
        if x.shape[1] > 300:
            return x * 2 if x.shape[1] % 1000 == 7 else x * 3
        return x + 1 if x.shape[1] != 10**7 else x

    report = check(Function(model), "export")
    assert report.ok
    assert {"args_0 [2, 301]", "args_0 [2, 1007]"} <= set(report.shapes)


@pytest.mark.thorough
def test_a_side_that_is_too_large_is_not_examined():
    report = check(Function(lambda x: x + 1 if x.shape[1] < 10**7 else x), "stock")
    assert any("t >= 10000000" in each and "too large" in each for each in report.not_examined)


@pytest.mark.thorough
def test_a_fault_in_a_joined_model_is_placed():
    model = Function(lambda x: F.logsigmoid(x * 20 if x.shape[1] > 20 else x * 30))
    report = check(model, "export", fixes={"exclude": "logsigmoid"})
    assert {each.op for each in report.findings} == {"aten.log_sigmoid.default"}


def smoothed(x):
    state, steps = x.new_zeros(4), []
    for t in range(x.shape[0]):
        steps.append(state := 0.9 * state + x[t])
    return torch.stack(steps)


def test_a_size_at_which_only_the_file_raises_is_a_finding():
    model, x = Function(smoothed), torch.ones(3, 4)
    with pytest.warns(UserWarning, match="raises at some sizes"):
        program = nanfix.export(model, (x,), dynamic_shapes=(({0: "t"},),), verbose=False)
    (finding,) = nanfix.check(model, x, onnx_model=program).findings
    assert "where t != 3" in finding.effect and "test_sides.py" in finding.source

    report = nanfix.check(model, x, onnx_model=program, ignore="refusals")
    assert report.ok and report.ignored[0].startswith("refusals: a check in the file")
    assert any("t != 3" in each and "built to raise" in each for each in report.not_examined)


def test_a_refusal_beyond_the_users_bounds_is_none():
    shapes = (({0: torch.export.Dim("t", min=2, max=4)},),)
    longer = [torch.ones(9, 4)]
    report = nanfix.check(
        Function(smoothed), torch.ones(3, 4), dynamic_shapes=shapes, inputs=longer
    )
    assert report.ok and "built to raise" in str(report)


def test_state_is_fed_back():
    model, args = Holding(running_total, total=torch.ones(3)), (noise(2, 3),)
    (finding,) = check(model, "stock", None, args).findings
    assert "second call" in finding.input
    assert "updates total" in finding.effect
    report = check(model, "export", None, args)
    assert report.ok
    assert "a second call on the example" in report.inputs
    assert model.total.tolist() == [1, 1, 1]
