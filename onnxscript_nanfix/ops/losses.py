"""Loss functions."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxscript_nanfix.formulas.basics import LONGEST_SUM, NAN, cast, ints, select, size_of, widened
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, INT64, Tensor, immune, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import is_float, rank, unwrapped

CROSS_ENTROPY = declare(
    "cross_entropy",
    "cross_entropy ignores label_smoothing, fails on probabilities and hides NaN in float64.",
    Witness("F.cross_entropy(x, y, label_smoothing=0.3)", {"x": [[1.0, 4.0]], "y": [1]}),
    ulp=16,
)

_NONE, _MEAN = 0, 1


def _reduced(losses: Tensor, reduction: int, count: Tensor | None = None) -> Tensor:
    if reduction == _NONE:
        return losses
    total = op.ReduceSum(losses, keepdims=False)
    if reduction != _MEAN:
        return total
    return total / cast(op.Size(losses) if count is None else count, total.dtype)


def _total_weight(target: Tensor, weight: Tensor | None, ignore_index: int, like: Tensor) -> Tensor:
    """What a mean over the targets divides by."""
    labels = cast(target, INT64)
    ignored = op.Equal(labels, ignore_index)
    each = 1 if weight is None else op.Gather(weight, op.Where(ignored, 0, labels))
    return op.ReduceSum(select(ignored, 0, each, like.dtype), keepdims=False)


def _by_node(
    node: Callable[..., Tensor],
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
) -> Tensor:
    """A sum that may be long is made outside the node, where a guard can reach it."""
    is_short = target.shape.is_static() and math.prod(target.shape.numpy()) <= LONGEST_SUM
    if reduction == _NONE or is_short:
        return node(x, target, weight, reduction, ignore_index)
    losses = node(x, target, weight, _NONE, ignore_index)
    losses.dtype = x.dtype
    losses = widened(losses)
    count = _total_weight(target, weight, ignore_index, losses)
    return cast(_reduced(losses, reduction, count), x.dtype)


@translates(CROSS_ENTROPY, "cross_entropy_loss")
def aten_cross_entropy_loss(
    self: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    if not is_float(target):
        target = unwrapped(target, self, min(1, rank(self) - 1), ignored=ignore_index)
    fits_node = self.dtype != DOUBLE and rank(self) > 1 and 0 not in self.shape
    if fits_node and not (label_smoothing or is_float(target)):
        node = stock("aten::cross_entropy_loss")
        return _by_node(node, self, target, weight, reduction, ignore_index)

    axis = min(1, rank(self) - 1)
    costs = -op.LogSoftmax(widened(self), axis=axis)
    classes = op.Squeeze(cast(size_of(self, axis), costs.dtype))
    if weight is not None:
        weight = cast(weight, costs.dtype)
        costs = costs * op.Reshape(weight, ints(-1, *[1] * (rank(self) - axis - 1)))
    share = cast(label_smoothing, costs.dtype) / classes

    if is_float(target):
        smoothed = cast(target, costs.dtype) * (1 - label_smoothing) + share
        losses = op.ReduceSum(costs * smoothed, ints(axis), keepdims=False)
        return cast(_reduced(losses, reduction), self.dtype)

    labels = cast(target, INT64)
    ignored = op.Equal(labels, ignore_index)
    labels = op.Where(ignored, 0, labels)
    picked = op.GatherElements(costs, op.Unsqueeze(labels, ints(axis)), axis=axis)
    losses = op.Squeeze(picked, ints(axis))
    if label_smoothing:
        spread = op.ReduceSum(costs, ints(axis), keepdims=False)
        losses = losses * (1 - label_smoothing) + spread * share
    count = _total_weight(target, weight, ignore_index, costs)
    return cast(_reduced(op.Where(ignored, 0, losses), reduction, count), self.dtype)


@translates(CROSS_ENTROPY, "nll_loss")
def aten_nll_loss(
    self: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
) -> Tensor:
    target = unwrapped(target, self, min(1, rank(self) - 1), ignored=ignore_index)
    return _by_node(stock("aten::nll_loss"), self, target, weight, reduction, ignore_index)


MARGIN_LOSS = declare(
    "margin_loss",
    "multilabel_margin_loss gives NaN where eager passes over it.",
    Witness("F.multilabel_margin_loss(x, y)", {"x": [[1.0, NAN, 2.0]], "y": [[0, -1, 0]]}),
    ulp=16,
)


def _rows(x: Tensor) -> Tensor:
    return x if rank(x) == 2 else op.Reshape(x, ints(1, -1))


@translates(MARGIN_LOSS, "multilabel_margin_loss_forward")
def aten_multilabel_margin_loss_forward(
    self: Tensor, target: Tensor, reduction: int
) -> tuple[Tensor, Tensor]:
    x, labels = _rows(self), _rows(target)
    # A row's labels end at its first negative one. Floats are the dtype that CumSum has everywhere.
    with immune("CumSum", "digits"):
        listed = op.CumSum(cast(labels < 0, FLOAT), 1) < 0.5
    labels = op.Where(listed, labels, 0)
    is_target = op.ScatterElements(labels * 0, labels, cast(listed, INT64), axis=1, reduction="max")
    margins = op.Unsqueeze(1 - op.GatherElements(x, labels, axis=1), ints(2)) + op.Unsqueeze(
        x, ints(1)
    )
    counts = op.And(op.Unsqueeze(listed, ints(2)), op.Unsqueeze(is_target < 1, ints(1)))
    terms = op.Where(op.And(counts, margins > 0), margins, 0)
    losses = op.ReduceSum(terms, ints(1, 2), keepdims=False) / cast(size_of(x, 1), x.dtype)
    losses = losses if rank(self) == 2 else op.Squeeze(losses)
    return _reduced(losses, reduction), op.Reshape(cast(is_target, x.dtype), op.Shape(target))
