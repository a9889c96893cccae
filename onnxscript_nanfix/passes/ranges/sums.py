"""Reductions, products of matrices, pools and normalizations."""

from __future__ import annotations

import math
import sys

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.graphs.intervals import APPROXIMATED, UNIT, ZERO, Range, anything_in
from onnxscript_nanfix.passes.ranges._rule import MOST_ELEMENTS, Call, rule

_ONE = Range(1.0, 1.0)


def _reduced(call: Call) -> float | None:
    """How many elements a reduction takes together, if that is known."""
    axes = call.attribute("axes")
    if (given := call.value(1)) is not None:
        tensor = None if given.is_graph_input() else ir.convenience.get_const_tensor(given)
        if tensor is None or isinstance(tensor, ir.ExternalTensor):
            return None
        axes = tensor.numpy().reshape(-1).tolist()
    if not axes and call.attribute("noop_with_empty_axes"):
        return 1
    return call.count(0, axes or slice(None))


def _most(count: float | None) -> float:
    return MOST_ELEMENTS if count is None else count


@rule("ReduceMax ReduceMin GlobalMaxPool")
def _extremum(call: Call) -> Range:
    if _reduced(call) if call.node.op_type.startswith("Reduce") else call.count(0, slice(2, None)):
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
    return call.math.total(call.x, _most(_reduced(call)))


@rule("CumSum", integers=True)
def _running_sum(call: Call) -> Range:
    return call.math.total(call.x, _most(call.count(0, slice(None))))


@rule("ReduceL1 ReduceL2 ReduceSumSquare")
def _norm(call: Call) -> Range:
    name, apply = call.node.op_type, call.math.apply
    total = call.math.total(
        apply(np.abs if name == "ReduceL1" else np.square, call.x), _most(_reduced(call))
    )
    if name != "ReduceL2":
        return total
    # A kernel that holds the sum in a wider dtype comes back from its overflow.
    most = call.x.size * 2 * math.sqrt(_most(_reduced(call)))
    beyond = call.math.rounded(Range(0.0, min(most, sys.float_info.max)))
    return apply(np.sqrt, total, error=APPROXIMATED) | beyond


@rule("ReduceMean GlobalAveragePool")
def _mean(call: Call) -> Range:
    count = _reduced(call) if call.node.op_type == "ReduceMean" else call.count(0, slice(2, None))
    return call.math.average(call.x, _most(count)) | Range(nan=not count)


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
    return call.math.total(call.math.multiply(call.x | ZERO, call.input(1)), _most(count))


@rule("MatMul")
def _matrix_product(call: Call) -> Range | None:
    source = call.source(0, "Softmax")
    rank = len(shape) if source and (shape := getattr(source.value(0), "shape", None)) else 0
    if source and source.attribute("axis") in (-1, rank - 1) and not call.x.nan:
        # The weights of a row add up to 1, however long it is.
        return call.math.total(call.math.multiply(UNIT, call.input(1)), 2)
    rows = call.lengths(1)
    return _products(call, call.count(0, [-1]) or (rows[-2:][0] if rows else None))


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


def _epsilon(call: Call) -> float:
    return float(call.attribute("epsilon", 1e-5))


def _standardized(call: Call, x: Range, count: float | None, epsilon: float) -> Range | None:
    """x over its root mean square, with or without the mean taken off, is within sqrt(count)."""
    # The statistics may be held in float32 whatever the dtype.
    dtypes = (call.math.dtype, ir.DataType.FLOAT)
    if any(epsilon < float(each.tiny) for each in dtypes):
        return None
    squares = 8 * _most(count) * x.size * x.size
    overflows = call.math.overflows and any(squares > anything_in(each).high for each in dtypes)
    bound = 2 * math.sqrt(_most(count))
    # An infinity or an overflow reaches the root too, which leaves NaN or 0.
    return call.math.rounded(Range(-bound, bound, nan=overflows or not x.is_finite))


def _scaled_and_shifted(call: Call, plain: Range) -> Range:
    return call.math.add(call.math.multiply(plain, call.input(1, _ONE)), call.input(2, ZERO))


@rule("LayerNormalization RMSNormalization")
def _layer_norm(call: Call) -> Range | None:
    count = call.count(0, slice(call.attribute("axis", -1), None))
    plain = _standardized(call, call.x, count, _epsilon(call))
    return plain and _scaled_and_shifted(call, plain)


@rule("InstanceNormalization GroupNormalization")
def _channel_norm(call: Call) -> Range | None:
    """A kernel may fold the scale into the deviation, and the mean into the bias."""
    plain = _standardized(call, call.x, call.count(0, slice(1, None)), _epsilon(call))
    if plain is None or plain.nan:
        return None
    do = call.math
    factor = do.multiply(call.input(1, _ONE), Range(0.0, 2 / math.sqrt(_epsilon(call))))
    size = do.total(do.multiply(call.x | _ONE, factor) | call.input(2, ZERO), 3)
    if not size.is_finite:
        return None
    # The two large terms cancel, and leave their rounding errors.
    error = size.size * float(do.dtype.eps) * 4
    return do.add(_scaled_and_shifted(call, plain), Range(-error, error))


def normalized(x: ir.Value | None, root: Call | None) -> Range | None:
    """The range of x / root, if the root is that of mean(x * x) + epsilon."""
    if root is None or x is None or (total := root.source(0, "Add", "Sum")) is None:
        return None
    mean = total.source(0, "ReduceMean") if len(total.node.inputs) == 2 else None
    square = mean.source(0, "Pow", "Mul") if mean and mean.attribute("keepdims", 1) else None
    if mean is None or square is None or square.value(0) is not x:
        return None
    is_square = (
        square.input(1).number == 2 if square.node.op_type == "Pow" else square.value(1) is x
    )
    if not (is_square and (epsilon := total.input(1)).is_finite):
        return None
    return _standardized(root, root.of(x), _reduced(mean), epsilon.low)
