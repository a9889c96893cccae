"""Norms whose kernels hold their statistics with too few digits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import along, cast, ints, sliced, widened
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, HALVES, Tensor, known_lengths, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard, limit
from onnxscript_nanfix.guards._tracer import computes_with_shapes

# As the attribute's default holds it.
_EPSILON = float(np.float32(1e-5))


def _standardized(x: np.ndarray, *, centred: bool = True) -> np.ndarray:
    deviation = x - x.mean(-1, keepdims=True) * centred
    return deviation / np.sqrt(np.square(deviation).mean(-1, keepdims=True) + 0.25)


def _of_instances(x: Any, **how: Any) -> Witness:
    return Witness(_standardized, {"epsilon": 0.25}, (X, [1.0], [0.0]), x, **how)


def _is_batch(x: Tensor, *_: Any, **__: float) -> bool:
    return (known_lengths(x) or [None])[0] != 1


def _may_be_one_pixel(x: Tensor, *_: Any, **__: float) -> bool:
    return math.prod(each or 1 for each in (known_lengths(x) or ())[2:]) == 1


@guard(
    "InstanceNormalization",
    "finite single",
    # Their variance is beyond float16.
    _of_instances([[[-512.0, 512.0]]] * 2, dtypes=HALVES[:1], symptom="finite"),
    _of_instances(np.zeros((2, 1, 1)), symptom="single"),
    when=_is_batch,
    handles=lambda *_, **__: computes_with_shapes(),
    name="one_instance",
)
def one_instance(x: Tensor, scale: Tensor, bias: Tensor, **attributes: float) -> Tensor:
    """As the channels of a batch of one, which has another kernel. No data moves."""
    shape = op.Shape(x)
    count, channels = sliced(shape, 0, 0, 1), sliced(shape, 0, 1, 2)
    # An empty batch stays as it is.
    is_any = cast(count > 0, count.dtype)
    repeats = count + 1 - is_any
    merged = op.Reshape(x, op.Concat(is_any, channels * repeats, sliced(shape, 0, 2), axis=0))
    scales, biases = op.Tile(scale, repeats), op.Tile(bias, repeats)
    return op.Reshape(op.InstanceNormalization(merged, scales, biases, **attributes), shape)


@guard("InstanceNormalization", "finite single", name="by_averages")
def by_averages(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = _EPSILON) -> Tensor:
    wide = widened(x)
    deviation = wide - op.GlobalAveragePool(wide)
    factor = op.Reciprocal(op.Sqrt(op.GlobalAveragePool(deviation * deviation) + epsilon))
    scales, biases = (along(x, 1, widened(each)) for each in (scale, bias))
    return cast(deviation * (factor * scales) + biases, x.dtype)


limit("InstanceNormalization", "single", _may_be_one_pixel)


def _normalized(x: Tensor, axis: int, epsilon: float, *, centred: bool) -> list[Tensor]:
    """With the mean and the inverse deviation. Runtimes fuse a Pow and a Div, but not this."""
    shape, rows = op.Shape(x), op.Flatten(x, axis=axis)
    mean = op.ReduceMean(rows, ints(1))
    deviation = rows - mean if centred else rows
    factor = op.Reciprocal(op.Sqrt(op.ReduceMean(deviation * deviation, ints(1)) + epsilon))
    kept = op.Concat(sliced(shape, 0, 0, axis), sliced(shape, 0, axis) * 0 + 1, axis=0)
    statistics = [op.Reshape(each, kept, allowzero=True) for each in (mean, factor)]
    return [op.Reshape(deviation * factor, shape, allowzero=True), *statistics]


def _of_a_row(*, centred: bool) -> Witness:
    return Witness(
        lambda x: _standardized(x, centred=centred),
        {"epsilon": 0.25},
        (X, [1.0, 1.0]),
        [[-0.3, 1.1]],
        dtypes=[DOUBLE],
    )


@guard("LayerNormalization", "digits", _of_a_row(centred=True), dtypes=[DOUBLE], name="layer_norm")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = FLOAT,
) -> list[Tensor]:
    y, *statistics = _normalized(x, axis, epsilon, centred=True)
    y = y * scale if bias is None else y * scale + bias
    return [y, *(cast(each, ir.DataType(stash_type)) for each in statistics)]


@guard("RMSNormalization", "digits", _of_a_row(centred=False), dtypes=[DOUBLE], name="rms_norm")
def rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = _EPSILON, **_: int
) -> Tensor:
    return cast(_normalized(x, axis, epsilon, centred=False)[0], scale.dtype) * scale
