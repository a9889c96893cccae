"""Extrema see a NaN wherever it stands."""

import pytest
import torch

from e2e.contract import FLOATS, INF, NAN
from e2e.harness import expressions, noise, specials

REDUCTIONS = [
    *(f"x.{name}({dim})" for name in ("amax", "amin", "max", "min") for dim in ("", 0, 1, -1)),
    *(f"x.{name}({dim})" for name in ("argmax", "argmin") for dim in ("", 0, -1)),
    *("x.amax((0, 2))", "x.amin((1, 2), keepdim=True)", "x.amax(keepdim=True)"),
    *("x.max(1, keepdim=True)", "x.argmax(keepdim=True)", "x.aminmax()", "x.aminmax(dim=0)"),
]


@pytest.fixture(scope="module", params=FLOATS, ids=str)
def reductions(request, export):
    return export(expressions(REDUCTIONS), noise(4, 5, 6, dtype=request.param), dynamic=True)


@pytest.mark.parametrize("length", [1, 3, 8, 17, 33])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_nan_at_every_position(reductions, length, axis):
    for position in range(length):
        x = noise(length, 2, 19, dtype=reductions.args[0].dtype)
        x[position, 1, position % 19] = NAN
        reductions.check(x.movedim(0, axis).contiguous())


@pytest.mark.parametrize("fill", [INF, -INF, NAN, 0.0])
def test_uniform_tensors(reductions, fill):
    reductions.check(torch.full((3, 9, 17), fill, dtype=reductions.args[0].dtype))


def test_both_infinities_make_no_nan(reductions):
    x = noise(3, 9, 17, dtype=reductions.args[0].dtype)
    x[0, 0, 0], x[1, 0, 0], x[0, 1, 0], x[0, 0, 1] = INF, -INF, -INF, -INF
    reductions.check(x)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64], ids=str)
def test_integers(export, dtype):
    sources = [source for source in REDUCTIONS if dtype != torch.bool or "arg" not in source]
    export(expressions(sources), (noise(2, 3, 4) * 3).long().to(dtype)).check()


@pytest.mark.parametrize("channels", [3, 32])  # ONNX Runtime changes the layout for the second.
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_max_pool_tells_the_lowest_value_from_minus_infinity(export, dtype, channels):
    pools = ["F.max_pool2d(x, 3, 2, 1)", "F.max_pool2d(x, 2)", "F.max_pool2d(x, 7)"]
    exported = export(expressions(pools), noise(1, channels, 7, 7, dtype=dtype))
    for value in specials(dtype):
        x = torch.full_like(exported.args[0], -INF)
        x[:, 0], x[:, 1, 3, 4] = value, value
        exported.check(x)


@pytest.mark.parametrize("threshold", [0.3, 0.5])
def test_suppression_at_the_threshold_and_of_improper_boxes(export, threshold):
    """An overlap of 3 in 10 is above 0.3 once it is rounded, and one of 1 in 2 is not above 0.5."""

    def kept(boxes, scores, classes):
        return torch.ops.onnxscript_nanfix.nms_by_class(boxes, scores, classes, threshold)

    widths = torch.tensor([10, 3, 5, 10, NAN, INF, -10, 0])
    boxes = torch.stack([widths * 0, widths * 0, widths, torch.ones(8)], 1)
    scores, classes = (
        torch.tensor([9, 2, 2.5, 1, NAN, 3, 4, 5]),
        torch.tensor([0, 0, 0, 1, 0, 0, 0, 0]),
    )
    exported = export(kept, boxes, scores, classes, door="export", dynamic=True)
    assert exported.run()[0].tolist() == [4, 0, 7, 6, 5, *([2] if threshold == 0.5 else []), 3]
    exported.check(boxes[:0], scores[:0], classes[:0])
