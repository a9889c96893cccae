"""Constants with which ONNX Runtime's own optimizer would change an answer."""

import pytest
import torch

from e2e.harness import expressions, noise


class Holding(torch.nn.Module):
    def __init__(self, function, constant):
        super().__init__()
        self.function = function
        self.register_buffer("constant", constant)

    def forward(self, x):
        return self.function(x, self.constant)


@pytest.mark.parametrize("shape", [(), (1, 1)], ids=str)
@pytest.mark.parametrize(
    ("source", "number"),
    [
        *((each, 1e-60) for each in ("x.abs() + c", "c + x.abs()", "x.abs() - c")),
        *((each, 1 + 1e-12) for each in ("x.abs() * c", "c * x.abs()", "x.abs() / c")),
    ],
)
def test_a_double_that_float32_takes_for_an_identity(export, source, number, shape):
    constant = torch.full(shape, number, dtype=torch.float64)
    model = Holding(expressions([f"({source}).abs()"], "x c"), constant)
    export(model, torch.tensor([[0.0, 1]]).double(), door="export").check()


@pytest.mark.parametrize(
    ("source", "size", "dtype"),
    [
        ("(x * 1e-20) @ x", 1e20, torch.float32),
        ("x @ (x / 1e20).T", 1e20, torch.float32),
        ("(1e30 * x) @ x", 1e-30, torch.float32),
        ("(x * 0.1) @ x", 3, torch.float64),
        ("(x @ x) * 0.1", 3, torch.float64),
    ],
)
def test_a_scale_stays_on_its_side_of_a_product(export, source, size, dtype):
    export(expressions([source]), torch.full((2, 2), size, dtype=dtype), door="export").check(ulp=2)


def test_an_ordinary_scale_stays_free_to_fuse(export):
    exported = export(lambda x: (x * 0.1) @ x + 1, noise(2, 2), door="export")
    assert exported.op_types == ["Mul", "MatMul", "Add"]


def test_a_factor_that_would_overflow_the_weights_of_a_convolution(export):
    weight = torch.full((1, 1, 1), 1e30)
    model = Holding(lambda x, w: torch.conv1d(x, w) * 1e20, weight)
    export(model, torch.full((1, 1, 2), 1e-30), door="export").check(ulp=2)
