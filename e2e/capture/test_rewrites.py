"""What depends on a node's neighbours or origin, through `export()` and through the table."""

import pytest
import torch
import torch.nn.functional as F

from e2e.contract import INF, NAN
from e2e.harness import DOORS, expressions, noise

both_doors = pytest.mark.parametrize("door", DOORS)


@both_doors
def test_only_the_margin_loss_itself_passes_over_nan(export, door):
    def function(x, y, weight):
        losses = [F.multi_margin_loss(x, y, p, weight=weight, reduction="none") for p in (1, 2)]
        return *losses, losses[0].clamp(0, 1), (losses[0] * x[:, 0]).clamp(min=0.5)

    x, y = torch.tensor([[0.0, 9, 9], [5, 0, 0], [NAN, 1, 2]]), torch.tensor([0, 0, 1])
    exported = export(function, x, y, torch.tensor([2.0, 1, 1]), door=door)
    exported.check(ulp=4)
    exported.check(x, y, torch.tensor([INF, -INF, 1]), ulp=4)


@both_doors
def test_a_float16_tensor_takes_its_factor_unrounded(export, door):
    calls = ["x * 1e5", "x / 1e-8", "x * y", "x / y", "x[1] * 1e5", "x * (x.shape[0] * 20000)"]
    x = torch.tensor([0, 1e-4, 1, 60000]).half()
    function = expressions(calls, "x y")
    export(function, x, torch.tensor(1e5), door=door, dynamic=True).check(ulp=1)


@pytest.mark.thorough
@both_doors
def test_the_pieces_of_a_dynamic_split(export, door):
    calls = ["x.split(4, 1)", "x.split(x.shape[0] + 1, 1)", "x.chunk(2, 1)"]
    exported = export(expressions(calls), noise(3, 7), door=door, dynamic=True)
    exported.check()
    exported.check(noise(4, 6))


def test_a_factory_has_the_default_dtype(export):
    torch.set_default_dtype(torch.float64)
    try:
        calls = ["torch.ones(3) / 3 + x", "torch.hann_window(3)", "torch.zeros(3) + 0.1"]
        export(expressions(calls), torch.ones(3), door="export").check(ulp=4, scale=1)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_rewritten_program_still_runs_in_eager(export):
    def function(x, y):
        first, second = x.split(3, 1)
        return F.multi_margin_loss(first, y), second.half().sum(0), x.half() * 1e-8

    args = noise(2, 5), torch.tensor([0, 1])
    exported = export(function, *args, door="export", dynamic=True)
    torch.testing.assert_close(exported.program.exported_program.module()(*args), function(*args))


@pytest.mark.parametrize(
    "source",
    [
        "(x.t() * 2).as_strided((2, 2), (1, 2))",
        "x.t().as_strided((3, 2), (2, 1), 1)",
        "(x + 1)[1:, :2].as_strided((2, 3), (3, 1))",
        "(x + 1)[1:].as_strided((2, 2), (1, 2), 2)",
        "(x + 1)[1:].as_strided((2, 2), (1, 2))",
    ],
)
def test_strides_go_over_memory(export, source):
    export(expressions([source]), noise(4, 3), door="export").check()
