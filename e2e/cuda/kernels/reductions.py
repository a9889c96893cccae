"""Reductions, running sums and rankings."""

import math

import numpy as np

from e2e.cuda.kernels.call import is_float, kernel, largest, lowest, wide
from e2e.cuda.kernels.elementwise import saturated

_THREADS = 256
# From here on, a long TopK is a stable sort.
_MOST_IN_A_BLOCK = 16 * _THREADS


def _is_matrix(shape, axes):
    """Whether the axes are the leading or the trailing ones. The others go to cuDNN."""
    reduced = [axis in axes for axis, length in enumerate(shape) if length != 1]
    return any(reduced) and reduced in (sorted(reduced), sorted(reduced, reverse=True))


def _total(x, axes):
    """In blocks, so that its error hardly grows with the length."""
    return x.astype(np.float64).sum(axes, keepdims=True)


def _extremum(x, axes, is_max):
    reduce, sign = (np.max, -1) if is_max else (np.min, 1)
    if not is_float(x):
        # Through float64.
        start = lowest(x.dtype) if is_max else largest(x.dtype)
        return saturated(reduce(x, axes, keepdims=True, initial=start), x.dtype)
    # It starts from a finite value, which float16 rounds to an infinity. One element is copied.
    count = math.prod(x.shape[axis] for axis in axes)
    start = sign * (largest(wide(x).dtype) if count > 1 else np.inf)
    return reduce(wide(x), axes, keepdims=True, initial=start)


def _mean(x, axes):
    count, total = math.prod(x.shape[axis] for axis in axes), _total(x, axes)
    if is_float(x) and _is_matrix(x.shape, axes):
        # Both are rounded to the dtype first.
        return wide(total.astype(x.dtype)) / wide(np.array(count).astype(x.dtype))
    return (total.astype(wide(x).dtype) if is_float(x) else total) / count


def _log_sum_exp(x, axes):
    top = wide(x).max(axes, keepdims=True)
    shift = np.where(np.isinf(top), 0, top)
    # Not recorded with a sum beyond float16. By the source, it is rounded to the dtype.
    return np.log(wide(_total(np.exp(wide(x) - shift), axes).astype(x.dtype))) + shift


_REDUCTIONS = {
    "ReduceL1": lambda x, axes: _total(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_total(np.square(wide(x)), axes).astype(wide(x).dtype)),
    "ReduceLogSum": lambda x, axes: np.log(_total(x, axes).astype(x.dtype)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: _extremum(x, axes, is_max=True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: _extremum(x, axes, is_max=False),
    "ReduceProd": lambda x, axes: np.prod(wide(x), axes, keepdims=True),
    "ReduceSum": _total,
    "ReduceSumSquare": lambda x, axes: _total(x * x, axes),
}


@kernel(" ".join(_REDUCTIONS))
def _reduce(call):
    x, op_type, given = call.x, call.node.op_type, call.input(1)
    axes = call.attribute("axes", ()) if given is None else given.ravel().tolist()
    if x.dtype == bool or (not axes and call.attribute("noop_with_empty_axes")):
        return call.on_the_cpu()
    axes = tuple({range(x.ndim)[axis] for axis in axes} or range(x.ndim))
    keeps_axes, is_empty = call.attribute("keepdims", 1), any(x.shape[axis] == 0 for axis in axes)
    if is_empty and not keeps_axes:
        raise RuntimeError("Can't reduce on dim with value of 0 if 'keepdims' is false.")
    if is_empty and op_type not in ("ReduceMax", "ReduceMin", "ReduceProd"):
        return [_total(x, axes).astype(x.dtype)]
    if not is_float(x) and op_type not in ("ReduceMax", "ReduceMin"):
        return call.on_the_cpu()
    y = _REDUCTIONS[op_type](x, axes).astype(x.dtype)
    return [y if keeps_axes else y.squeeze(axes)]


@kernel("ArgMax ArgMin")
def _arg(call):
    """The last axis has a kernel like the CPU's. The others go to cuDNN."""
    x, axis = wide(call.x), call.attribute("axis", 0)
    if axis in (-1, x.ndim - 1) or call.attribute("select_last_index") or not x.size:
        return call.on_the_cpu()
    keys = x if call.node.op_type == "ArgMax" else -x
    keeps_axis = bool(call.attribute("keepdims", 1))
    is_lost = (keys == -np.inf).all(axis, keepdims=keeps_axis) & (x.shape[axis] > 1)
    return [np.where(is_lost, 2**31 - 1, keys.argmax(axis, keepdims=keeps_axis))]


@kernel("CumSum")
def _running_sum(call):
    """It adds in the input's dtype."""
    axis = call.input(1).item()
    x = np.flip(call.x, axis) if call.attribute("reverse") else call.x
    y = np.add.accumulate(x, axis, dtype=x.dtype)
    if call.attribute("exclusive") and y.size:
        y = np.roll(y, 1, axis)
        np.moveaxis(y, axis, 0)[0] = 0
    return [np.flip(y, axis) if call.attribute("reverse") else y]


def _ranked(keys, is_largest):
    """Ties keep their order. A NaN comes last either way, which stands for any disorder."""
    descending = -keys if is_float(keys) else ~keys
    return np.argsort(descending if is_largest else keys, kind="stable")


def _top_k_of_a_row(row, k, is_largest, padding):
    """Indices into the row. One beyond it is that of the padding."""
    length = len(row)
    if k > _MOST_IN_A_BLOCK:
        return _ranked(row, is_largest)[:k]
    if length <= _THREADS:
        slots = np.arange(2 ** (length - 1).bit_length())
    else:
        # Each thread gathers every 256th element, and pads its share of those that were chosen.
        by_thread = np.argsort(np.arange(length) % _THREADS, kind="stable")
        chosen = by_thread[np.sort(_ranked(row[by_thread], is_largest)[:k])]
        room = max(2 * _THREADS, 2 ** (k - 1).bit_length())
        slots = np.r_[chosen, np.full(room - k, 2**40)].reshape(-1, _THREADS).T.ravel()
    keys = np.where(slots < length, row[slots.clip(max=length - 1)], padding)
    return slots[_ranked(keys, is_largest)[:k]]


@kernel("TopK")
def _top_k(call):
    """Its padding is finite, and goes before an infinity."""
    x, k, axis = call.x, call.input(1).item(), call.attribute("axis", -1)
    if not (x.size and 0 < k <= x.shape[axis]):
        return call.on_the_cpu()
    is_largest, length = call.attribute("largest", 1), x.shape[axis]
    padding = np.array((lowest if is_largest else largest)(x.dtype), x.dtype)
    indices = np.apply_along_axis(_top_k_of_a_row, axis, wide(x), k, is_largest, wide(padding))
    values = np.take_along_axis(x, indices.clip(max=length - 1), axis)
    return [np.where(indices < length, values, padding), indices]


@kernel("Softmax LogSoftmax")
def _softmax(call):
    """Its exponential is float32's in any dtype, and its logarithm joins the maximum first."""
    if call.opset < 13 or not call.x.size:
        return call.on_the_cpu()
    x, axis = wide(call.x), call.attribute("axis", -1)
    top = x.max(axis, keepdims=True)
    powers = np.exp((x - top).astype(np.float32).astype(np.float64)).astype(np.float32)
    total = _total(powers, axis).astype(x.dtype)
    if call.node.op_type == "Softmax":
        return [(powers / total).astype(call.x.dtype)]
    # A long row has another kernel.
    is_long = x.shape[axis] > 1024
    y = (x - top) - np.log(total) if is_long else x - (top + np.log(total))
    return [y.astype(call.x.dtype)]
