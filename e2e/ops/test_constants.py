"""Epsilons survive the default optimizer, and scalars keep their digits."""

import pytest
import torch

from e2e.contract import FLOATS
from e2e.harness import expressions
from e2e.old_torch import exportable

X = [0.0, 1e-9, 0.5, 1.0, -3.0]
LITERALS = [
    *("x + 1e-8", "1e-9 + x", "x - 1e-9", "1e-9 - x", "x * 0.999995", "(1 + 1e-6) * x"),
    *("x / (1 - 1e-6)", "x.add(1e-3, alpha=1e-6)", "x.subtract(1e-9)"),
    *("x.multiply(0.999999)", "x.divide(0.999999)", "x.true_divide(1.000001)", "x[0] + 1e-12"),
    *("x.clone().add_(1e-9)", "x.clone().mul_(0.999999)", "aten.add.Scalar(x, 1e-9)"),
    *("aten.mul.Scalar(x, 0.999999)", "aten.div.Scalar(x, 0.999999)", "aten.sub.Scalar(x, 1e-9)"),
    *("x + torch.tensor(1e-9)", "x + x.new_full((), 1e-9)", "x + torch.full_like(x[0], 1e-9)"),
    *("x.long() + 1e-9", "x.long() * 0.999999", "x * -0.999999", "x + 1e-300", "x * (1 + 1e-12)"),
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_literals(export, dtype):
    x = torch.tensor(X, dtype=dtype)
    export(expressions(exportable(LITERALS, (x,))), x).check(ulp=1)


def test_alpha_near_one(export):
    export(lambda x: torch.zeros(5).sub(x, alpha=0.999995), torch.tensor(X)).check()


class Held(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("eps", torch.tensor(1e-9, dtype=dtype))
        self.register_buffer("minus_one", torch.tensor(-0.999999, dtype=dtype), persistent=False)
        self.decay = torch.nn.Parameter(torch.tensor(0.999999, dtype=dtype))
        self.plain = torch.tensor(1e-10, dtype=dtype)

    def forward(self, x):
        return (
            *(x + self.eps, self.eps + x, x - self.eps, x + self.plain, x[0] + self.eps),
            *(x * self.decay, self.decay * x, x / self.decay, x * self.minus_one),
            *(x + 2 * self.eps, x * (1 - 1000 * self.eps), x + self.eps.to(x.dtype)),
        )


@pytest.mark.parametrize("held", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_buffers_and_parameters(export, dtype, held):
    export(Held(held), torch.tensor(X, dtype=dtype)).check()


def test_inside_a_branch(export):
    def function(x):
        return torch.cond(x.sum() < 0, lambda x: x + 1e-9, lambda x: x * 0.999999, (x,))

    exported = export(function, torch.tensor(X))
    exported.check()
    exported.check(-torch.tensor(X))


def test_float64_scalars(export):
    sources = [
        *("x * 0.1", "x / 0.1", "0.1 - x", "x.add(x, alpha=0.1)", "x > 0.1", "x == 0.1"),
        *("x.clamp(min=1e-300)", "torch.full_like(x, 0.1)", "x.new_full((2,), 0.1)", "x ** 0.1"),
        *("torch.full((2,), 0.1, dtype=x.dtype)", "x.masked_fill(x > 0, 0.1)", "0.1 ** x"),
        *("torch.where(x > 0, x, 0.1)", "torch.where(x > 0, 0.1, x)", "x.clone().fill_(0.1)"),
        *("F.pad(x, (1, 1), value=0.1)", "x * 1e300", "x + 16777217", "x * x.shape[0] * 0.1"),
    ]
    export(expressions(sources), torch.tensor([0, 0.1, 3], dtype=torch.float64)).check(ulp=1)


def test_float16_factors_outside_its_range(export):
    sources = ["x * 1e5", "x / 1e5", "x * 1e-8", "x / 1e-8", "x * torch.tensor(1e5)"]
    export(expressions(sources), torch.tensor([0, 1e-4, 1, 60000]).half()).check(ulp=1)


def test_negative_zero_is_not_taken_for_zero(export):
    function = expressions(["1 / (x * 0.0)", "1 / (x * -0.0)", "1 / torch.full_like(x, -0.0)"])
    export(function, torch.tensor([1.0, -1.0])).check()


def test_ordinary_nodes_stay(export):
    def function(x, y):
        return ((x + 1.5) * 2.0 - y) / 3.0 + x * y.sum()

    args = (torch.ones(3), torch.ones(3))
    assert export(function, *args).op_types == export(function, *args, door="stock").op_types


def test_a_buffer_keeps_its_plain_node(export):
    exported = export(Held(torch.float32), torch.tensor(X))
    assert "Sum" not in exported.op_types
    assert "Neg" not in exported.op_types
