"""torchvision's functions that loop over boxes or classes in Python, written without that.

All of this applies only if the user's code has loaded torchvision.
"""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxscript_nanfix.capture import containing, eager, operators
from onnxscript_nanfix.capture.inputs import Call

_BOXES, _POOLERS = "torchvision.ops.boxes", "torchvision.ops.poolers"
_HEADS = "torchvision.models.detection.roi_heads"
# Up to so many boxes, eager on a CPU keeps the classes apart by moving each by an offset.
_MOST_MOVED = 1000


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """The offsets round, and don't part negative boxes, so both of eager's ways are kept."""
    are_moved = torch.scalar_tensor(boxes.shape[0], dtype=torch.int64) <= _MOST_MOVED
    largest = F.pad(boxes.flatten(), (0, 1), value=-torch.inf).max()
    offsets = torch.where(are_moved, idxs.to(boxes) * (largest + 1), 0)
    classes = torch.where(are_moved, 0, idxs)
    return operators.nms_by_class(boxes + offsets[:, None], scores, classes, iou_threshold)


def _spread(rows: Tensor, first: Tensor, last: Tensor, length: Any) -> Tensor:
    """Each matrix's rows, interpolated from `first` to `last`, among `length` rows of zeros."""
    count, size, _ = rows.shape
    places = torch.arange(length, device=rows.device) - first[:, None]
    spans = (last - first + 1)[:, None]
    exact = torch.promote_types(rows.dtype, torch.float32)
    scale = torch.scalar_tensor(size, dtype=exact) / spans.clamp(min=1)
    source = (scale * (places.to(exact) + 0.5) - 0.5).clamp(0, size)
    lower = source.long().clamp(max=size - 1)
    weight = (source - lower).clamp(max=1)[..., None]
    padded = F.pad(rows, (0, 0, 0, 1)).flatten(0, 1)
    starts = torch.arange(count, device=rows.device)[:, None] * (size + 1)

    def taken(index: Tensor) -> Tensor:
        return F.embedding(
            starts + torch.where((places >= 0) & (places < spans), index, size), padded
        )

    upper = (lower + 1).clamp(max=size - 1)
    return (taken(lower) * (1 - weight) + taken(upper) * weight).to(rows.dtype)


def _paste_masks_in_image(masks: Tensor, boxes: Tensor, img_shape: Any, padding: int = 1) -> Tensor:
    heads, (height, width) = sys.modules[_HEADS], img_shape
    masks, scale = heads.expand_masks(masks, padding)
    left, top, right, bottom = heads.expand_boxes(boxes, scale).long().unbind(1)
    columns = _spread(masks[:, 0].transpose(1, 2), left, right, width)
    return _spread(columns.transpose(1, 2), top, bottom, height)[:, None]


def _set_cell_anchors(self: Any, dtype: torch.dtype, device: torch.device) -> None:
    """A traced `to()` gives a new tensor each time, which would count as a change of state."""
    if any((each.dtype, each.device) != (dtype, device) for each in self.cell_anchors):
        self.cell_anchors = [each.to(device, dtype) for each in self.cell_anchors]


_REPLACEMENTS: dict[tuple[str, str], Callable[..., Any]] = {
    (
        "torchvision.models.detection.anchor_utils",
        "AnchorGenerator.set_cell_anchors",
    ): _set_cell_anchors,
    (_BOXES, "batched_nms"): _batched_nms,
    (_HEADS, "paste_masks_in_image"): _paste_masks_in_image,
}


def replacements() -> dict[Any, Callable[..., Any]]:
    """By torchvision's function."""
    loaded = (key for key in _REPLACEMENTS if key[0] in sys.modules)
    return {operator.attrgetter(key[1])(sys.modules[key[0]]): _REPLACEMENTS[key] for key in loaded}


@contextlib.contextmanager
def with_scales_of_the_example(model: Any, call: Call) -> Iterator[None]:
    """A `MultiScaleRoIAlign` keeps for good the scales that it works out in its first call."""
    kind = getattr(sys.modules.get(_POOLERS), "MultiScaleRoIAlign", ())
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    fresh: list[Any] = [each for each in modules if isinstance(each, kind) and not each.scales]

    def states() -> list[dict[str, Any]]:
        return [{"scales": each.scales, "map_levels": each.map_levels} for each in fresh]

    def assign(given: list[dict[str, Any]]) -> None:
        for module, state in zip(fresh, given, strict=True):
            vars(module).update(state)

    before = after = states()
    if fresh:
        own = call.copy()
        # The capture reports an error better.
        with containing.preserving_random_state(), eager.preserving(model), torch.no_grad():
            with contextlib.suppress(Exception):
                model(*own.args, **own.kwargs)
            after = states()
    assign(after)
    try:
        yield
    finally:
        assign(before)
