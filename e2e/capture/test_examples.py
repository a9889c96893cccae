"""The file holds for other inputs, whatever the example's tensors share."""

import pytest
import torch
from torch import nn

from e2e.capture.models import Holding
from e2e.harness import noise


def test_one_tensor_for_two_inputs(file):
    model = Holding(lambda m, x, h, c: m.lstm(x, (h, c)), lstm=nn.LSTM(2, 3))
    start = torch.zeros(1, 1, 3)
    file(model, noise(4, 1, 2), start, start).check(
        noise(4, 1, 2), noise(1, 1, 3), noise(1, 1, 3, seed=1)
    )


@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter])
def test_a_weight_as_the_example(file, kind):
    model = Holding(lambda m, x: x - 3 * m.anchor, anchor=kind(noise(4)))
    file(model, model.anchor.data if kind is torch.clone else model.anchor).check(noise(4, seed=1))


def test_a_collection_of_shapes_still_finds_its_tensors(file):
    x, shapes = noise(3), torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim.DYNAMIC}
    file(nn.ReLU().eval(), x, dynamic_shapes=shapes).check(noise(5))
