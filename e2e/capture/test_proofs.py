"""A branch disappears where it is proved to change nothing, and nowhere else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from e2e.capture.models import Holding
from e2e.harness import noise

ROWS, BOTH = ({0: "n"},), ({0: "h", 1: "w"},)


def with_an_unused_result(x):
    if x.shape[0] > 6:
        _ = x[torch.arange(6) + 1]
    return x + torch.arange(x.shape[0])


# One for each identity, and for each other way in which two sides can be one graph.
ALIKE = {
    "pad": lambda x: (F.pad(x, (0, 6 - len(x))) if len(x) < 6 else x) * 2,
    "remainder": lambda x: (F.pad(x, (0, len(x) % 2)) if len(x) % 2 else x) * 2,
    "slice": lambda x: (x[:6] if len(x) > 6 else x) * 2,
    "narrow": lambda x: (x.narrow(0, 0, min(len(x), 6)) if len(x) > 6 else x) * 2,
    "contiguous": lambda x: (x.contiguous().clone() if len(x) > 6 else x) * 2,
    "reshape": lambda x: (x.reshape(-1).expand(len(x)).repeat(1) if len(x) > 6 else x) * 2,
    "number": lambda x: x + (len(x) if len(x) != 1 else 1),
    "unused": with_an_unused_result,
    "values": lambda x: x * 2 if x.sum() > 0 else x * 2,  # noqa: RUF034
    "unreachable": lambda x: -x if len(x) % 4 == 1 and len(x) % 2 == 0 else x * 2,
    "no such tensor": lambda x: -x if len(x) > 2**60 else x * 2,
}


@pytest.mark.parametrize("name", ALIKE)
@pytest.mark.parametrize("example", [4, pytest.param(7, marks=pytest.mark.thorough)])
def test_two_sides_that_are_one_graph(file, name, example):
    exported = file(ALIKE[name], noise(example), axes=ROWS)
    assert (exported.count("If"), exported.checks, exported.warnings) == (0, [], [])
    for length in (1, 2, 6, 7, 9):
        exported.check(noise(length))


def writing_to_a_copy(x):
    y = x * 2
    z = F.pad(y, (0, 6 - len(y))) if len(y) < 6 else y
    z.add_(1)
    return y


def with_two_flags(x):
    is_long, is_odd = bool(len(x) > 6), bool(len(x) % 2)
    return -x if is_long and is_odd else x


def with_equal_beginnings(x):
    a, b = torch.zeros(1), torch.zeros(1)
    (a if len(x) > 6 else b).add_(1)
    return x + a


UNALIKE = {
    "a write to a copy": writing_to_a_copy,
    "two flags": with_two_flags,
    "equal beginnings": with_equal_beginnings,
    "a number that is equal once": lambda x: x + (7 if len(x) > 6 else len(x)),
    "a step": lambda x: (x[::2] if len(x) > 6 else x) * 2,
    "the sign of zero": lambda x: 1 / (x.abs() * (-0.0 if len(x) > 6 else 0.0)),
    "a padding that is never 0": lambda x: F.pad(x, (0, 3 - len(x) % 3)) if len(x) % 3 else x,
}


@pytest.mark.parametrize("name", UNALIKE)
def test_two_sides_that_only_look_alike(file, name):
    exported = file(UNALIKE[name], noise(4), axes=ROWS)
    for length in (1, 2, 6, 7, 8, 9):
        exported.check(noise(length))


def test_a_far_side_of_a_compound_condition(file):
    exported = file(lambda x: -x if len(x) > 5000 and len(x) % 384 else x, noise(9), axes=ROWS)
    for length in (5001, 384 * 14):
        exported.check(noise(length))


def test_a_condition_on_two_axes_at_once(file):
    def model(x):
        h, w = x.shape
        return x.amax() if (h // 16) * (w // 16) == 729 and h == w else x.amin()

    exported = file(model, noise(32, 48), axes=BOTH)
    for shape in ((433, 433), (433, 432), (144, 1296)):
        exported.check(noise(*shape))


def deep(function):
    return Holding(function, layers=nn.Sequential(*(nn.Linear(2, 2) for _ in range(24))))


def test_the_size_of_a_model_decides_nothing(file):
    def forward(model, x):
        x = x.clamp(-1e3, 1e3) if x.shape[0] == 1 else x
        y = model.layers(x) + x
        return y[:, -50:] * 2 if x.shape[0] == 1 and x.shape[1] > 50 else y

    exported = file(deep(forward), noise(3, 4, 2), axes=BOTH)
    exported.check(noise(1, 4, 2) * 1e7)
    exported.check(noise(1, 60, 2))


def test_tensors_of_one_shape_are_not_taken_for_equal(file):
    def forward(model, xs):
        return model.layers(xs[0]).sum() + (100 if len(xs[0]) > len(xs[1]) else 0) + xs[3].sum()

    exported = file(deep(forward), [noise(3, 2)] * 4, axes=([{0: Dim.DYNAMIC}] * 4,))
    exported.check([noise(5, 2), *[noise(3, 2)] * 3])


def test_a_line_that_branches_in_every_layer_gets_checks(file):
    def model(x):
        for number in (2, 3, 5, 7, 17, 19):
            x = x * 2 if len(x) % number else x + 1
        return x

    exported = file(model, noise(11), axes=ROWS)
    assert not exported.count("If") and "more than 16 branches" in exported.warnings[0]
    exported.check(noise(13))
    exported.error(noise(12))


def test_a_write_through_a_reshape_that_is_a_view_only_at_one(file):
    def model(x):
        y = x * 2
        y.t().reshape(-1).add_(1)
        return y

    exported = file(model, noise(3, 4), axes=BOTH)
    for shape in ((1, 4), (3, 1), (2, 2)):
        exported.check(noise(*shape))


def test_two_sides_in_another_mode_are_not_alike(file):
    def forward(model, x):
        with torch.autocast("cpu", torch.float16, enabled=bool(len(x) > 4)):
            return model.layer(x).float()

    # These products are exact in TF32, which a GPU keeps on for a model with halves.
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[0.5, -2], [3, 0.25]])
    assert file(Holding(forward, layer=layer), noise(3, 2).half().float(), axes=ROWS).count("If")


def test_a_bound_hides_no_size_that_python_reads(file):
    exported = file(lambda x: x[:8].sum() / len(x[:8]), noise(4), axes=({0: Dim("n", max=8)},))
    exported.check(noise(20))


def test_a_branch_between_axes_that_are_broadcast(file):
    def model(x, y):
        return (x + y) * (2 if len(y) * 50 < len(x) else 1)

    exported = file(model, noise(3), noise(3), axes=({0: "n"}, {0: "m"}))
    for n, m in ((60, 1), (9, 1), (1, 4)):
        exported.check(noise(n), noise(m))


def test_two_halves_of_a_doubled_batch_need_no_branch(file):
    def model(x):
        a, b = torch.cat([x, x * 3]).chunk(2)
        return a - b

    exported = file(model, noise(3), axes=ROWS)
    assert (exported.count("If"), exported.checks) == (0, [])
    for length in (0, 1, 4):
        exported.check(noise(length))


def test_an_lstm_whose_example_has_one_sequence(file):
    model = Holding(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(2, 3, batch_first=True))
    exported = file(model, noise(1, 4, 2), axes=BOTH)
    assert (exported.count("If"), exported.checks) == (0, [])
    exported.check(noise(3, 6, 2))
