"""A runner with the faults that were read from ONNX Runtime's CUDA kernels: `targets/read.py`."""

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

THREADS = 256


def _top_k_of_a_row(row, k, largest):
    length, order = len(row), np.arange(len(row))
    if length > THREADS:
        # Each thread gathers every 256th element.
        order = np.argsort(order % THREADS, kind="stable")
    limits = np.iinfo(row.dtype) if row.dtype.kind == "i" else np.finfo(row.dtype)
    padding = np.full(
        2 ** (length - 1).bit_length() - length, limits.min if largest else limits.max
    )
    order = np.r_[order, length + np.arange(len(padding))]
    keys = np.r_[row, padding.astype(row.dtype)][order]
    # Reversed twice, so that ties keep their order.
    ranked = np.argsort(keys[::-1] if largest else keys, kind="stable")
    return order[len(keys) - 1 - ranked[::-1] if largest else ranked][:k]


class TopK(OpRun):
    def _run(self, x, k, axis=-1, largest=1, sorted=1):
        indices = np.apply_along_axis(_top_k_of_a_row, axis, x, k.item(), largest)
        return np.take_along_axis(x, indices.clip(max=x.shape[axis] - 1), axis), indices


class Sign(OpRun):
    def _run(self, x):
        return ((x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),)


class CumSum(OpRun):
    def _run(self, x, axis, exclusive=0, reverse=0):
        assert not (exclusive or reverse)
        return (np.add.accumulate(x, axis.item(), dtype=x.dtype),)


class ReduceSumSquare(OpRun):
    def _run(self, x, axes=None, keepdims=1, noop_with_empty_axes=0):
        axes = None if axes is None else tuple(axes)
        wide = np.promote_types(x.dtype, np.float32)
        return (np.sum(x * x, axes, wide, keepdims=bool(keepdims)).astype(x.dtype),)


@np.errstate(all="ignore")
def run(model, feeds):
    return ReferenceEvaluator(model, new_ops=[TopK, Sign, CumSum, ReduceSumSquare]).run(None, feeds)
