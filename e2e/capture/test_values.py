"""What Python decides from a tensor's values is in the file: as another way, or as a check."""

import inspect
import io

import numpy as np
import onnxscript
import pytest
import torch
from torch._higher_order_ops import while_loop

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.capture.models import Holding
from e2e.contract import INF, NAN
from e2e.harness import Function, noise
from onnxscript_nanfix.passes.size_checks import size_checks

T, X = torch.tensor, noise(3, 4)
thorough = pytest.mark.thorough


def line_of(function, offset):
    return f"test_values.py:{inspect.getsourcelines(function)[1] + offset}"


def clamp_if_needed(model, x):
    x = model.first(x)
    if x.isinf().any():
        x = x.clamp(-1e4, 1e4)
    return model.second(x.abs().log1p())


def test_both_ways_share_all_but_what_differs(file):
    exported = file(
        Holding(clamp_if_needed, first=torch.nn.Linear(1, 4), second=torch.nn.Linear(4, 2)),
        T([[1.0]]),
    )
    for value in (3e5, INF, NAN):
        exported.check(T([[value]]))
    assert (exported.count("If"), exported.count("Gemm")) == (1, 2)
    assert not exported.checks and not exported.warnings


def nested(x):
    if x.sum() > 0:
        x = x * 2
    x = x.sin()
    if x.max() > 0.5:
        return x + 1 if x.min().item() < -0.5 else x[:, :2]
    return x - 1 if x.shape[0] > 2 else x - 2


@pytest.mark.thorough
@pytest.mark.parametrize("axes", [None, pytest.param(({0: "n"},), marks=thorough)])
def test_ways_within_ways(file, axes):
    exported = file(nested, X, axes=axes)
    for x in (X, noise(2, 4), noise(5, 4))[: 3 if axes else 1]:
        for each in (x, -x, x * 0.01, x.abs() * 0.3, -x.abs() * 0.01, x * NAN):
            exported.check(each)
    assert not exported.checks


def largest_positive(x):
    kept = x[x > 0]
    return x.sum() if len(kept) == 0 else kept.max() + kept[0]


def three_or_else(x):
    kept = x[x > 0]
    return kept + torch.ones(3) if kept.shape[0] == 3 else kept * 2


@pytest.mark.parametrize(
    "function",
    [
        largest_positive,
        pytest.param(three_or_else, marks=thorough),
        pytest.param(lambda x: x + 1 if torch.equal(x, x.abs()) else x * 2, marks=thorough),
        pytest.param(lambda x: x + 1 if x.allclose(x.round()) else x * 2, marks=thorough),
        pytest.param(lambda x: x[: int(x.max())], marks=thorough),
    ],
)
def test_other_questions(file, function):
    exported = file(function, T([1.0, 2, 3, -1]))
    for x in ([-1.0, -2, -3, -1], [1.5, -2, -3, -1], [1.0, 2, 3, 1]):
        exported.check(T(x))


def asserting(x):
    assert (x < 100).all(), "too large"
    # torch.compile switches the default off for the whole process.
    return torch.distributions.Normal(x, x.abs(), validate_args=True).log_prob(x * 2)


def test_a_side_that_raises_needs_no_way_and_no_warning(file):
    exported = file(asserting, X)
    assert not exported.count("If") and not exported.warnings
    assert line_of(asserting, 1) in exported.error(X + 200)
    assert line_of(asserting, 3) in exported.error(X * 0)


