"""The range and the data of a stored tensor, read a piece at a time."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.graphs.intervals import EXACT, Arithmetic, Range, anything_in, is_whole
from onnxscript_nanfix.graphs.typing import FLOATS, HALVES

_PIECE, _LARGEST_WHOLE = 1 << 22, 1 << 26


def _pieces(tensor: ir.TensorProtocol) -> Iterator[np.ndarray]:
    starts = range(0, max(tensor.size, 1), _PIECE)
    if not isinstance(tensor, ir.ExternalTensor):
        flat = tensor.numpy().reshape(-1)
        yield from (flat[start : start + _PIECE] for start in starts)
        return
    # Read, since the pages of a mapped file would stay in the process's memory.
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset or 0)
        for start in starts:
            size = min(_PIECE, tensor.size - start) * int(tensor.dtype.itemsize)
            if len(data := file.read(size)) < size:
                raise ValueError(f"{tensor.path} ends inside the tensor {tensor.name!r}.")
            yield np.frombuffer(data, tensor.dtype.numpy())


def has_data(tensor: ir.TensorProtocol | None) -> bool:
    """A model may be exported with fake weights, or on the meta device, and get real ones later."""
    raw = getattr(tensor, "raw", None)
    return not (tensor is None or "Fake" in type(raw).__name__ or getattr(raw, "is_meta", False))


def _is_readable(tensor: ir.TensorProtocol) -> bool:
    dtype = tensor.dtype
    is_plain = dtype in FLOATS or (is_whole(dtype) and dtype.bitwidth >= 8)
    is_absent = isinstance(tensor, ir.ExternalTensor) and not (
        tensor.base_dir and os.path.isfile(tensor.path)
    )
    return is_plain and not is_absent and has_data(tensor)


def _wide_pieces(tensor: ir.TensorProtocol) -> Iterator[np.ndarray]:
    return (x.astype(np.float32) if tensor.dtype in HALVES else x for x in _pieces(tensor))


def range_of(tensor: ir.TensorProtocol) -> Range:
    """Anything in its dtype, if its data is not at hand."""
    if not _is_readable(tensor):
        return anything_in(tensor.dtype)
    found = functools.reduce(operator.or_, map(Range.of, _wide_pieces(tensor)))
    return Arithmetic(tensor.dtype).rounded(found, EXACT)


def array_of(tensor: ir.TensorProtocol) -> np.ndarray | None:
    """With 16-bit floats widened. None if its data is not at hand, or too large to hold."""
    if not _is_readable(tensor) or tensor.size > _LARGEST_WHOLE:
        return None
    return np.concatenate(list(_wide_pieces(tensor))).reshape(tensor.shape.numpy())


def size_of_weights(model: ir.Model) -> int:
    weights = (x.const_value for graph in model.graphs() for x in graph.initializers.values())
    return sum(each.nbytes for each in weights if each is not None)
