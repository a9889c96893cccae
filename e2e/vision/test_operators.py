"""torchvision's operators on edge values, against its own kernels."""

import pytest
import torch

from e2e import contract
from e2e.contract import INF, NAN
from e2e.harness import noise

torchvision = pytest.importorskip("torchvision")
ops = torchvision.ops
pytestmark = pytest.mark.vision
ROWS = {0: "n"}


def on_a_grid(count, seed=0, extent=12):
    """Boxes with whole corners, whose overlaps often equal a threshold, and scores that tie."""
    generator = torch.Generator().manual_seed(seed)
    corners = torch.randint(-3, extent, (count, 2), generator=generator)
    sides = torch.randint(-1, 7, (count, 2), generator=generator)
    scores = torch.randint(-2, 9, (count,), generator=generator) / 4
    return torch.cat([corners, corners + sides], 1).float(), scores


def planted(x, seed=0):
    x, generator = x.clone(), torch.Generator().manual_seed(seed)
    for value in (NAN, INF, -INF, 3e38) if x.numel() else ():
        x.view(-1)[torch.randint(x.numel(), (2,), generator=generator)] = value
    return x


@pytest.mark.parametrize("door", ["table", "export"])
@pytest.mark.parametrize("threshold", [0, 0.1, 0.2, 0.3, 1 / 3, 0.5, 0.6, 1, 2])
def test_nms(export, threshold, door):
    exported = export(lambda *xs: ops.nms(*xs, threshold), *on_a_grid(9), dynamic=True, door=door)
    for count in (0, 1, 40, 400):
        exported.check(*on_a_grid(count, count))
        exported.check(*map(planted, on_a_grid(count, count)))


def test_batched_nms_on_both_sides_of_a_thousand_boxes(file):
    def given(count):
        # Above a thousand, eager leaves the order of equal scores to a sort that is not stable.
        return on_a_grid(count, count, 30)[0], noise(count, seed=1), (noise(count) * 3).long().abs()

    exported = file(lambda *xs: ops.batched_nms(*xs, 0.3), *given(9), axes=(ROWS,) * 3)
    for count in (0, 1, 999, 1000, 1001, 4000):
        boxes, scores, classes = given(count)
        exported.check(boxes, scores, classes)
        exported.check(planted(boxes), scores, classes)
    assert not exported.warnings and not exported.count("If")


def regions(count):
    """Some are flipped, empty, or partly or wholly outside, and many lie on half a pixel."""
    boxes = on_a_grid(count, count, 24)[0] * 1.5 - 2
    return torch.cat([torch.arange(count)[:, None] % 2, boxes], 1)


POOLS = {
    "align": lambda x, rois: ops.roi_align(x, rois, (3, 2), 0.5, 2),
    "aligned": lambda x, rois: ops.roi_align(x, rois, 3, 0.5, 2, aligned=True),
    "adaptive": lambda x, rois: ops.roi_align(x, rois, 2),
    "adaptive and aligned": lambda x, rois: ops.roi_align(x, rois, 2, aligned=True),
    "max": lambda x, rois: ops.roi_pool(x, rois, (3, 2), 0.5),
}


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("has_edges", [False, True], ids=["finite", "planted"])
def test_pools_over_regions(file, name, has_edges):
    exported = file(POOLS[name], noise(2, 3, 9, 11), regions(5), axes=({2: "h", 3: "w"}, ROWS))
    for count, size in ((0, (9, 11)), (200, (13, 10)), (50, (1, 1))):
        x = noise(2, 3, *size)
        exported.check(planted(x) if has_edges else x, regions(count))


@pytest.mark.parametrize("has_mask", [False, True])
def test_deform_conv2d(file, has_mask):
    def convolved(x, offsets, weight, bias, mask):
        given = mask if has_mask else None
        return ops.deform_conv2d(x, offsets, weight, bias, (2, 1), (1, 0), (1, 2), given)

    x, offsets = noise(2, 4, 7, 8), (noise(2, 24, 4, 6) * 6).round() / 2
    rest = noise(6, 2, 3, 2), noise(6), noise(2, 12, 4, 6)
    exported = file(convolved, x, offsets, *rest)
    exported.check(x.masked_fill(x > 2.3, NAN), offsets, *rest)


def test_functions_of_boxes(file):
    def measured(a, b):
        overlaps = (
            ops.box_iou,
            ops.generalized_box_iou,
            ops.distance_box_iou,
            ops.complete_box_iou,
        )
        return (
            *(each(a, b) for each in overlaps),
            *(ops.box_area(a), ops.box_convert(a, "xyxy", "cxcywh")),
            *(ops.clip_boxes_to_image(a, (7, 9)), ops.remove_small_boxes(a, 2)),
        )

    exported = file(measured, on_a_grid(5)[0], on_a_grid(6)[0], axes=(ROWS, {0: "m"}))
    for count in (0, 1, 40):
        exported.check(planted(on_a_grid(count)[0]), on_a_grid(30, 1)[0])


def test_pasting_masks(file):
    heads = torchvision.models.detection.roi_heads

    def pasted(masks, boxes, image):
        return heads.paste_masks_in_image(masks, boxes, image.shape)

    def given(count, *size):
        corners = torch.rand(count, 2, 2, generator=torch.Generator().manual_seed(count))
        boxes = (corners.sort(1)[0] * torch.tensor(size[::-1])).flatten(1)
        return noise(count, 1, 14, 14).sigmoid(), boxes, torch.ones(size)

    exported = file(pasted, *given(3, 20, 30), axes=(ROWS, ROWS, {0: "h", 1: "w"}))
    for each in (given(0, 9, 9), given(1, 3, 2), given(60, 101, 67)):
        exported.check(*each)
    masks, *rest = given(5, 40, 40)
    masks[:, :, 4, 5] = NAN
    (actual,) = exported.run([masks, *rest])
    contract.assert_close(actual, pasted(masks, *rest).numpy(), 1e-5, 1e-5)


def test_the_transform_of_a_detector(file):
    transform = torchvision.models.detection.transform.GeneralizedRCNNTransform
    resizing = transform(96, 160, [0.4] * 3, [0.2] * 3).eval()

    def image(*size):
        return torch.linspace(0, 0.1, size[0])[:, None] + torch.linspace(0, 0.1, size[1]).repeat(
            3, 1, 1
        )

    exported = file(lambda x: resizing([x])[0].tensors, image(96, 128), axes=({1: "h", 2: "w"},))
    for size in ((150, 100), (203, 131), (480, 640), (33, 301)):
        exported.check(image(*size))
    assert not exported.warnings and not exported.count("If")
