"""What Python decides from a size is in the file: as another path, or as a check that raises."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.capture.files import File, inputs, lengths, rows
from e2e.capture.models import Holding, last_64, pairs_of_columns, scaled_sum
from e2e.harness import Function, noise

LENGTH, BOTH, ROWS = ({1: "t"},), ({0: "b", 1: "t"},), ({0: "n"}, {0: "m"})
thorough = pytest.mark.thorough


def exported(model, shapes, axes, provider, **options):
    return File(model, *inputs(shapes), axes=axes, provider=provider, **options)


def with_positions(model, x):
    fits = x.shape[1] == model.table.shape[2]
    return x + (model.table if fits else F.interpolate(model.table, x.shape[1], mode="linear"))[0]


def behind_an_assertion(x):
    if x.shape[1] > 64:
        assert x.shape[1] % 100 == 37
        return x * 2
    return x + 1


def by_columns(x):
    return sum(x[:, column] * column for column in range(x.shape[1]))


def first_column_over(length):
    """`copy_` has torch assert something of the length."""
    return lambda x: x[:, : length(x.shape[0])].clone().copy_(x[:, :1])


# The model, its axes, and the shapes of the example and of the other inputs.
BRANCHING = {
    "bound": (last_64, LENGTH, lengths(16, 1, 64, 65, 100)),
    "named Dim": (last_64, ({1: Dim("t")},), lengths(100, 3, 64, 65)),
    "remainder": (pairs_of_columns, LENGTH, lengths(6, 7, 1)),
    "example of 1": (lambda x: x - x.mean(1, True) if x.shape[1] > 1 else x, LENGTH, lengths(1, 5)),
    "empty example": (lambda x: x.sum(1) if x.numel() else x.new_ones(2), LENGTH, lengths(0, 1, 4)),
    "max with 1": (lambda x: x.sum(1) / max(x.shape[1], 1), LENGTH, lengths(4, 0, 1)),
    "broadcast": (scaled_sum, ROWS, rows((3, 3), (3, 1), (1, 3), (1, 1))),
    "equality": (Holding(with_positions, table=noise(1, 2, 6)), LENGTH, lengths(6, 9, 1)),
    "nested at 1": (
        lambda x: x * 2 if x.shape[1] == 1 and x.shape[0] > 40 else x + 0,
        BOTH,
        [[(2, 4)], [(2, 1)], [(50, 1)], [(50, 2)]],
    ),
}
MORE_BRANCHING = {
    "broadcast example": (scaled_sum, ROWS, rows((3, 1), (3, 3), (1, 3))),
    "two ties": (
        lambda x, y: y.expand_as(x + y).sum(0),
        ({0: Dim.AUTO, 1: Dim.AUTO},) * 2,
        [[(3, 4), (3, 4)], [(3, 4), (1, 4)], [(1, 4), (3, 1)]],
    ),
    "behind an assertion": (behind_an_assertion, LENGTH, lengths(4, 137)),
    "far away": (
        lambda x: x.amin(1) if x.shape[1] < 10**6 else x.amax(1),
        LENGTH,
        lengths(4, 10**6),
    ),
    "bounded loop": (by_columns, ({1: Dim("t", min=1, max=6)},), lengths(4, 1, 2, 3, 5, 6)),
    "len": (lambda x: x.view(len(x), -1) * 2, ({0: "b"},), [[(2, 3, 2)], [(700, 3, 2)]]),
    "first piece": (lambda x: x.split(3, 1)[0] * 2, LENGTH, lengths(6, 1, 2, 3, 20)),
    "first piece, behind a branch": (
        lambda x: (
            F.pad(y := x.split(2, 1)[0], (0, -y.shape[1] % 4))
            if x.shape[1] + 2 >= x.shape[0]
            else x
        ),
        ({0: "b", 1: Dim("t", min=1)},),
        [[(4, 6)], [(2, 1)], [(3, 1)], [(9, 2)]],
    ),
    "all but the first of none": (
        lambda x: x[1:].sum(1, True).expand_as(x[1:]),
        BOTH,
        [[(4, 6)], [(1, 3)], [(0, 3)]],
    ),
    "first row": (
        lambda x: x.split(1, 0)[0] * 2,
        ({0: Dim.DYNAMIC(min=1)},),
        [[(4, 2)], [(3, 2)], [(9, 2)]],
    ),
    "empty slice": (lambda x: torch.ones_like(x[:, -1:]).cumsum(0), LENGTH, lengths(4, 1, 0)),
    "only at 1": (lambda x: x.repeat(1, 3) + x if x.shape[1] < 4 else x, LENGTH, lengths(6, 1)),
    "fixed and tied": (
        lambda x, y: (y.split(1, 0)[0], y.masked_fill(x > 0, 1)),
        ({0: Dim.DYNAMIC(min=1)},) * 2,
        rows((4, 4), (9, 9)),
    ),
    "root": (lambda x: x * 2 if x.shape[1] ** 0.5 < 3 else x, LENGTH, lengths(4, 9, 8)),
    **{
        f"assertion on {name}": (first_column_over(length), BOTH, [[(4, 6)], [(3, 9)], [(7, 2)]])
        for name, length in {
            "floor": lambda n: math.floor(n / 2),
            "round": lambda n: round(n / 2),
            "round to a digit": lambda n: round(round(n / 3, 1) * 2),
        }.items()
    },
    "squeeze and sum": (lambda x: x.squeeze().sum(0).sum(), LENGTH, lengths(4, 1)),
    "squeeze last": (lambda x: x.squeeze() * 2, LENGTH, lengths(4, 1)),
    "returned input": (lambda x: (x, x * 2) if x.shape[1] > 5 else (-x, x), LENGTH, lengths(4, 9)),
    "data-dependent": (lambda x: x[x > 0] if x.shape[1] > 5 else x[x < 0], LENGTH, lengths(4, 9)),
    "cond": (
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 3 if x.shape[1] > 8 else -x,)),
        LENGTH,
        lengths(4, 5, 9, 10, 11),
    ),
    "derived Dim": (
        lambda x, y: x * 2 if y.shape[0] > 9 else x + y.sum(),
        ({0: (_half := Dim("half"))}, {0: 2 * _half}),
        rows((3, 6), (5, 10)),
    ),
}


@pytest.mark.parametrize(
    ("model", "axes", "shapes"),
    [pytest.param(*case, id=name) for name, case in BRANCHING.items()]
    + [pytest.param(*case, id=name, marks=thorough) for name, case in MORE_BRANCHING.items()],
)
def test_right_on_every_side(provider, model, axes, shapes):
    file = exported(model, shapes[0], axes, provider)
    assert not file.warnings
    for each in shapes:
        file.check(*inputs(each))


@thorough
@pytest.mark.parametrize(
    "options", [{"optimize": False}, {"opset_version": 23}, {"opset_version": 13}]
)
def test_paths_under_other_options(provider, options):
    file = exported(last_64, [(2, 16)], LENGTH, provider, **options)
    for each in lengths(16, 100):
        file.check(*inputs(each))


@thorough
def test_a_number_as_an_input(provider):
    model = Function(lambda x, k: x * k if k > 2 else x - k)
    program = nanfix.export(model, (noise(3), 5), dynamic_shapes=((None, Dim.DYNAMIC),))
    run = harness.load(program.model_proto, provider)
    for k in (5, 3, 2, 0):
        assert run((noise(3), torch.tensor(k)))[0].tolist() == model(noise(3), k).tolist()


def the_same_at_one(x):
    if x.shape[1] == 1:
        return x.relu()
    return x.relu()


@pytest.mark.parametrize("model", [last_64, the_same_at_one])
def test_a_condition_that_doesnt_matter_adds_nothing(provider, model):
    file = exported(model, [(2, 16)], LENGTH, provider)
    assert (file.count("If"), file.checks, file.warnings) == (0, [], [])
    for each in lengths(1, 64, 70):
        file.check(*inputs(each))


@pytest.mark.parametrize("axis", [Dim("t", max=8), Dim.DYNAMIC(max=8)], ids=["named", "hint"])
def test_a_bound_that_removes_a_branch_is_checked(provider, axis):
    file = exported(lambda x: x * 2 if x.shape[1] > 8 else x + 1, [(2, 4)], ({1: axis},), provider)
    assert (file.count("If"), file.warnings) == (0, [])
    assert "> 8, at test_sizes.py" in file.error(noise(2, 9))


def test_the_models_own_assertions_on_sizes_are_kept(provider):
    def model(x):
        torch._check(x.shape[1] < 200)
        return behind_an_assertion(x)

    file = exported(model, [(2, 4)], LENGTH, provider)
    assert not file.warnings
    file.check(noise(2, 137))
    assert "% 100" in file.error(noise(2, 100))
    assert "t >= 200" in file.error(noise(2, 237))


def test_a_loop_over_any_length_gets_one_capture_and_the_rewrite(provider):
    file = exported(by_columns, [(2, 4)], LENGTH, provider)
    assert not file.count("If")
    assert ["scan or while_loop" in each for each in file.warnings] == [True]
    assert "t != 4" in file.error(noise(2, 5))


@thorough
def test_a_broadcast_that_the_flat_graph_serves_adds_nothing(provider):
    file = exported(lambda x, y: (x + y).relu() - y, rows((3, 3))[0], ROWS, provider)
    assert [str(each.shape) for each in file.program.model.graph.inputs] == ["[n,4]", "[m,4]"]
    assert not file.count("If")
    for each in rows((3, 1), (1, 3), (2, 2)):
        file.check(*inputs(each))


@thorough
@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, torch.float32], ids=str)
def test_no_sequence_leaves_a_branch(provider, dtype):
    def pieces(x):
        return (x[:, :4].split(1, 0) if x.shape[1] > 5 else x.split([1, 1], 0))[1]

    file = File(pieces, (noise(2, 8) * 9).to(dtype), axes=LENGTH, provider=provider)
    assert file.count("If")
    assert not any("Sequence" in each.op_type for each in file.program.model.graph.all_nodes())
    for length in (3, 9):
        file.check((noise(2, length) * 9).to(dtype))


def test_a_path_that_differs_only_on_unusual_values(provider):
    def model(x):
        return x.clamp(-1e4, 1e4) if x.shape[1] == 1 else x + 0

    exported(model, [(2, 4)], LENGTH, provider).check(noise(2, 1) * 1e6)


def _with_a_write(x):
    y = x + 0
    if x.shape[1] == 1:
        y[0].masked_fill_(x[0] == 7.25, 0)
    return y


RARELY_DIFFERENT = {
    "comparison": lambda x: x != 7.25 if x.shape[1] == 1 else x != -3,
    "tensor": lambda x: x != torch.tensor(7.25 if x.shape[1] == 1 else -3.0),
    "hidden after": lambda x: (x + 1 if x.shape[1] == 1 else x) == 7.25,
    "hidden before": lambda x: x + (x == 7.25) * (1 if x.shape[1] == 1 else 0),
    "left out": lambda x: x.masked_fill(x == 7.25, 0) if x.shape[1] > 1 else x + 0,
    "cast": lambda x: (x - 7.25 if x.shape[1] == 1 else x).bool(),
    "write": _with_a_write,
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "comparison" else thorough) for n in RARELY_DIFFERENT]
)
def test_a_path_that_differs_only_on_one_value(provider, name):
    file = exported(RARELY_DIFFERENT[name], [(2, 4)], LENGTH, provider)
    for length in (1, 3):
        file.check(torch.full((2, length), 7.25))


@pytest.mark.thorough
def test_only_what_differs_is_in_the_branches(provider):
    def forward(model, x):
        x = model.first(x)
        x = x.relu() if x.shape[0] % 2 else x.tanh()
        x = model.second(x)
        return model.third(x[-8:] * 2 if x.shape[0] > 8 else x)

    layers = {name: torch.nn.Linear(40, 40) for name in ("first", "second", "third")}
    with torch.no_grad():
        file = exported(Holding(forward, **layers), [(4, 40)], ({0: "n"},), provider)
        graph = file.program.model.graph
        assert [node.op_type for node in graph].count("Gemm") == file.count("Gemm") == 3
        assert file.count("If") == 2
        assert sum(each.const_value.size == 1600 for each in graph.initializers.values()) == 3

        file.model.second.weight.mul_(3)
        file.program.apply_weights({"second.weight": file.model.second.weight})
        file.run = harness.load(file.program.model_proto, provider)
        for size in (4, 5, 9, 10):
            file.check(noise(size, 40))


@thorough
def test_sixteen_paths(provider):
    def model(x):
        x = x * 2 if x.shape[1] % 2 else x + 1
        x = x.tanh() if x.shape[1] > 8 else x.sin()
        x = -x if x.shape[0] > 3 else x
        return x - 5 if x.shape[0] % 2 else x

    file = exported(model, [(2, 4)], BOTH, provider)
    assert (file.count("If"), file.warnings) == (4, [])
    for shape in ((b, t) for b in (2, 3, 4, 5) for t in (4, 5, 9, 10)):
        file.check(noise(*shape))


@thorough
def test_noise_is_drawn_once(provider):
    def model(x):
        drawn = torch.rand_like(x) if x.shape[1] > 5 else x
        middle = (drawn * 2).sin()
        return (drawn * 2).sin() - middle + (drawn - drawn if x.shape[1] > 5 else x * 0)

    file = exported(model, [(2, 4)], LENGTH, provider)
    assert file.count("RandomUniformLike") == 1
    file.check(noise(2, 9))


@thorough
def test_ranges_are_proved_across_an_if(provider):
    def count(function):
        ids = torch.arange(8).reshape(2, 4)
        model = Holding(function, embed=torch.nn.Embedding(8, 3))
        program = nanfix.export(model, (ids,), dynamic_shapes=(LENGTH,), verbose=False)
        return [node.op_type for node in program.model.graph].count("ReduceSum")

    def either(model, ids):
        return (model.embed(ids).sin() if ids.shape[1] > 5 else model.embed(ids) * 2).amax(2)

    def one_unsafe(model, ids):
        return (model.embed(ids).log() if ids.shape[1] > 5 else model.embed(ids) * 2).amax(2)

    assert (count(either), count(one_unsafe)) == (0, 1)


def test_another_rank_raises_with_the_condition_and_the_line(provider):
    def model(x):
        return x[:, 0] if x.shape[1] > 64 else x

    file, line = exported(model, [(2, 4)], LENGTH, provider), model.__code__.co_firstlineno + 1
    (warning,) = file.warnings
    assert f"t > 64, at {__file__}:{line}" in warning
    assert 'Dim("t", max=64)' in warning
    assert f"t > 64, at test_sizes.py:{line}" in file.error(noise(2, 65))
    file.check(noise(2, 64))


@thorough
@pytest.mark.parametrize(
    ("model", "sizes", "refused", "advice"),
    [
        (lambda x: x.squeeze(1), (4, 2), 1, 'Dim("t", min=2)'),
        (lambda x: x.squeeze(1), (1,), 4, "rewrite"),
        (lambda x: (x > 0).squeeze(1), (4,), 1, "another rank"),
        (lambda x: x if x.shape[1] < 6 else x * x.numpy().max(), (4, 5), 6, "torch.export stops"),
        (lambda x: (x + torch.ones(6))[0] if x.shape[1] == 6 else x, (6,), 7, "another rank"),
    ],
)
def test_what_cant_be_joined_raises(provider, model, sizes, refused, advice):
    file = exported(model, [(2, sizes[0])], LENGTH, provider)
    assert [advice in each for each in file.warnings] == [True]
    file.error(noise(2, refused))
    for each in lengths(*sizes):
        file.check(*inputs(each))


@pytest.mark.thorough
def test_the_check_survives_other_tools(provider):
    file = exported(lambda x: (x * 2).squeeze(1), [(2, 4)], LENGTH, provider, optimize=False)
    file.program.optimize()
    model = file.program.model_proto
    halved = nanfix.to_float16(model, [{"args_0": noise(2, 4).numpy()}])
    for each in (model, nanfix.repair(model, target="portable"), halved):
        file.run = harness.load(getattr(each, "model", each), provider)
        assert file.run((noise(2, 3),))[0].shape == (2, 3)
        assert "t == 1" in file.error(noise(2, 1))


@thorough
def test_an_axis_that_a_layer_fixes_is_named(provider):
    model = Holding(lambda model, x: model.layer(x), layer=torch.nn.Linear(4, 2))
    file = exported(model, [(2, 4)], BOTH, provider)
    assert str(file.program.model.graph.inputs[0].shape) == "[b,4]"
    assert ["t came out fixed" in each for each in file.warnings] == [True]
