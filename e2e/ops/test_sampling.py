"""Random operators, whose draws must have eager's mean and spread."""

import numpy as np
import pytest
import torch

from e2e import contract
from e2e.harness import DOORS, expressions

HEADS = "x.view(-1, 1, 4, 1)"
CALLS = {
    "bernoulli": [
        *(f"x.to(torch.{name}).bernoulli()" for name in ("float16", "float32", "float64")),
        "x.bernoulli() * x.bernoulli()",
    ],
    "normal": [
        *("torch.normal(x, 2.0)", "torch.normal(2.0, x * 3)"),
        "torch.normal(x.double(), x.double())",
        *("torch.normal(x[0], x).diff(dim=0)[::2]", "torch.normal(2.0, 3.0, x.shape)"),
        *("x.double().normal_(2, 3)", "torch.normal(x.half(), 2.0)", "x.sum().normal_(3, 0)"),
    ],
    "randint": [
        *("torch.randint(-3, 4, x.shape)", "torch.randint_like(x.half(), 3)"),
        *("torch.randint(2, x.shape, dtype=torch.bool)", "torch.randint(x.shape[0], x.shape)"),
        *("torch.randint(2**40, x.shape)", "torch.randint(2**40, x.shape) % 4"),
        *("torch.randint(2**30, 2**30 + 4, x.shape) - 2**30", "torch.randint(5, 6, ())"),
        *(f"torch.randint(-2**63, 2**63 - 1, x.shape){then}" for then in ("", " % 4")),
    ],
    "dropout": [
        *(f"F.dropout(x.exp().to(torch.{name}), 0.25) * 3" for name in ("half", "float", "double")),
        *(f"torch.native_dropout(x.exp(), 0.2, True)[{output}] * 3" for output in (0, 1)),
        *("F.dropout(x.exp(), 0.5) - F.dropout(x.exp(), 0.5)", "F.dropout(x.sum(), 1.0)"),
        "F.dropout(x.sum(), 0.5).clamp(max=0)",
    ],
    "attention": [
        f"F.scaled_dot_product_attention({HEADS}, {HEADS}, {HEADS}, dropout_p={p})[:, 0, 0]"
        for p in (0.5, 1.0)
    ],
}


@pytest.mark.thorough
@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("family", CALLS)
def test_the_distribution_is_that_of_eager(export, family, door):
    x = torch.tensor([0.1, 0.2, 0.05, 0.4]).repeat(400, 50)
    function = expressions(CALLS[family])
    exported = export(function, x, door=door, dynamic_shapes=(({0: "rows"},),))
    pairs = zip(exported.run(), contract.arrays(function(x)), strict=True)
    for call, (actual, expected) in zip(CALLS[family], pairs, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), call
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        # Ten standard errors of a mean.
        room = 10 * expected.std() / expected.size**0.5
        assert abs(actual.mean() - expected.mean()) <= room, call
        assert abs(actual.std() - expected.std()) <= room, call
