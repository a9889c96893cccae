"""Arithmetic on sizes, and shapes that depend on sizes, at many lengths."""

import math

import pytest
import torch
import torch.nn.functional as F

from e2e.harness import expressions, noise

FREE = torch.export.Dim.DYNAMIC
ARITHMETIC = """-(-n // 4); (n - 9) // 2; 20 // (-n); (3 - n) % 4; n % -3; n ** 3; abs(n - 7); +n
max(n, 5) - min(n, 3); n / 3; (n / 3) ** 0.5; (n / 3) // 0.25; (n / 7) % -0.3; math.floor(n * 1.3)
math.ceil(n / 10 * 3); round(n / 2); round(n / 7, 2); torch.sym_int(n * -0.7); n << 2
(n - 9) >> 1; n & 6; n | 3; torch.sym_sqrt(n); torch.sym_sum([n, n, 1]); 2.5 * n - n
math.trunc(n / -4)
torch.sym_ite(n > 5, n, -n); torch.sym_ite((n >= 4) & (n != 6) | (n == 2), n, 0 * n + 1)"""


@pytest.mark.thorough
@pytest.mark.parametrize("door", ["table", "export"])
def test_arithmetic_on_sizes(export, door):
    sources = [each.strip() for line in ARITHMETIC.splitlines() for each in line.split(";")]

    def function(x):
        scope = {"n": x.shape[0], "math": math, "torch": torch}
        return {each: x.new_full((), eval(each, scope)) for each in sources}

    exported = export(function, torch.ones(6).double(), door=door, dynamic_shapes=(({0: FREE},),))
    for length in (1, 2, 3, 5, 7, 10, 13, 90):
        exported.check(torch.ones(length).double(), ulp=1)


