"""Functions that are given a tensor where torch wants a number, and writes through masks."""

import pytest
import torch
import torch.nn.functional as F

from e2e.capture.models import Holding
from e2e.contract import INF, NAN
from e2e.harness import expressions, noise

T, thorough = torch.tensor, pytest.mark.thorough


def test_tensors_as_numbers(file):
    calls = [
        *("F.one_hot(i, n)", "F.one_hot(i)", "F.one_hot(i, n[None][0] * 0 - 1)", "x[::n]"),
        *("torch.linspace(x[0, 0], 3, n)", "torch.linspace(0, 1, n - 2, dtype=torch.float64)"),
        *("torch.arange(n, out=torch.tensor([1]))", "torch.arange(0.5, n * 1.0, 0.75)"),
        *("x.narrow(1, n - 5, 2)", "x.narrow(0, i[0], n)", "torch.as_tensor(x[0, 0].item())"),
    ]
    exported = file(expressions(calls, "x i n"), noise(8, 6), T([0, 2]), T(3))
    exported.check(noise(8, 6), T([1, 4]), T(5))
    assert not exported.checks


@thorough
def test_out_stands_for_the_result(file):
    def function(n):
        out = torch.zeros(1)
        torch.arange(n, out=out)
        return out + 1, out

    file(function, T(3)).check(T(5))


def written(x, *index, value=0.0):
    x = x.clone()
    x[index] = value
    return x


def through_masks(x, mask):
    every = slice(None)
    return (
        *(written(x, every, mask), written(x, every, mask, mask), written(x, ..., mask, every)),
        *(written(x, slice(1, 3), mask, every, 0), written(x, every, mask[:, None] & mask)),
        *(written(x, T([1]), mask), written(x, every, mask, value=x[:, mask] * 2)),
        written(x > 0, every, mask, value=True),
        x.index_put((T([0]), mask), T(1.0), accumulate=True),
    )


def test_writing_through_masks(file):
    mask = T([True, False, True, False])
    exported = file(through_masks, noise(3, 4, 4, 2), mask)
    for other in (mask & False, mask | True, T([False, True, False, False])):
        exported.check(noise(3, 4, 4, 2) * INF, other)


@thorough
def test_statistics_and_padding_on_dynamic_shapes(file):
    calls = [
        *("x.cov()", "x.corrcoef()", "x[0].cov(correction=0)", "torch.combinations(x[0], 3, True)"),
        *("x.cov(fweights=(x[0] > 0) + 1, aweights=x[1].abs())", "F.cosine_similarity(x, y)"),
        *("F.pad(x[None], (-1, 2), 'circular')", "x.take_along_dim(y.argsort(1), 1)"),
    ]
    axes = ({0: "rows", 1: "columns"}, {0: "one", 1: "columns"})
    exported = file(expressions(calls, "x y"), noise(3, 5), noise(1, 5), axes=axes)
    exported.check(noise(4, 7), noise(1, 7))


@thorough
def test_axes_stay_dynamic(file):
    calls = [
        "torch.conv_tbc(x.mT.contiguous(), torch.ones(2, 2, 3), torch.ones(3), 1)",
        "torch._convolution(x, torch.ones(3, 2, 2), None, [1], [1], [1], False, [0], 1, False, "
        "False, True, True)",
        "torch.fake_quantize_per_tensor_affine(x, 0.125, 3, -8, 7)",
    ]
    exported = file(expressions(calls), noise(3, 2, 5), axes=({0: "n", 2: "t"},))
    exported.check(noise(4, 2, 7))
    assert not exported.checks and not exported.count("If")


@pytest.mark.parametrize("is_flat", [False, pytest.param(True, marks=thorough)])
def test_ctc_loss(file, is_flat):
    def losses(x, targets, steps, counts):
        how = [("mean", False), ("none", False), ("sum", True)]
        return [F.ctc_loss(x.log_softmax(-1), targets, steps, counts, 0, *each) for each in how]

    def inputs(x, steps, counts):
        targets = T([[1, 1, 2], [3, 2, 1]])
        if is_flat:
            targets = torch.cat([row[:n] for row, n in zip(targets, counts, strict=True)])
        return x, targets, T(steps), T(counts)

    axes = ({0: "steps"}, {0: "labels"} if is_flat else {}, {}, {})
    exported = file(losses, *inputs(noise(6, 2, 4), [6, 4], [3, 2]), axes=axes)
    # The first is too short for its repeated label.
    exported.check(*inputs(noise(9, 2, 4), [3, 9], [3, 0]))
    exported.check(*inputs(written(noise(5, 2, 4), 2, 0, value=NAN), [5, 1], [1, 1]))


@thorough
def test_a_transformer_that_looks_at_its_mask(file):
    net = torch.nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    model = Holding(lambda m, x, y, mask: m.net(x, y, tgt_mask=mask), net=net)
    exported = file(model, noise(2, 3, 8), noise(2, 4, 8), net.generate_square_subsequent_mask(4))
    exported.check(noise(2, 3, 8), noise(2, 4, 8), noise(4, 4))
