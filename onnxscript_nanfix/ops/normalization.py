"""Normalization layers. Where the stock nodes are right, they stay, for the runtimes' fusions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import LONGEST_SUM, cast, ints, size_of, vector, widened
from onnxscript_nanfix.formulas.tracing import (
    DOUBLE,
    HALVES,
    INT64,
    Tensor,
    constant,
    immune,
    op,
    tracer,
)
from onnxscript_nanfix.ops._binding import stock
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import rank

BATCH_NORM = declare(
    "batch_norm",
    "In training mode, batch norm uses its running statistics and not the batch's.",
    Witness("F.batch_norm(x, m.clone(), m + 1, training=True)", {"x": [[1.0], [4.0]], "m": [0.0]}),
    ulp=16,
)

NORMALIZATION = declare(
    "normalization",
    "Layer, group, instance and RMS norm fail in float64 or in mixed dtypes, and drift when long.",
    Witness("F.group_norm(x, 1)", {"x": [[[1.0, 4.0]]]}, "float64"),
    ulp=16,
)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    # An axis at a time, since the error of a sum grows with its length.
    return functools.reduce(lambda y, axis: op.ReduceMean(y, ints(axis)), reversed(axes), x)


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = _mean(x, axes)
    deviation = x - mean
    return mean, _mean(deviation * deviation, axes)


def _fits_node(x: Tensor, sizes: Sequence[Any], longest: int = 4 * LONGEST_SUM) -> bool:
    """Whether the fused node, which has one long sum, is accurate over axes of these sizes."""
    is_short = all(isinstance(size, int) for size in sizes) and math.prod(sizes) <= longest
    return is_short and x.dtype != DOUBLE and 0 not in x.shape


def _fits_last_axes_node(x: Tensor, count: int) -> bool:
    """The same for a layer or RMS norm, whose terms lie side by side and are added in lanes."""
    sizes = x.shape[rank(x) - count :]
    return x.dtype != DOUBLE and (0 in x.shape or _fits_node(x, sizes, 16 * LONGEST_SUM))


def _is_mixed(x: Tensor, *parameters: Tensor | None) -> bool:
    """Eager takes a 16-bit input with float32 parameters, and computes in float32."""
    return any(each is not None and each.dtype != x.dtype for each in parameters)


def _in_float32(x: Tensor) -> Tensor:
    wide = widened(x)
    wide.shape = x.shape
    return wide


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return op.Reciprocal(op.Sqrt(variance + eps))


def _scaled(
    x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """(x - mean) * scale * weight + bias, gathered as eager does into one factor and one term."""
    factor = scale if weight is None else scale * weight
    term = -(mean * factor)
    return x * factor + (term if bias is None else term + bias)


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    """Per-channel vectors, ready to broadcast against x."""
    shape, dtype = [-1] + [1] * (rank(x) - 2), widened(x).dtype
    return [None if v is None else op.Reshape(cast(v, dtype), ints(*shape)) for v in vectors]


@translates(BATCH_NORM, "_native_batch_norm_legit_functional")
def aten__native_batch_norm_legit_functional(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    parameters = (weight, bias, running_mean, running_var)
    dtype = next((each.dtype for each in parameters if each is not None), input.dtype)
    x, (w, b, mean, variance) = widened(input), _by_channel(input, *parameters)
    if not training:
        if input.dtype == DOUBLE:
            output = _scaled(x, mean, _inverse_deviation(variance, eps), w, b)
        else:
            given = _in_float32(input) if _is_mixed(input, *parameters) else input
            output = stock("aten::native_batch_norm")(given, *parameters, False, momentum, eps)[0]
            output = cast(output, input.dtype)
        return output, constant([], dtype), constant([], dtype), running_mean, running_var

    def per_channel(statistic: Tensor) -> Tensor:
        return cast(op.Reshape(statistic, ints(-1)), dtype)

    def updated(running: Tensor | None, batch: Tensor) -> Tensor | None:
        return None if running is None else per_channel(running * (1 - momentum) + batch * momentum)

    batch_mean, batch_variance = _moments(x, [0, *range(2, rank(input))])
    scale = _inverse_deviation(batch_variance, eps)
    count = cast(op.Size(x) / size_of(x, 1), x.dtype)
    return (
        cast(_scaled(x, batch_mean, scale, w, b), input.dtype),
        per_channel(batch_mean),
        per_channel(scale),
        updated(mean, batch_mean),
        updated(variance, batch_variance * (count / (count - 1))),
    )


def aten_native_batch_norm(*args: Any) -> tuple[Tensor, ...]:
    return aten__native_batch_norm_legit_functional(*args)[:3]


@translates(BATCH_NORM, "_native_batch_norm_legit.no_stats")
def aten__native_batch_norm_legit_no_stats(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    return aten_native_batch_norm(input, weight, bias, None, None, training, momentum, eps)


@translates(BATCH_NORM, "_native_batch_norm_legit_no_training")
def aten__native_batch_norm_legit_no_training(*args: Any) -> tuple[Tensor, ...]:
    *tensors, momentum, eps = args
    return aten_native_batch_norm(*tensors, False, momentum, eps)


@translates(NORMALIZATION, "native_layer_norm")
def aten_native_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    x = _in_float32(input) if _is_mixed(input, weight, bias) else input
    if _fits_last_axes_node(x, len(normalized_shape)):
        node = stock("aten::native_layer_norm")
        output, mean, scale = node(x, normalized_shape, weight, bias, eps)
    else:
        x = widened(x)
        mean, variance = _moments(x, range(-len(normalized_shape), 0))
        scale = _inverse_deviation(variance, eps)
        output = (x - mean) * scale
        output = output if weight is None else output * widened(weight)
        output = output if bias is None else output + widened(bias)
    dtype = (input if weight is None else weight).dtype
    return cast(output, input.dtype), cast(mean, dtype), cast(scale, dtype)


@translates(NORMALIZATION, "layer_norm")
def aten_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    if _fits_last_axes_node(input, len(normalized_shape)) and not _is_mixed(input, weight, bias):
        return stock("aten::layer_norm")(input, normalized_shape, weight, bias, eps)
    return aten_native_layer_norm(input, normalized_shape, weight, bias, eps)[0]


def _group_sizes(x: Tensor, groups: Any) -> list[Any]:
    channels, *others = x.shape[1:]
    members = channels // groups if isinstance(channels, int) and isinstance(groups, int) else 1
    return (
        [*others[:-1], others[-1] * members if isinstance(others[-1], int) else others[-1]]
        if others
        else [members]
    )


def _by_groups(x: Tensor, groups: Any) -> AbstractContextManager[None]:
    """The node's operand is a reshaped x, whose lengths a guard wouldn't know."""
    has_several = math.prod(_group_sizes(x, groups)) > 1
    return immune("InstanceNormalization", "single" if has_several else "")


def _grouped(x: Tensor, groups: Tensor) -> Tensor:
    """[batch, groups, members, ...]. `groups` is a vector of one element."""
    sizes = size_of(x, 0), groups, size_of(x, 1) / groups, op.Shape(x, start=2)
    return op.Reshape(x, op.Concat(*sizes, axis=0), allowzero=True)


def _fits_layer_norm(x: Tensor, groups: Any, *parameters: Tensor | None) -> bool:
    """Whether 16-bit groups go through LayerNormalization, which takes longer sums than the others.

    On CUDA it takes any, and has a kernel in every opset.
    """
    sizes = _group_sizes(x, groups)
    if x.dtype not in HALVES or _is_mixed(x, *parameters) or 0 in x.shape or sizes == [1]:
        return False
    is_too_long_for_others = not _fits_node(x, sizes) and _fits_node(x, sizes, 16 * LONGEST_SUM)
    return tracer().is_for_cuda or is_too_long_for_others


def _as_layer_norm(
    x: Tensor, groups: Any, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    grouped = _grouped(x, vector(groups))
    ones = op.Expand(cast(1, x.dtype), op.Shape(grouped, start=2))
    plain = op.LayerNormalization(grouped, ones, axis=2, epsilon=eps)[0]
    output, channels = op.Reshape(plain, op.Shape(x), allowzero=True), [-1] + [1] * (rank(x) - 2)
    output = output if weight is None else output * op.Reshape(weight, ints(*channels))
    return output if bias is None else output + op.Reshape(bias, ints(*channels))


def _group_norm(
    input: Tensor, groups: Any, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, groups = widened(input), op.Reshape(cast(groups, INT64), ints(1))
    members, inner = size_of(x, 1) / groups, range(2, rank(input) + 1)
    grouped = _grouped(x, groups)
    # Taken about a first estimate, which leaves small terms to sum.
    estimate = _mean(grouped, inner)
    excess, variance = _moments(grouped - estimate, inner)
    mean = estimate + excess
    scale = _inverse_deviation(variance, eps)
    by_group = op.Concat(groups, members, ints(*[1] * (len(inner) - 1)), axis=0)
    w, b = (v if v is None else op.Reshape(cast(v, x.dtype), by_group) for v in (weight, bias))
    output = op.Reshape(_scaled(grouped, mean, scale, w, b), op.Shape(x), allowzero=True)
    dtype = (input if weight is None else weight).dtype
    mean, scale = (cast(op.Squeeze(each, ints(*inner)), dtype) for each in (mean, scale))
    return cast(output, input.dtype), mean, scale


@translates(NORMALIZATION, "native_group_norm")
def aten_native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: Any,
    C: Any,
    HxW: Any,
    group: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    output, mean, scale = _group_norm(input, group, weight, bias, eps)
    if _fits_layer_norm(input, group, weight, bias):
        output = _as_layer_norm(input, group, weight, bias, eps)
    elif _fits_node(input, _group_sizes(input, group)) and not _is_mixed(input, weight, bias):
        with _by_groups(input, group):
            output = stock("aten::native_group_norm")(input, weight, bias, N, C, HxW, group, eps)[0]
    return output, mean, scale


@translates(NORMALIZATION, "group_norm")
def aten_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    if _fits_layer_norm(input, num_groups, weight, bias):
        return _as_layer_norm(input, num_groups, weight, bias, eps)
    if _fits_node(input, _group_sizes(input, num_groups)) and not _is_mixed(input, weight, bias):
        with _by_groups(input, num_groups):
            return stock("aten::group_norm")(input, num_groups, weight, bias, eps)
    return _group_norm(input, num_groups, weight, bias, eps)[0]


@translates(NORMALIZATION, "instance_norm")
def aten_instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    parameters = (weight, bias, running_mean, running_var)
    if not use_input_stats:
        return aten_native_batch_norm(input, *parameters, False, momentum, eps)[0]
    if _fits_layer_norm(input, input.shape[1], weight, bias):
        return _as_layer_norm(input, size_of(input, 1), weight, bias, eps)
    if _fits_node(input, input.shape[2:]) and not _is_mixed(input, weight, bias):
        return stock("aten::instance_norm")(input, *parameters, True, momentum, eps)
    return _group_norm(input, size_of(input, 1), weight, bias, eps)[0]


@translates(NORMALIZATION, "rms_norm")
def aten_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    fits = _fits_last_axes_node(input, len(normalized_shape)) and not _is_mixed(input, weight)
    if tracer().opset >= 23 and fits:
        return stock("aten::rms_norm")(input, normalized_shape, weight, eps)
    x = widened(input)
    squares = op.ReduceMean(op.Pow(x, cast(2, x.dtype)), ints(*range(-len(normalized_shape), 0)))
    output = x * _inverse_deviation(squares, float(x.dtype.eps) if eps is None else eps)
    return cast(output if weight is None else output * cast(weight, x.dtype), input.dtype)


@translates(BATCH_NORM, "_batch_norm_with_update_functional")
def aten__batch_norm_with_update_functional(*args: Any) -> tuple[Tensor, ...]:
    *tensors, momentum, eps = args
    results = aten__native_batch_norm_legit_functional(*tensors, True, momentum, eps)  # type: ignore[call-arg]
    return *results[:3], constant([], ir.DataType.UINT8), *results[3:]
