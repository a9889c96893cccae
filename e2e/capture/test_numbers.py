"""Arithmetic on sizes and on values in Python, and loops over them, as detectors have them."""

import math

import pytest
import torch
import torch.nn.functional as F

from e2e.harness import noise

IMAGE, ROWS = ({1: "h", 2: "w"},), ({0: "n"},)


def on_a_canvas(x):
    scale = min(24 / min(x.shape[1:]), 40 / max(x.shape[1:]))
    y = F.interpolate(x[None], scale_factor=scale, recompute_scale_factor=True)[0]
    canvas = y.new_zeros(1, 1, *(int(math.ceil(float(n) / 8.0) * 8.0) for n in y.shape[1:]))
    canvas[0, :, : y.shape[1], : y.shape[2]].copy_(y)
    return canvas


def test_an_image_that_is_scaled_and_padded_is_one_graph(file):
    exported = file(on_a_canvas, torch.ones(1, 24, 32), axes=IMAGE)
    for size in ((150, 100), (203, 131), (9, 77), (64, 64)):
        exported.check(torch.ones(1, *size))
    assert not exported.count("If") and not exported.warnings


def converting(x):
    rows, columns = map(int, x.shape)
    kept = x[: max(1, int(rows * 0.7), columns - 9)].to(float)
    return kept / float(len(x)) + isinstance(3, int) + int("11", 2) + int.from_bytes(b"\2", "big")


def test_conversions_leave_a_size_open_and_stay_types(file):
    code = converting.__code__
    exported = file(converting, noise(4, 3), axes=({0: "n", 1: "m"},))
    for shape in ((1, 1), (50, 2), (7, 15)):
        exported.check(noise(*shape))
    assert not exported.warnings and converting.__code__ is code


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * {3: 5}.get(int(x.shape[0]), 1),
        lambda x: x * (1 + isinstance(int(x.shape[0]), int)),
    ],
    ids=["fails", "differs"],
)
def test_code_that_needs_the_plain_number_gets_it(file, function):
    exported = file(function, noise(3), axes=({0: torch.export.Dim("n", min=2, max=4)},))
    exported.check(noise(4))


def pooled(x, batch):
    if x.isnan().any():
        x = x.nan_to_num()
    count = int(batch.max()) + 1
    return x.new_zeros(count, 2).index_add(0, batch, x) / float(x.abs().max())


def test_a_number_from_values_beside_a_branch_that_dynamo_stops_at(file):
    exported = file(pooled, noise(4, 2), torch.tensor([0, 0, 1, 1]), axes=ROWS * 2)
    exported.check(noise(5, 2), torch.tensor([0, 1, 1, 2, 6]))
    assert not exported.warnings


def best_of_each_class(scores):
    found = []
    for label in range(scores.shape[1]):
        column = scores[:, label][scores[:, label] > 0.5]
        best = column.topk(min(3, len(column)))[0]
        found.append(torch.stack([best, torch.full_like(best, label)], 1))
    return torch.cat(found)[:7]


def test_a_loop_over_classes_with_lengths_that_follow_from_values(file):
    exported = file(best_of_each_class, noise(9, 4), axes=ROWS)
    for scores in (noise(40, 4), noise(2, 4), -noise(5, 4).abs()):
        exported.check(scores)
    assert not exported.count("If")


@pytest.mark.parametrize(
    "each",
    [iter, pytest.param(lambda x: x.tolist(), marks=pytest.mark.thorough)],
    ids=["tensors", "numbers"],
)
def test_unique_as_the_range_of_a_loop(file, each):
    def centred(x, labels):
        y = x.clone()
        for label in each(labels.unique()):
            y = torch.where(labels == label, y - x[labels == label].mean(), y)
        return y

    exported = file(centred, noise(4), torch.tensor([7, 2, 7, 2]), axes=ROWS * 2)
    for count in (1, 3, 12):
        exported.check(noise(30), torch.arange(30) % count * 3)
    assert "test_numbers.py" in exported.error(noise(30), torch.arange(30))


def test_rows_that_are_only_joined_again_keep_their_number_open(file):
    def joined(x):
        images = list(x * 2)
        return torch.cat(images), torch.cat(images, dim=-1), torch.stack(images, 1)

    exported = file(joined, noise(2, 3, 4), axes=ROWS)
    for count in (1, 30):
        exported.check(noise(count, 3, 4))
    assert not exported.warnings


@pytest.mark.parametrize(
    "use",
    [len, list.pop, lambda rows: rows.pop(), lambda rows: sum([0] + rows)],  # noqa: RUF005
)
def test_rows_that_python_looks_at_have_a_branch_for_each_number(file, use):
    def used(x):
        rows = list(x)
        return use(rows) + torch.stack(rows)

    exported = file(used, noise(3, 2), axes=({0: torch.export.Dim("n", min=2, max=4)},))
    exported.check(noise(4, 2))


@pytest.mark.parametrize("number", [lambda n: float(n), lambda n: math.sqrt(n)])
def test_a_number_that_becomes_an_attribute_has_a_branch_for_each_size(file, number):
    def leaky(x):
        return F.leaky_relu(x, 1 / number(x.shape[0]))

    exported = file(leaky, noise(3, 2), axes=({0: torch.export.Dim("n", min=2, max=4)},))
    for rows in (2, 3, 4):
        exported.check(-noise(rows, 2).abs())


def test_equal_at_dynamic_sizes(export):
    x = noise(5, 5)
    exported = export(lambda a, b: a + torch.equal(a, b), x, x.clone(), door="export", dynamic=True)
    for a, b in [(x, x), (x, x + 1), (x[:3], x[:3]), (x[:3], x), (x, x[:, :1]), (x[:0], x[:0])]:
        exported.check(a.clone(), b.clone())


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("function", [torch.cov, torch.corrcoef])
def test_the_covariance_of_one_variable_is_a_scalar(export, function, rows):
    exported = export(function, noise(rows, 4), door="export", dynamic=True)
    for count in (1, 2, 3):
        exported.check(noise(count, 5), ulp=16, scale=1)
