"""torchvision's operators."""

from __future__ import annotations

import numpy as np

from onnxscript_nanfix.formulas.basics import INF, NAN, arange, cast, ints, size_of, sliced
from onnxscript_nanfix.formulas.tracing import FLOAT, Tensor, constant, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops.ordering import in_order
from onnxscript_nanfix.ops.unique import aten__unique2

VISION = declare(
    "vision",
    "torchvision's nms keeps other boxes at its threshold, beside a NaN or a flipped box, "
    "and roi_pool doesn't export. Needs export().",
    Witness(
        "torch.ops.onnxscript_nanfix.nms_by_class(b, s, c, 0.3)",
        {"b": [[0.0, 0, 10, 1], [0, 0, 3, 1], [3, 1, 0, 0]], "s": [2.0, 1.0, NAN], "c": [0, 0, 0]},
    ),
    ulp=16,
)


def _inert_unless_proper(boxes: Tensor) -> Tensor:
    """In eager, a box without a finite area overlaps none. ONNX would flip its corners."""
    sides = sliced(boxes, 1, 2) - sliced(boxes, 1, 0, 2)
    width, height = sliced(sides, 1, 0, 1), sliced(sides, 1, 1)
    return op.Where(op.And(op.And(width > 0, height > 0), width * height < INF), boxes, 0)


def _kept(boxes: Tensor, ranks: Tensor, threshold: float) -> Tensor:
    """Their positions, for a row of ranks for each class. A box of rank 0 is not of that class."""
    if boxes.dtype != FLOAT:
        raise NotImplementedError("ONNX suppresses only boxes of float32. Cast them with .float()")
    if not isinstance(threshold, int | float) or threshold < 0:
        raise NotImplementedError("the threshold of nms must be a constant, and not negative")
    # Eager compares an overlap in float32 with a threshold in float64.
    single = np.float32(min(threshold, 1))
    single = np.nextafter(single, np.float32(0)) if float(single) > threshold else single
    found = op.NonMaxSuppression(
        op.Unsqueeze(_inert_unless_proper(boxes), ints(0)),
        op.Unsqueeze(ranks, ints(0)),
        size_of(boxes, 0),
        constant([single], FLOAT),
        constant([0.5], FLOAT),
    )
    return op.Gather(found, 2, axis=1)


def _ranked(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes with the best first, their positions, and a falling row of ranks."""
    order = in_order(scores, 0, descending=True)[1]
    count = size_of(boxes, 0)
    ranks = op.Unsqueeze(cast(count - arange(count), FLOAT), ints(0))
    return op.Gather(boxes, order), order, ranks


@translates(VISION, "torchvision::nms")
def torchvision_nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    boxes, order, ranks = _ranked(dets, scores)
    return op.Gather(order, _kept(boxes, ranks, iou_threshold))


@translates(VISION, "onnxscript_nanfix::nms_by_class")
def nms_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    boxes, order, ranks = _ranked(boxes, scores)
    distinct = op.Unsqueeze(aten__unique2(classes)[0], ints(1))
    kept = _kept(
        boxes, op.Where(op.Equal(distinct, op.Gather(classes, order)), ranks, 0), threshold
    )
    # They come class by class.
    flags = op.ScatterElements(order * 0, kept, kept * 0 + 1)
    return op.Gather(order, op.Squeeze(op.NonZero(flags > 0), ints(0)))


@translates(VISION, "torchvision::roi_pool")
def torchvision_roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor]:
    """Without its second result, which serves only the gradient."""
    shape, lowest = (pooled_height, pooled_width), float(input.dtype.min)
    # Eager starts from the lowest number, and passes over a NaN.
    x = op.Where(input > lowest, input, lowest)
    return (op.MaxRoiPool(x, rois, pooled_shape=shape, spatial_scale=spatial_scale),)
