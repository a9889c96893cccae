"""Small steps that formulas of every family share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.tracing import (
    FLOAT,
    HALVES,
    INT64,
    Tensor,
    constant,
    known_lengths,
    op,
    whole_numbers_of,
)

INF = math.inf
NAN = math.nan
# With equal terms, which is the worst case, a float32 sum errs by 1e-8 times its length.
LONGEST_SUM = 2**12
# The symptoms of a TopK that is not stable.
ANY_TIES = "ties long_ties"


def cast(x: Any, dtype: ir.DataType) -> Tensor:
    """A value or a number in the given dtype, with no node if it has that dtype already."""
    return x if getattr(x, "dtype", None) == dtype else op.Cast(x, to=dtype)


def ints(*values: int) -> Tensor:
    return constant(values, INT64)


def vector(size: Any) -> Tensor:
    """A number, a 0-d value or a vector of one element, as such a vector of int64."""
    return ints(size) if isinstance(size, int) else op.Reshape(cast(size, INT64), ints(1))


def widened(x: Any) -> Tensor:
    """A 16-bit float as float32, in which eager computes it; anything else as it is."""
    return cast(x, FLOAT) if x.dtype in HALVES else x


def rounded_to(x: Tensor, dtype: ir.DataType) -> Tensor:
    """A float32 with only the digits of a 16-bit float, by Veltkamp's splitting.

    A runtime may skip a pair of casts.
    """
    if dtype not in HALVES:
        return x
    spread = x * (2 ** (23 - dtype.mantissa_bitwidth) + 1)
    return op.Where(op.Abs(spread) < INF, spread - (spread - x), x)


def rounds_once(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compute 16-bit floats in float32, and round the result to the first operand's dtype."""

    @functools.wraps(formula)
    def run(x: Tensor, *others: Any, **attributes: Any) -> Tensor:
        others = tuple(widened(each) if isinstance(each, ir.Value) else each for each in others)
        wide = widened(x)
        # A guard inside may be needed only for some shapes.
        wide.shape = x.shape
        return cast(formula(wide, *others, **attributes), x.dtype)

    return run


def may_be_odd(x: Tensor) -> bool:
    """Of its number of elements."""
    return all(length is None or length % 2 for length in known_lengths(x) or ())


def select(condition: Tensor, a: Any, b: Any, dtype: ir.DataType) -> Tensor:
    """`Where` for branches that may both be numbers."""
    return op.Where(condition, cast(a, dtype), cast(b, dtype))


def arange(length: Tensor) -> Tensor:
    """0, 1, ..., length - 1, for a length with one element."""
    return op.Range(0, op.Squeeze(length), 1)


def size_of(x: Tensor, axis: int) -> Tensor:
    """The length of one axis, as a vector of one element."""
    return op.Shape(x, start=axis, end=None if axis == -1 else axis + 1)


def sliced(x: Tensor, axis: int, start: Any = 0, end: Any = 2**63 - 1, step: int = 1) -> Tensor:
    """`x[start:end:step]` along one axis. The bounds are integers or vectors of one element."""
    start, end = (ints(bound) if isinstance(bound, int) else bound for bound in (start, end))
    return op.Slice(x, start, end, ints(axis), ints(step))


def length_of(x: Tensor, axis: int) -> Tensor:
    """As `size_of`, but a constant where it can be: TVM and tract compute little from a shape."""
    length = lengths[axis] if (lengths := known_lengths(x)) else None
    # Not Shape's own `start`, which comes with opset 15.
    return op.Gather(op.Shape(x), ints(axis)) if length is None else ints(length)


def shape_of(x: Tensor) -> Tensor:
    """A constant where it can be, for the same reason."""
    lengths = known_lengths(x)
    return op.Shape(x) if lengths is None or None in lengths else constant(lengths, INT64)


def along(x: Tensor, axis: int, values: Tensor) -> Tensor:
    """A vector, ready to broadcast along an axis of x."""
    if not x.shape:
        return op.Reshape(values, 1 - one_at(x, axis) * 2)
    return op.Reshape(values, ints(-1, *[1] * (len(x.shape) - 1 - axis % len(x.shape))))


def one_at(x: Tensor, axis: int) -> Tensor:
    """A number for each axis of x, whose rank need not be known: 1 for this axis, else 0."""
    rank = op.Size(op.Shape(x))
    # Without the Squeeze in `arange`, ONNX Runtime 1.32 takes this rank for the size of x.
    return cast(op.Equal(arange(rank), rank + axis if axis < 0 else axis), INT64)


def padded(x: Tensor, axis: int, before: Any, after: Any, value: float = 0) -> Tensor:
    """Along one axis. Pad's own `axes` is not used, since ONNX Runtime's optimizer overlooks it."""
    here = one_at(x, axis)
    return op.Pad(x, op.Concat(here * before, here * after, axis=0), cast(value, x.dtype))


def without_axes(x: Tensor, axes: Any, noop_with_empty_axes: int = 0) -> Tensor:
    """The result of a reduction over these axes that has kept them, as if it hadn't."""
    if given := whole_numbers_of(axes):
        return op.Squeeze(x, ints(*given))
    if axes is None or given == []:
        return x if noop_with_empty_axes else op.Squeeze(x)
    if not noop_with_empty_axes:
        # Given no axes, Squeeze takes all too.
        return op.Squeeze(x, axes)
    # With one more in front, there are always some.
    shifted = op.Concat(ints(0), op.Where(axes < 0, axes, axes + 1), axis=0)
    return op.Squeeze(op.Unsqueeze(x, ints(0)), shifted)


def swapped(x: Tensor, rank: int, first: int, second: int) -> Tensor:
    order = list(range(rank))
    order[first], order[second] = order[second], order[first]
    return x if order == sorted(order) else op.Transpose(x, perm=order)


def polynomial(x: Tensor, coefficients: Sequence[Tensor | float]) -> Tensor:
    """c[0] + c[1] x + c[2] x^2 + ..., by Horner's rule."""
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]
