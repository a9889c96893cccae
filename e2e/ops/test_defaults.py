"""Arguments that the stock translation ignores, or gives another default than torch does."""

import pytest
import torch
from torch import nn

from e2e.contract import FLOATS, INF, NAN
from e2e.harness import DOORS, Function, expressions, noise

QD = torch.ops.quantized_decomposed
both_doors = pytest.mark.parametrize("door", DOORS)


@both_doors
def test_cross_takes_the_first_axis_of_length_3(export, door):
    shapes = (({0: "batch"}, {0: "batch"}),)
    x, y = (noise(5, 3, 3, seed=seed).mul(9).round() for seed in (1, 2))
    exported = export(torch.cross, x, y, door=door, dynamic_shapes=shapes)
    for batch in (5, 3, 2, 1):
        exported.check(x[:batch], y[:batch])


def test_windows_of_any_length(export):
    calls = [
        f"torch.{name}_window({n})" for name in ("hann", "hamming", "blackman") for n in (1, 8)
    ]
    export(expressions([f"x * {call}" for call in calls]), torch.ones(1)).check(ulp=2, scale=1)


def test_multinomial_draws_in_proportion_and_without_replacement(export):
    weights = torch.tensor([6.0, 3, 0, 1]).repeat(20_000, 1)
    drawn = torch.tensor(export(lambda x: x.multinomial(3), weights).run()[0])
    assert (drawn.sort().values == torch.tensor([0, 1, 3])).all()
    shares = drawn[:, 0].bincount() / len(drawn)
    # Nine standard deviations.
    torch.testing.assert_close(shares, torch.tensor([0.6, 0.3, 0, 0.1]), rtol=0, atol=0.03)


def rounded(x, scale, low=-128, high=127, dtype=torch.int8, zero=0):
    how = (scale, zero, low, high, dtype)
    return QD.dequantize_per_tensor(QD.quantize_per_tensor(x, *how), *how)


@both_doors
def test_quantize_keeps_to_its_range(export, door):
    def function(x):
        return (
            rounded(x, 0.02, 0, 127, torch.uint8, zero=9),
            rounded(x.half(), 0.03125, -127, 127),
            rounded(x, 0.25, -8, 7),
            rounded(x, 0.0078125, -200, 200, torch.int16, zero=5),
            rounded(x, 0.0078125, -300, 300, torch.int32),
        )

    export(function, noise(4, 6) * 4, door=door).check(ulp=1)


@pytest.mark.parametrize("between", ["y", "y.T.T", "y.relu()", "y.reshape(-1)"])
def test_two_roundings_stay_two(export, between):
    def function(x):
        return rounded(eval(between, {"y": rounded(x + 1, 0.5)}), 0.03125) + 1

    export(function, noise(4, 6), door="export").check()


def test_quantize_and_dequantize_stay_side_by_side(export):
    exported = export(lambda x: rounded(rounded(x, 0.5).T, 0.5), noise(4, 6), door="export")
    pair = ["QuantizeLinear", "DequantizeLinear"]
    assert exported.op_types == [*pair, "Transpose", *pair]


@both_doors
def test_a_float16_input_to_a_float32_norm(export, door):
    norms = [
        nn.LayerNorm(5),
        nn.GroupNorm(2, 4),
        nn.BatchNorm1d(4),
        nn.InstanceNorm1d(4, affine=True),
    ]
    model = Function(lambda x: [norm(x) for norm in norms])
    model.norms = nn.ModuleList(norms).eval()
    for parameter in model.parameters():
        parameter.data = noise(*parameter.shape)
    export(model, noise(3, 4, 5).half(), door=door).check(ulp=1, scale=1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_histc_at_its_edges(export, dtype):
    edges = torch.linspace(-1, 1, 101, dtype=torch.float64).to(dtype)
    x = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)])
    calls = ["y.histc(100, -1, 1)", "y.histc(33, 0.1, 0.7)", "x.histc(20)", "(x * 0).histc(3)"]
    y = torch.cat([x, x.new_tensor([NAN, INF, -INF])])
    export(expressions(calls, "x y"), x, y).check()


def test_histc_holds_nothing_for_each_pair_of_a_bin_and_an_element(export):
    # That would be 400 GB.
    export(lambda x: x.histc(100_000, -4, 4), noise(1_000_000), door="export").check()
