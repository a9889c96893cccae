"""Reductions, products of matrices, and pools."""

from __future__ import annotations

import math
import sys

import numpy as np

from onnxscript_nanfix.graphs.intervals import APPROXIMATED, UNIT, ZERO, Range
from onnxscript_nanfix.passes.ranges import rows
from onnxscript_nanfix.passes.ranges._rule import MOST_ELEMENTS, Call, most, rule


@rule("ReduceMax ReduceMin GlobalMaxPool")
def _extremum(call: Call) -> Range:
    if call.reduced() if call.node.op_type.startswith("Reduce") else call.count(0, slice(2, None)):
        return call.x
    # The axis may be empty.
    return call.x | Range.of(math.inf if "Min" in call.node.op_type else -math.inf)


@rule("MaxPool")
def _pooled(call: Call) -> Range | None:
    pads = call.attribute("pads", ())
    is_dilated = set(call.attribute("dilations", ())) - {1}
    # Otherwise a window may hold nothing but padding.
    if not any(pads) or not (is_dilated or max(pads) >= min(call.attribute("kernel_shape"))):
        return call.x
    return None


@rule("ReduceSum", integers=True)
def _sum(call: Call) -> Range:
    return call.math.total(call.x, most(call.reduced()))


@rule("CumSum", integers=True)
def _running_sum(call: Call) -> Range:
    return call.math.total(call.x, most(call.count(0, slice(None))))


@rule("ReduceL1 ReduceL2 ReduceSumSquare")
def _norm(call: Call) -> Range:
    name, apply = call.node.op_type, call.math.apply
    total = call.math.total(
        apply(np.abs if name == "ReduceL1" else np.square, call.x), most(call.reduced())
    )
    if name != "ReduceL2":
        return total
    # A kernel that holds the sum in a wider dtype comes back from its overflow.
    largest = call.x.size * 2 * math.sqrt(most(call.reduced()))
    beyond = call.math.rounded(Range(0.0, min(largest, sys.float_info.max)))
    return apply(np.sqrt, total, error=APPROXIMATED) | beyond


@rule("ReduceMean GlobalAveragePool")
def _mean(call: Call) -> Range:
    count = call.reduced() if call.node.op_type == "ReduceMean" else call.count(0, slice(2, None))
    return call.math.average(call.x, most(count)) | Range(nan=not count)


@rule("AveragePool")
def _averaged(call: Call) -> Range | None:
    return _pooled(call) and call.math.average(call.x, math.prod(call.attribute("kernel_shape")))


@rule("Resize")
def _resized(call: Call) -> Range | None:
    if call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if call.attribute("mode", "nearest") == "nearest":
        return call.x
    # The magnitudes of the weights add up to less than this, with the usual cubic coefficients.
    is_usual = abs(call.attribute("cubic_coeff_a", 0)) <= 1
    return call.math.total(call.math.multiply(call.x, Range(-1.0, 1.0)), 8) if is_usual else None


def _products(call: Call, count: float | None) -> Range | None:
    """Sums of products of the first two inputs."""
    if call.x.nan and call.x.inf:
        return None  # Whatever the weights are, which need not be read.
    if call.node.op_type in ("Gemm", "MatMul") and (found := rows.product(call)):
        return found
    return call.math.total(call.math.multiply(call.x | ZERO, call.input(1)), most(count))


@rule("MatMul")
def _matrix_product(call: Call) -> Range | None:
    source = call.source(0, "Softmax")
    rank = len(shape) if source and (shape := getattr(source.value(0), "shape", None)) else 0
    if source and source.attribute("axis") in (-1, rank - 1):
        # The weights of a row add up to 1, however long it is.
        return call.math.total(call.math.multiply(UNIT, call.input(1)), 2) | Range(nan=call.x.nan)
    lengths = call.lengths(1)
    return _products(call, call.count(0, [-1]) or (lengths[-2:][0] if lengths else None))


@rule("Gemm")
def _general_product(call: Call) -> Range | None:
    if (total := _products(call, call.count(1, [call.attribute("transB", 0)]))) is None:
        return None
    alpha, beta = (Range.of(call.attribute(name, 1.0)) for name in ("alpha", "beta"))
    bias = call.math.multiply(call.input(2, ZERO), beta)
    return call.math.add(call.math.multiply(total, alpha), bias)


@rule("Conv ConvTranspose")
def _convolved(call: Call) -> Range | None:
    total = _products(call, call.count(1, slice(int(call.node.op_type == "Conv"), None)))
    return total and call.math.add(total, call.input(2, ZERO))


@rule("Softmax")
def _softmax(call: Call) -> Range:
    return call.math.rounded(UNIT | Range(nan=not call.x.is_finite), APPROXIMATED)


@rule("LogSoftmax")
def _log_softmax(call: Call) -> Range | None:
    if not call.x.is_finite:
        return None
    gap = min(call.x.high - call.x.low + math.log(MOST_ELEMENTS), sys.float_info.max)
    return call.math.rounded(Range(-gap, 0.0), APPROXIMATED, absolute=True)


@rule("BatchNormalization")
def _batch_norm(call: Call) -> Range | None:
    if call.attribute("training_mode") or len(call.node.outputs) > 1:
        return None
    if call.x.nan and call.x.inf:
        return None
    do, epsilon = call.math, Range.of(call.attribute("epsilon", 1e-5))
    deviation = do.apply(np.sqrt, do.add(call.input(4), epsilon), error=APPROXIMATED)
    scale = do.divide(call.input(1), deviation)
    # A runtime may fold the mean into the bias, so the three terms are added in any order.
    mean = do.apply(np.negative, call.input(3))
    return do.total(do.multiply(call.x | mean, scale) | call.input(2), 3)
