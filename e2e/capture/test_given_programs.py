"""An ExportedProgram has one path, so its file raises where the conditions on sizes fail."""

import io

import pytest
import torch
from torch.export import Dim

from e2e.capture.files import File, inputs, lengths, rows
from e2e.capture.models import last_64, pairs_of_columns, scaled_sum
from e2e.harness import Function

thorough = pytest.mark.thorough


def captured(model, shapes, axes, how):
    options = {
        "strict": how == "strict",
        "prefer_deferred_runtime_asserts_over_guards": how == "deferred",
    }
    program = torch.export.export(
        Function(model), inputs(shapes), dynamic_shapes=(axes,), **options
    )
    if how == "saved":
        torch.export.save(program, stream := io.BytesIO())
        stream.seek(0)
        return torch.export.load(stream)
    return program


@pytest.mark.parametrize(
    "how",
    ["plain", *(pytest.param(each, marks=thorough) for each in ("strict", "deferred", "saved"))],
)
@pytest.mark.parametrize(
    ("model", "axes", "shapes"),
    [
        (last_64, ({1: Dim.AUTO},), lengths(16, 64, 1, 65)),
        pytest.param(pairs_of_columns, ({1: Dim.AUTO},), lengths(6, 8, 7), marks=thorough),
        pytest.param(
            scaled_sum, ({0: Dim.AUTO},) * 2, rows((3, 3), (5, 5), (3, 1)), marks=thorough
        ),
    ],
)
def test_an_exported_program_raises_beyond_its_conditions(provider, model, axes, shapes, how):
    file = File(
        model, *inputs(shapes[0]), provider=provider, program=captured(model, shapes[0], axes, how)
    )
    assert len(file.warnings) == 1
    for each in shapes[:-1]:
        file.check(*inputs(each))
    file.error(*inputs(shapes[-1]))


@thorough
@pytest.mark.parametrize("how", ["plain", "strict", "deferred"])
def test_an_exported_program_gets_no_check_for_what_a_dim_says(provider, how):
    def model(x, y):
        return x + y if x.shape[0] <= 64 else x

    program = captured(model, rows((3, 3))[0], ({0: Dim("n", max=64)},) * 2, how)
    file = File(model, *inputs(rows((3, 3))[0]), provider=provider, program=program)
    assert (file.count("GatherElements"), file.warnings) == (0, [])
    file.check(*inputs(rows((1, 1))[0]))
