"""Other sizes are examined without data, and `check` runs none that would end the process."""

import numpy as np
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.capture.files import File
from e2e.capture.models import Holding
from e2e.harness import noise

LENGTH = ({1: "t"},)


def test_kernels_run_only_on_the_example(capsys):
    def forward(model, x):
        if type(x) is torch.Tensor:
            print(x.shape[1])
        model.steps.add_(1)
        x = x + 0 * torch.rand(())
        return x if x.shape[1] == 1 or x.shape[1] < 100 else x[:, :1].expand(-1, 2)

    model, before = Holding(forward, steps=torch.zeros(())), torch.get_rng_state()
    nanfix.export(model, (noise(2, 4),), dynamic_shapes=(LENGTH,), verbose=False)
    assert model.steps == 0 and torch.get_rng_state().equal(before)
    assert capsys.readouterr().out.split() == ["4"]


def test_trying_an_empty_axis_doesnt_end_the_process(provider):
    model = Holding(
        lambda model, *args: model.bags(*args), bags=torch.nn.EmbeddingBag(5, 3, mode="max")
    )
    args, axes = (torch.tensor([0, 1, 2, 4, 3]), torch.tensor([0, 2, 3])), ({0: "n"}, {0: "bags"})
    program = nanfix.export(model, args, dynamic_shapes=(axes,), verbose=False)
    report = nanfix.check(model, args, onnx_model=program)
    assert report.ok
    assert "don't divide the indices into bags" in str(report)
    args = (torch.tensor([4, 1, 2]), torch.tensor([0, 1]))
    (actual,) = harness.load(program.model_proto, provider)(args)
    np.testing.assert_array_equal(actual, model(*args).detach())


@pytest.mark.parametrize(
    ("kind", "example", "other"),
    [("offsets", [0, 1, 3, 5], [0, 2, 7]), ("lengths", [1, 2, 2], [2, 5])],
)
def test_trying_segments_beyond_the_data_doesnt_end_the_process(kind, example, other, provider):
    model = harness.Function(
        lambda x, bounds: torch.segment_reduce(x, "sum", axis=1, unsafe=True, **{kind: bounds})
    )
    args = (noise(4, 5), torch.tensor([example] * 4))
    shapes = harness.dynamic_shapes(args)
    program = nanfix.export(model, args, dynamic_shapes=shapes, verbose=False)
    assert nanfix.check(model, args, dynamic_shapes=shapes, onnx_model=program).ok
    args = (torch.arange(21.0).reshape(3, 7), torch.tensor([other] * 3))
    (actual,) = harness.load(program.model_proto, provider)(args)
    np.testing.assert_array_equal(actual, model(*args))


@pytest.mark.thorough
def test_too_large_to_capture(provider):
    file = File(
        lambda x: x if x.shape[1] < 10**10 else -x, noise(2, 4), axes=LENGTH, provider=provider
    )
    assert ["too large to capture" in each for each in file.warnings] == [True]
    file.check(noise(2, 9))


@pytest.mark.thorough
def test_a_model_without_weights_gets_its_paths(provider):
    def forward(model, x):
        return model.layer(x[-2:] if x.shape[0] > 5 else x)

    real = Holding(forward, layer=torch.nn.Linear(3, 3))
    with torch.device("meta"):
        blank = Holding(forward, layer=torch.nn.Linear(3, 3))
        program = nanfix.export(blank, (torch.ones(4, 3),), dynamic_shapes=(({0: "n"},),))
    program.apply_weights(real.state_dict())
    (actual,) = harness.load(program.model_proto, provider)((noise(7, 3),))
    np.testing.assert_allclose(actual, real(noise(7, 3)).detach(), 1e-5, 1e-6)