def halving(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


@thorough
def test_past_the_limit_the_file_raises(file):
    exported = file(halving, T([3.0]))
    for value in (0.5, 1.5, 100.0):
        exported.check(T([value]))
    assert line_of(halving, 1) in exported.error(T([1e6]))
    (warning,) = exported.warnings
    assert line_of(halving, 1) in warning and "more than 16 branches" in warning


def counting(x, n):
    return sum(x * i for i in range(n))


def test_a_number_that_python_reads_is_checked(file):
    exported = file(counting, X, T(3))
    exported.check(X + 1, T(3))
    assert f"values other than 3, at {line_of(counting, 1)}" in exported.error(X, T(4))
    assert "plain number" in exported.warnings[0]


def test_a_way_of_another_rank_is_checked_and_check_says_so(file):
    exported = file(lambda x: x if x.abs().sum() > 0 else x[0], X)
    exported.error(X * 0)
    assert "another rank" in exported.warnings[0]
    report = nanfix.check(exported.model, (X,), onnx_model=exported.program)
    (finding,) = report.findings
    assert "built to raise on values that go the other way" in finding.effect


def switched(model, x):
    return x * float(model.scale) if model.scale > 0 else x


@pytest.mark.thorough
def test_a_condition_on_weights_is_a_constant_until_they_change(file):
    exported = file(Holding(switched, scale=T(2.0)), X)
    assert [node.op_type for node in exported.program.model.graph] == ["Mul"]
    exported.program.apply_weights({"scale": T(-1.0)})
    with pytest.raises(Exception, match="not exported for values"):
        exported.program(X)


def warming_up(model, x):
    model.steps += 1
    return x * 2 if model.steps > 2 else x


@pytest.mark.filterwarnings("ignore:The model keeps state")
def test_a_condition_on_state_is_no_constant(provider):
    model = Holding(warming_up, steps=T(0))
    program = nanfix.export(model, (X,), verbose=False)
    assert model.steps == 0
    session = harness.open_session(program.model_proto.SerializeToString(), provider, "on")
    steps = np.array(0)
    for _ in range(4):
        y, steps = session.run(None, {"args_0": X.numpy(), "steps": steps})
        np.testing.assert_array_equal(y, model(X))


def in_place(x):
    x += torch.rand(())
    return x * 2 if x.sum() > 0 else x


@thorough
def test_the_example_and_the_random_state_are_left_alone():
    x, state = X.clone(), torch.get_rng_state()
    nanfix.export(Function(in_place), (x,), verbose=False)
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), state)


@thorough
def test_noise_that_decides_is_drawn_once(provider):
    model = Function(lambda x: (u := torch.rand(1) + x, u * 0 + 1 if u > 0.5 else u * 0))
    run = harness.load(nanfix.export(model, (T(0.0),), verbose=False).model_proto, provider)
    draws = [run((T(0.0),)) for _ in range(40)]
    assert all(flag == (u > 0.5) for u, flag in draws)
    assert {float(flag[0]) for _, flag in draws} == {0, 1}


@thorough
@pytest.mark.parametrize(
    "options", [{"optimize": False}, {"opset_version": 18}, {"target": "portable"}]
)
def test_options(provider, options):
    model = Function(lambda x: asserting(nested(x)))
    program = nanfix.export(model, (X,), output_names=["y"], verbose=False, **options)
    assert [each.name for each in program.model.graph.outputs] == ["y"]
    for x in (X, -X.abs() * 0.1):
        np.testing.assert_allclose(
            harness.load(program.model_proto, provider)((x,))[0], model(x), 1e-4, 1e-5
        )


@thorough
def test_check_finds_a_branch_that_the_old_exporter_has_baked_in(tmp_path):
    model = Function(lambda x: x.clamp(-9, 9) if x.isinf().any() else x * 2)
    with pytest.warns(torch.jit.TracerWarning):
        torch.onnx.export(model, (X,), tmp_path / "m.onnx", dynamo=False)
    (finding,) = nanfix.check(model, (X,), onnx_model=tmp_path / "m.onnx").findings
    assert "another path through the model" in finding.effect
    assert nanfix.check(model, (X,)).ok


@pytest.mark.parametrize("limit", [-99, 99])
def test_check_places_a_fault_behind_a_branch_whichever_way_the_example_goes(limit):
    def function(x):
        y = x.exp().sin() if x.sum() > limit else x.sin().exp().sin().exp()
        return y.sin().exp().neg().exp().sin()

    table = {torch.ops.aten.neg.default: lambda x: onnxscript.opset18.Abs(x)}
    report = nanfix.check(Function(function), (X,), custom_translation_table=table)
    assert [each.op for each in report.findings if each.input == "the example"] == [
        "aten.neg.default"
    ]


def gated(x):
    return x * 2 if x.sum() > 0 else x


