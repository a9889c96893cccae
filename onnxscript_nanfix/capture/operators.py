"""Operators for what torch has in no form that it can capture. `ops/` translates them.

Their Python bodies serve where a captured program is run, as in a trial or in `check()`.
"""

from __future__ import annotations

from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

# torch reads the schemas from the annotations, and an older one doesn't take `Tensor | None`.
# ruff: noqa: UP045


def _step(mode: str, gates: Tensor, looped: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """`gates` is what the input adds, and `looped` what the state adds."""
    if mode == "LSTM":
        enter, leave, forget, new = (gates + looped).chunk(4, -1)
        c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
        return leave.sigmoid() * c.tanh(), c
    if mode == "GRU":
        update, reset, _ = (gates + looped).sigmoid().chunk(3, -1)
        new = (gates.chunk(3, -1)[2] + reset * looped.chunk(3, -1)[2]).tanh()
        return new + update * (h - new), c
    return (torch.tanh if mode == "RNN_TANH" else torch.relu)(gates + looped), c


@torch.library.custom_op("onnxscript_nanfix::recurrent", mutates_args=())
def recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Optional[Tensor],
    lengths: Optional[Tensor],
    h: Optional[Tensor],
    c: Optional[Tensor],
    mode: str,
    direction: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """One layer, with the operands, the order of gates and the results of ONNX's LSTM node."""
    y, last_h, last_c = (each.zero_() for each in _blank_results(x, w, r))
    for side in range(len(w)):
        state = [last_h[side] if h is None else h[side], last_c[side] if c is None else c[side]]
        biases = (None, None) if b is None else b[side].chunk(2)
        is_reversed = side == 1 or direction == "reverse"
        for t in reversed(range(len(x))) if is_reversed else range(len(x)):
            gates, looped = (
                F.linear(x[t], w[side], biases[0]),
                F.linear(state[0], r[side], biases[1]),
            )
            new = _step(mode, gates, looped, *state)
            is_inside = torch.tensor(True) if lengths is None else (t < lengths)[:, None]
            state = [torch.where(is_inside, *pair) for pair in zip(new, state, strict=True)]
            y[t, side] = torch.where(is_inside, state[0], 0)
        last_h[side], last_c[side] = state
    return y, last_h, last_c


def _blank_results(x: Tensor, w: Tensor, r: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    shape = (w.shape[0], x.shape[1], r.shape[2])
    return x.new_empty(x.shape[0], *shape), x.new_empty(shape), x.new_empty(shape)


recurrent.register_fake(_blank_results)


@torch.library.custom_op("onnxscript_nanfix::ctc_losses", mutates_args=())
def ctc_losses(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> Tensor:
    """`ctc_loss` of each sample, for padded targets."""
    return F.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, "none")


ctc_losses.register_fake(lambda log_probs, *_: log_probs.new_empty(log_probs.shape[1]))


@torch.library.custom_op("onnxscript_nanfix::nms_by_class", mutates_args=())
def nms_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """The positions of the boxes that no better one of their class suppresses, the best first."""
    left, kept = scores.argsort(descending=True, stable=True), []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    while len(left):
        kept.append(best := int(left[0]))
        ours, others = boxes[best], boxes[left := left[1:]]
        sides = torch.minimum(ours[2:], others[:, 2:]) - torch.maximum(ours[:2], others[:, :2])
        shared = sides.clamp(min=0).prod(1)
        overlaps = (shared / (areas[best] + areas[left] - shared)).double()
        left = left[~(overlaps > threshold) | (classes[left] != classes[best])]
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


@nms_by_class.register_fake
def _blank_positions(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
