"""Torch's rules for the dtypes and axes of operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import cast, ints, rounds_once, size_of
from onnxscript_nanfix.formulas.shortcuts import or_shorter
from onnxscript_nanfix.formulas.tracing import BOOL, FLOAT, INT64, Tensor, op
from onnxscript_nanfix.graphs.typing import joined, kind

_COMPARABLE = {
    BOOL: ir.DataType.INT32,
    ir.DataType.INT16: ir.DataType.INT32,
    ir.DataType.BFLOAT16: FLOAT,
}


def result_dtype(*operands: Any) -> ir.DataType:
    """`torch.result_type`: 0-d tensors, then numbers, count only if they are of a higher kind."""
    tensors = [each for each in operands if isinstance(each, ir.Value)]
    number_dtypes = {bool: BOOL, int: INT64, float: FLOAT}
    tiers: list[list[Any]] = [
        [each.dtype for each in tensors if rank(each) > 0],
        [each.dtype for each in tensors if rank(each) == 0],
        [number_dtypes[type(each)] for each in operands if type(each) in number_dtypes],
    ]
    return max((functools.reduce(joined, tier) for tier in tiers if tier), key=kind)


def promoted(*operands: Any, to_float: bool = False) -> list[Any]:
    """The operands as tensors of their common dtype. The exporter does this only for some ops."""
    dtype = result_dtype(*operands)
    if to_float and not dtype.is_floating_point():
        dtype = FLOAT
    return [None if each is None else _cast_operand(each, dtype) for each in operands]


def _cast_operand(operand: Any, dtype: ir.DataType) -> Tensor:
    result = cast(operand, dtype)
    if getattr(operand, "shape", None) is not None:
        result.shape = operand.shape
    return result


def rank(x: Any) -> int:
    return len(x.shape)


def per_axis(sizes: Sequence[int] | int, dims: int) -> list[int]:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * dims if len(given) == 1 else given


def is_float(x: Tensor) -> bool:
    return bool(x.dtype.is_floating_point())


def reduced_axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """The axes that `dim` names, counted from the front. None and [] name all of them."""
    dims = [dim] if isinstance(dim, int) else dim or range(rank(x))
    # A 0-d tensor accepts dim 0 and -1, and has no axis to reduce.
    return [each % rank(x) for each in dims] if rank(x) else []


def static_size(x: Tensor, axis: int) -> int | None:
    """The length of an axis, or None if it is dynamic."""
    size = x.shape[axis]
    return size if isinstance(size, int) else None


def named_dtype(dtype: int | None, otherwise: ir.DataType) -> ir.DataType:
    """The dtype that a `dtype=` argument asks for. The exporter passes None as -1."""
    return otherwise if dtype is None or dtype == -1 else ir.DataType(dtype)


def as_dtype(x: Tensor, dtype: int | None) -> Tensor:
    """x in the dtype that a `dtype=` argument asks for, if it asks for one."""
    return x if dtype is None or dtype == -1 else _cast_operand(x, ir.DataType(dtype))


def as_accumulator(x: Tensor, dtype: int | None) -> Tensor:
    """`as_dtype` for a sum or a product, which by default takes integers as int64."""
    return as_dtype(x, INT64 if dtype in (None, -1) and not is_float(x) else dtype)


def at_least_1d(x: Tensor) -> Tensor:
    """A 0-d tensor as a vector, whose one axis is the dim 0 or -1 that torch accepts for it."""
    if rank(x):
        return x
    vector = op.Unsqueeze(x, ints(0))
    vector.shape = ir.Shape([1])
    return vector


def in_rank_of(x: Tensor, result: Tensor) -> Tensor:
    """Undo `at_least_1d(x)` on a result."""
    return result if rank(x) else op.Squeeze(result)


def comparable(x: Tensor) -> Tensor:
    """x in a dtype that reductions and sorts take at every opset."""
    return _cast_operand(x, _COMPARABLE.get(x.dtype, x.dtype))


def elementwise(formula: Callable[..., Tensor], *operands: Any, **attributes: Any) -> Tensor:
    """Apply a formula as eager does: to floats of one dtype, 16-bit ones computed in float32."""
    return rounds_once(formula)(*promoted(*operands, to_float=True), **attributes)


def unwrapped(index: Tensor, x: Tensor, axis: int, *, ignored: int | None = None) -> Tensor:
    """An index that eager rejects if it is negative. ONNX would count that from the end, so it
    becomes one past the end, which the runtime rejects too. Only `ignored` may be negative."""
    if not index.dtype.is_signed() or not rank(x):
        return index
    length = static_size(x, axis)
    beyond = cast(op.Squeeze(size_of(x, axis)) if length is None else length, index.dtype)
    is_negative = index < 0
    if ignored is not None and ignored < 0:
        is_negative = op.And(is_negative, op.Not(op.Equal(index, ignored)))
    elif ignored is not None:
        beyond = beyond + (ignored + 1)
    result = op.Where(is_negative, beyond, index)
    result.shape = index.shape
    return or_shorter(result, lambda given: op.Identity if given.low >= 0 else None, index)