@thorough
@pytest.mark.filterwarnings("ignore")
def test_a_finished_program_raises_beyond_what_it_asserts(provider):
    program = nanfix.export(torch.export.draft_export(Function(gated), (X.abs(),)), verbose=False)
    run = harness.load(program.model_proto, provider)
    np.testing.assert_array_equal(run((X + 1,))[0], gated(X + 1))
    with pytest.raises(Exception, match="not exported for values"):
        run((-X.abs(),))
    plain = torch.export.export(Function(lambda x: x[x > 0]), (X,))
    assert not size_checks(nanfix.export(plain, verbose=False).model)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("function", "is_saved"),
    [(gated, True), (lambda x: x * 2 if (x.sum() > 0).item() else x, False)],
)
def test_no_draft_goes_the_wrong_way(provider, function, is_saved):
    program = torch.export.draft_export(Function(function), (X.abs(),))
    if is_saved:
        torch.export.save(program, saved := io.BytesIO())
        program = torch.export.load(io.BytesIO(saved.getvalue()))
    with pytest.raises(Exception, match=r"doesn't say which way|not exported for values"):
        harness.load(nanfix.export(program, verbose=False).model_proto, provider)((-X.abs(),))


def test_a_draft_without_its_assertion_is_refused():
    program = torch.export.draft_export(Function(gated), (X.abs(),))
    # As torch 2.11 leaves it.
    for node in reversed(program.graph.nodes):
        is_plain = node.op == "call_function" and not torch.is_tensor(node.meta.get("val"))
        if is_plain and node.target != torch.ops.aten.item.default:
            program.graph.erase_node(node)
    with pytest.raises(torch.onnx.OnnxExporterError, match="doesn't say which way"):
        nanfix.export(program, verbose=False)


def test_a_truth_value_that_nothing_reads_is_no_branch():
    program = torch.export.export(Function(lambda x: (x.any().item(), x * 2)[1]), (X,))
    assert not size_checks(nanfix.export(program, verbose=False).model)


def checking_an_item(x):
    n = x.max().item()
    torch._check(n < 5)
    return x * n


def asserting_later(x):
    torch._assert_async((x.max() < 5)[None].long(), "too large")
    return x * 2


@pytest.mark.parametrize(("function", "line"), [(checking_an_item, 2), (asserting_later, 1)])
def test_the_models_own_assertions_are_kept(file, function, line):
    exported = file(function, T([0, 1]))
    exported.check(T([4, -9]))
    assert line_of(function, line) in exported.error(T([9, 1])) and not exported.warnings


def in_a_cond(body):
    return lambda x: torch.cond(x[1] > 0, body, torch.neg, (x,))


def in_two_conds(body):
    return lambda x: torch.cond(x[1] > 0, in_a_cond(body), torch.neg, (x,))


def in_a_loop(body):
    def step(count, x):
        return count - 1, body(x)

    return lambda x: while_loop(lambda count, _: count > 0, step, (x[1].clone(), x))[1]


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize("around", [in_a_cond, in_two_conds, in_a_loop])
@pytest.mark.parametrize("body", [checking_an_item, asserting_later])
def test_an_assertion_in_a_subgraph_is_checked_when_that_runs(file, around, body, dtype):
    exported = file(around(body), T([0, 1], dtype=dtype))
    exported.check(T([4, 1], dtype=dtype))
    exported.check(T([9, 0], dtype=dtype))
    assert "fail what is assumed" in exported.error(T([9, 1], dtype=dtype))


def test_a_squeeze_of_a_length_that_follows_from_values(file):
    many, one = T([[1.0, 2], [3, 4], [5, 6]]), T([[1.0, 2], [-3, 4], [-5, 6]])
    file(lambda x: x[x[:, 0] > 0].squeeze(0).sum(0).sum(), many).check(one)
    file(lambda x: x[x[:, 0] > 0].squeeze(0).sum(0), many).error(one)
    file(lambda x: x[x[:, 0] > 0].squeeze().sum(0), many).error(one)
    file(lambda x: x[x[:, 0] > 0].squeeze() * 2, many).check(one)


def test_a_length_that_follows_from_values_is_not_taken_for_another(file):
    def model(x, y):
        a, b = x[x > 0], y[y > 0]
        return (a + b) * a.shape[0] * b.shape[0]

    file(model, T([1.0, 2, -1]), T([-1.0, 2, 3])).error(T([1.0, 2, -1]), T([-1.0, -2, 3]))
