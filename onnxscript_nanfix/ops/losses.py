"""Loss functions."""

from __future__ import annotations

from onnxscript_nanfix.formulas.basics import cast, ints, select, size_of, widened
from onnxscript_nanfix.formulas.tracing import DOUBLE, INT64, Tensor, op
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import is_float, rank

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


@translates(CROSS_ENTROPY, "cross_entropy_loss")
def aten_cross_entropy_loss(
    self: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    if not (label_smoothing or is_float(target) or self.dtype == DOUBLE or rank(self) == 1):
        return stock("aten::cross_entropy_loss")(self, target, weight, reduction, ignore_index)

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
    counts = select(ignored, 0, 1 if weight is None else op.Gather(weight, labels), costs.dtype)
    count = op.ReduceSum(counts, keepdims=False)
    return cast(_reduced(op.Where(ignored, 0, losses), reduction, count), self.dtype)
