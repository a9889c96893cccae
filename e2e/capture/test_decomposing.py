"""A program that is decomposed piece by piece computes what the whole does."""

import pytest
import torch
from torch import nn

import onnxscript_nanfix as nanfix
from e2e.harness import Function, noise


def through_views(x):
    y = x * 2
    before, rows, column = y + 0, y[1:], y.T[0]
    rows.add_(1)
    between = column.clone()
    column.mul_(3)
    y.flatten()[::2] = 7
    return before, between, rows, column, y


def overlapping(x):
    a, b = x.clone(), x.sin()
    first, second = a.chunk(2, 1)
    b[:, :2] += first
    second.copy_(b[:, 1:3])
    b.unsqueeze(0).relu_()
    return a, b, first


def repeated(x):
    """The same call on the same shapes, but for the sign of a zero or which operands are one."""
    y = x.cos()
    zeros = [1 / torch.full_like(x, 1).fill_(zero) for zero in (0.0, -0.0)]
    return *zeros, x.clone().sub_(x), x.clone().sub_(y), torch.hypot(y, y), y.contiguous()


def selecting(x):
    first, second = torch.where(x[:, 0] > 0)[0], torch.where(x[:, 1] > 0)[0]
    return x[first].clone().add_(1), x.new_zeros(second.shape[0])


@pytest.mark.parametrize("function", [through_views, overlapping, repeated, selecting])
def test_writes_views_and_repeats(file, function, monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    file(function, noise(3, 4), axes=({0: "n"},)).check(noise(8, 4, seed=1))


def test_statistics_that_no_schema_says_are_written():
    model = nn.BatchNorm1d(4).train()
    with pytest.warns(UserWarning, match="training mode"):
        program = nanfix.export(model, (noise(3, 4),), verbose=False)
    written = program.exported_program.graph_signature.buffers_to_mutate.values()
    assert {"running_mean", "running_var"} <= set(written)


@pytest.mark.parametrize(("verbose", "is_shown"), [(None, True), (False, False)])
def test_a_long_export_shows_its_branch(monkeypatch, capsys, verbose, is_shown):
    monkeypatch.setattr("onnxscript_nanfix.exporting.progress.PATIENCE", 0)
    model = Function(lambda x: x.sum() if x.shape[0] > 4 else x.mean())
    nanfix.export(model, (noise(3),), dynamic_shapes=(({0: "n"},),), verbose=verbose)
    said = capsys.readouterr().out
    assert ("Capturing branch 2, for n > 4, at test_decomposing.py" in said) == is_shown
    assert bool(said) == is_shown