def test_padding_to_a_multiple(export):
    def function(x):
        return F.pad(x, (0, -(-x.shape[1] // 4) * 4 - x.shape[1]))

    exported = export(function, noise(2, 6), door="export", dynamic_shapes=(({1: FREE},),))
    for length in range(1, 10):
        exported.check(noise(2, length))


def pools():
    for stride, padding in ((2, 0), (2, 1), (3, 1)):
        how = f"3, {stride}, {padding}, ceil_mode=True"
        yield from (f"F.{pool}_pool2d(x, {how})" for pool in ("max", "avg"))
        yield f"F.avg_pool2d(x, {how}, count_include_pad=False)"
    yield from (f"F.{pool}_pool2d(x, 2, 2, 1, ceil_mode=True)" for pool in ("max", "avg"))
    yield from ("F.max_pool2d(x, 2, 4, 1, 2, ceil_mode=True)", "F.avg_pool2d(x[0], 3, 2, 1, True)")
    yield from ("F.max_pool1d(x[0], 2)", "F.max_pool1d(x[0, 0], 2, 3, 1, ceil_mode=True)")


RESIZING = {
    "splits": ["x.chunk(2, 2)", "x.split((x.shape[3] + 1) // 2, 3)", "x.squeeze(2)"],
    "nearest": [
        f"F.interpolate(x, {how}, mode='{mode}')"
        for mode in ("nearest", "nearest-exact")
        for how in ("size=(46, 82)", "scale_factor=1.3", "scale_factor=3.0", "scale_factor=0.7")
    ],
    "smooth": [
        f"F.interpolate(x, {how}, mode='{mode}', align_corners={corners})"
        for mode in ("bilinear", "bicubic")
        for how in ("size=(7, 1)", "scale_factor=1.3", "scale_factor=2.0")
        for corners in (False, True)
    ],
    "pools": list(pools()),
}


@pytest.mark.thorough
@pytest.mark.parametrize("family", RESIZING)
def test_shapes_that_depend_on_sizes(export, family):
    shapes = (({2: FREE, 3: FREE},),)
    exported = export(
        expressions(RESIZING[family]), noise(1, 2, 10, 10), door="export", dynamic_shapes=shapes
    )
    for size in ((10, 10), (14, 4), (5, 90), (26, 22), (3, 3), (7, 9)):
        # Eager and the runtime both round a sample's position to float32.
        exported.check(noise(1, 2, *size), ulp=16, scale=max(size) if family == "smooth" else 1)


def with_sizes(calls):
    """Each result beside its sizes, which would show one that was taken from the example."""
    return [*calls, *(f"x.new_ones(({call}).shape)" for call in calls)]


@pytest.mark.thorough
@pytest.mark.parametrize("example", [(6, 7), (3, 3)])
def test_gradient_keeps_its_axes_dynamic(export, example):
    spacings = [
        "",
        "spacing=0.5",
        "spacing=[2.0, 0.5]",
        "spacing=[y], dim=0",
        "spacing=(y,), dim=[0]",
    ]
    calls = [f"torch.gradient(x, edge_order={n}, {how})[0]" for how in spacings for n in (1, 2)]

    def inputs(rows, columns):
        return noise(rows, columns), torch.arange(rows) ** 2.0

    shapes = (({0: FREE, 1: FREE}, {0: FREE}),)
    function = expressions(with_sizes(calls), "x y")
    exported = export(function, *inputs(*example), door="export", dynamic_shapes=shapes)
    for size in ((3, 3), (4, 9), (11, 5)):
        exported.check(*inputs(*size), ulp=16, scale=1)


def test_embedding_bag_with_padding_keeps_its_axes_dynamic(export):
    calls = [f"F.embedding_bag(i, x, mode='{mode}', padding_idx=1)" for mode in ("sum", "max")]
    calls.append("F.embedding_bag(i.flatten(), x, torch.arange(i.shape[0]), padding_idx=1)")

    def inputs(words, width, bags, length):
        return noise(words, width), torch.arange(bags * length).reshape(bags, length) % words

    shapes = (({0: FREE, 1: FREE},) * 2,)
    function = expressions(with_sizes(calls), "x i")
    exported = export(function, *inputs(5, 6, 3, 4), door="export", dynamic_shapes=shapes)
    for size in ((3, 2, 2, 2), (9, 7, 5, 3)):
        exported.check(*inputs(*size), ulp=16, scale=1)


def test_reductions_over_an_axis_that_turns_out_empty(export):
    sources = ["x.mean(0)", "x.mean()", "x.sum(-1)", "x.mean(-1)", "x.prod(0)", "x.long().sum(0)"]
    sources += [
        "x.long().prod(0)",
        "x.amax(-1)",
        "x.bool().all(0)",
        "x.bool().any(-1)",
        "x.norm(dim=-1)",
    ]
    exported = export(
        expressions(sources), noise(3, 2), door="export", dynamic_shapes=(({0: "n"},),)
    )
    exported.check(noise(0, 2), ulp=1)


@pytest.mark.thorough
@pytest.mark.parametrize("door", ["table", "export"])
@pytest.mark.parametrize("loss", ["cross_entropy", "nll_loss"])
def test_a_loss_for_each_sample_of_a_dynamic_batch(export, door, loss):
    each = f"F.{loss}(x, y, reduction='none')"
    calls = [each, f"{each}.mean()", f"({each} * 2).amax()", f"{each}.cumsum(0).flip(0)"]
    labels = torch.tensor([0, 2, 1, 1, 0])
    exported = export(expressions(calls, "x y"), noise(2, 3), labels[:2], door=door, dynamic=True)
    for batch in (1, 2, 5):
        exported.check(noise(batch, 3), labels[:batch], ulp=16, scale=1)


@pytest.mark.thorough
@pytest.mark.parametrize("door", ["table", "export"])
def test_a_dynamic_axis_that_the_example_squeezes(export, door):
    calls = ["x.squeeze(0)", "x.squeeze(0).amax(-1)", "x.squeeze((0, 1)).squeeze(-1).sum(-1)"]
    calls += ["x.unbind(2)[0].squeeze(0).amax(-1)", "x.sort(1)[0].squeeze(0).amin(-1)"]
    calls += ["x.squeeze(0).permute(2, 1, 0)"] * (door == "export")
    shapes = (({0: "batch", 1: "length", 3: "depth"},),)
    exported = export(expressions(calls), noise(1, 3, 4, 1), door=door, dynamic_shapes=shapes)
    exported.check(noise(1, 5, 4, 1), ulp=16, scale=1)
    with pytest.raises(Exception, match="must be 1" if door == "table" else "batch != 1"):
        exported.run(noise(2, 5, 4, 1))


@pytest.mark.parametrize("door", ["table", "export"])
def test_a_whole_reduction_after_squeeze_has_dropped_the_batch(export, door):
    names = "sum nansum mean prod max min amax amin aminmax var std norm count_nonzero".split()
    calls = [f"x.squeeze().{name}()" for name in names]
    shapes = (({0: "batch"},),)
    exported = export(expressions(calls), noise(3, 1, 4), door=door, dynamic_shapes=shapes)
    for batch in (1, 2, 5):
        exported.check(noise(batch, 1, 4), ulp=16, scale=1)


def test_squeeze_copy_of_a_dynamic_axis(export):
    calls = expressions(["torch.squeeze_copy(x, 0)", "torch.squeeze_copy(x, (0, 2)).amax(-1)"])
    with pytest.warns(UserWarning, match="another rank"):
        exported = export(calls, noise(1, 3, 1), door="export", dynamic=True)
    exported.check(noise(1, 5, 1))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_for_a_kernel_of_dynamic_lengths(export):
    calls = ["F.conv2d(x, w, padding='same', dilation=(1, 3))"]
    calls += ["F.conv1d(x[0, :, 0], w[:, :, 0], padding='same', dilation=2)"]
    shapes = (({2: FREE, 3: FREE}, {2: FREE, 3: FREE}),)
    example = noise(2, 3, 8, 9), noise(4, 3, 2, 3)
    exported = export(expressions(calls, "x w"), *example, door="export", dynamic_shapes=shapes)
    for lengths in ((2, 3), (3, 4), (1, 1), (5, 2)):
        exported.check(noise(2, 3, 6, 11), noise(4, 3, *lengths), ulp=16, scale=4)


@pytest.mark.parametrize("door", ["table", "export"])
def test_convolutions_without_a_bias_or_with_a_lone_stride(export, door):
    calls = ["F.conv3d(x, w)", "F.conv3d(x[0], w, None, [2], [1], [2])"]
    calls += ["F.conv3d(x, w, w.sum((1, 2, 3, 4)), (1, 2, 1), (0, 1, 2), (2, 1, 1))"]
    calls += ["F.conv2d(x[0].transpose(0, 1), w[..., 0], None, [2], [1], [2])"]
    calls += ["F.conv1d(x[0, :, 0, 0], w[..., 0, 0])"]
    x, shapes = noise(2, 3, 4, 5, 6), ((None, {0: FREE}),)
    function = expressions(calls, "x w")
    exported = export(function, x, noise(4, 3, 2, 2, 2), door=door, dynamic_shapes=shapes)
    for kernels in (1, 4, 5):
        exported.check(x, noise(kernels, 3, 2, 2, 2), ulp=16, scale=4)


@pytest.mark.thorough
@pytest.mark.parametrize("dynamic", [False, True])
def test_padding_after_a_transpose(export, dynamic):
    calls = ["F.unfold(x.permute(0, 3, 1, 2), 2, padding=1)", "x.long().mT.prod(-1)"]
    calls += ["torch.searchsorted(x.cumsum(2).mT, x.mT)"]
    x = noise(2, 4, 6, 3).mul(2).round().abs()
    export(expressions(calls), x, door="export", dynamic=dynamic).check()


@pytest.mark.parametrize(
    "source",
    [
        "F.adaptive_max_pool1d(x[0], x.shape[3])",
        "F.adaptive_max_pool2d(x[:, :, 1:], (None, 2))",
        "F.adaptive_max_pool3d(x, (None, 3, None), return_indices=True)[1]",
        "F.adaptive_max_pool2d(x, (x.shape[2] // 2, x.shape[3] // 2))",
        "F.adaptive_avg_pool1d(x[0], x.shape[3])",
        "F.adaptive_avg_pool1d(x[0], x.shape[3] // 2)",
        "F.adaptive_max_pool2d(x, (None, 3)).mean(2)",
        "F.adaptive_avg_pool1d(x[0], x.shape[3] // 2).flip(-1).amax(-1)",
        "F.adaptive_max_pool2d(F.adaptive_max_pool2d(x, (None, 3)), (None, 2)).transpose(1, 2)",
        # A number stays one, whatever its ratio to the example's length.
        "F.adaptive_max_pool2d(x, (4, 3))",
        "F.adaptive_max_pool2d(F.adaptive_max_pool2d(x, (None, 3)), (2, 1))",
    ],
)
def test_an_adaptive_pool_that_follows_a_length(export, source):
    exported = export(expressions([source]), noise(2, 3, 4, 6), dynamic=True)
    for shape in ((2, 3, 4, 6), (3, 2, 7, 5), (2, 4, 3, 12)):
        # Sums of whole numbers are exact in any order.
        exported.check((noise(*shape) * 100).round(), ulp=1)
