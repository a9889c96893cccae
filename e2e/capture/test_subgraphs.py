"""The bodies of `cond` and the loops, which torch traces, translates and inlines apart."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan, while_loop

from e2e.harness import noise

BODIES = {
    # These have a short form, or one that a later pass chooses.
    "log1p": lambda x: (x.abs() + 1).log1p(),
    "a count": lambda x: (x > 0).sum() * x,
    "attention": lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1).contiguous(),
    # The operators of these have changed since opset 18.
    "rfft": lambda x: x + torch.fft.rfft(x).real.sum(),
    "grid_sample": lambda x: F.grid_sample(x, x.new_full((1, 4, 4, 2), 0.3), align_corners=False),
    # torch's decomposition of this is wrong.
    "weight_norm": lambda x: x + torch._weight_norm(x[0, 0, 0], x[0, 1, 0]),
}


def in_a_cond(body, x):
    return torch.cond(x.abs().sum() > 0, body, torch.neg, (x,))


def in_a_loop(body, x):
    return while_loop(lambda i, _: i < 1, lambda i, x: (i + 1, body(x)), (torch.tensor(0), x))[1]


def in_a_scan(body, x):
    return scan(lambda x, step: (body(x), step * 2), x, torch.ones(1, 1))[0]


@pytest.mark.parametrize("around", [in_a_cond, in_a_loop, in_a_scan])
@pytest.mark.parametrize("name", BODIES)
def test_a_body_computes_on_its_own_operands(file, name, around):
    def function(x, y):
        return BODIES[name](x), around(BODIES[name], y)

    x, y = (noise(1, 2, 4, 4, seed=seed) for seed in (0, 1))
    file(function, x, y).check(y, x)


@pytest.mark.parametrize(
    "size",
    [
        lambda x: x.numel(),
        lambda x: x.repeat(2, 1, 1).numel(),
        lambda x: torch.cat([x[0, 0], x[0, :, 0], x[:, 0, 0]]).numel(),
    ],
)
@pytest.mark.parametrize("around", [in_a_cond, in_a_loop])
def test_the_number_of_elements_in_a_body(export, size, around):
    def function(x):
        return around(lambda x: x * size(x), x)

    export(function, noise(2, 4, 6), door="export", dynamic=True).check(noise(3, 5, 7))
