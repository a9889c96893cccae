"""Arguments as people write them."""

import numpy as np
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.harness import noise


class Stepping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.LSTM(4, 3)
        self.eval()

    def forward(self, x, state, flag=False, **more):
        return self.layer(x * more.get("gain", 1), state)


def shapes(program):
    return {each.name: [str(size) for size in each.shape] for each in program.model.graph.inputs}


@pytest.mark.thorough
def test_dynamic_axes_beside_nested_inputs(file):
    def inputs(steps, batch):
        return noise(steps, batch, 4), (noise(1, batch, 3), noise(1, batch, 3, seed=1))

    axes = {
        "c": {1: "b"},
        "x": {0: "t", 1: "b", 2: "features"},
        "h": {1: "b"},
        "y": [0],
        "typo": [0],
    }
    exported = file(
        Stepping(),
        *inputs(5, 2),
        input_names=["x", "h", "c"],
        output_names=["y"],
        dynamic_axes=axes,
    )
    exported.check(*inputs(3, 7))
    assert shapes(exported.program) == {
        "x": ["t", "b", "4"],
        "h": ["1", "b", "3"],
        "c": ["1", "b", "3"],
    }
    fixed, unknown = (each for each in exported.warnings if "_flat_weights" not in each)
    assert "features came out fixed" in fixed
    assert "names 'typo', which matches no input or output" in unknown


@pytest.mark.thorough
def test_a_flag_a_static_tuple_and_a_keyword_without_a_parameter():
    args = noise(5, 2, 4), (noise(1, 2, 3), noise(1, 2, 3, seed=1))
    axes = {"x": {0: "t"}, "state": (None, None), "gain": {0: "t"}, "flag": None}
    keywords = {"gain": noise(5, 1, 1), "flag": True}
    program = nanfix.export(Stepping(), args, kwargs=keywords, dynamic_shapes=axes, verbose=False)
    assert [each[0] for each in shapes(program).values()] == ["t", "1", "1", "t"]


def test_an_axis_that_a_tensor_lacks():
    with pytest.raises(ValueError, match="axis 2 for 'input', of rank 2"):
        nanfix.export(torch.nn.ReLU().eval(), (noise(2, 3),), dynamic_axes={"input": [2]})


def test_numbers_among_the_outputs(provider):
    model = harness.Function(lambda x: (3, x + 1, None, 2.5, {"done": True}))
    program = nanfix.export(model, (torch.ones(1),), verbose=False)
    outputs = harness.load(program.model_proto, provider)((torch.ones(1),))
    expected = np.int64(3), np.float32([2]), np.float32(2.5), np.True_
    for actual, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_dynamic_shapes_may_go_by_the_input_names():
    model, args = harness.Function(lambda x, y: x.sum() + y), (torch.ones(2, 3), torch.ones(4))
    names = {
        "input_names": ["rows", "other"],
        "dynamic_shapes": {"rows": ["n", None], "other": None},
    }
    program = nanfix.export(model, args, verbose=False, **names)
    assert [str(each.shape) for each in program.model.graph.inputs] == ["[n,3]", "[4]"]
