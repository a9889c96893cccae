"""How long the rows of a tensor can be behind a norm, which intervals can't see.

Each element of a normalized row may reach sqrt(n), but not all at once: that is the length of the
whole row. By Cauchy and Schwarz, its product with a column is then within sqrt(n) times the
column's length.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.graphs.intervals import ZERO, Range
from onnxscript_nanfix.graphs.typing import last_length
from onnxscript_nanfix.passes.ranges import norms
from onnxscript_nanfix.passes.ranges._rule import Call

# For the rounding of one step. A product of float16 is taken to add its terms up in float32.
_SLACK = 1 + 2.0**-7
_SUBNORMAL = 2.0**-14
# Each row of their result is one of their operand, if the last axis keeps its length.
_KEEPING_ROWS = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand")


@dataclasses.dataclass(frozen=True)
class _Ellipsoid:
    """Each finite row is at most `offsets` away from `radii * u`, for some u no longer than 1."""

    radii: np.ndarray
    offsets: np.ndarray

    def then(self, factor: np.ndarray | float = 1, shift: np.ndarray | float = 0) -> _Ellipsoid:
        offsets = (self.offsets * np.abs(factor) + np.abs(shift)) * _SLACK + _SUBNORMAL
        return _Ellipsoid(self.radii * np.abs(factor) * _SLACK, offsets)

    def around(self, other: _Ellipsoid) -> _Ellipsoid:
        """One that holds both."""
        radii, offsets = (
            np.maximum(self.radii, other.radii),
            np.maximum(self.offsets, other.offsets),
        )
        return _Ellipsoid(radii, offsets)


def _per_feature(call: Call, position: int, count: int, default: float) -> np.ndarray | None:
    """The largest magnitude that an operand has for each feature."""
    if (value := call.value(position)) is None:
        return np.full(count, default)
    is_vector = value.shape is not None and list(value.shape) == [count]
    if is_vector and (array := call.array(position)) is not None:
        return np.abs(array) if np.isfinite(array).all() else None
    known = call.input(position)
    return None if known.inf else np.full(count, known.size)


def _keeps_rows(call: Call) -> bool:
    """Whether the node only rearranges or picks whole rows of its first operand."""
    op_type, x, y = call.node.op_type, call.value(0), call.node.outputs[0]
    if x is None or x.shape is None or x.dtype is None or not x.dtype.is_floating_point():
        return False
    last = len(x.shape) - 1
    if op_type == "Transpose":
        return list(call.attribute("perm", [0]))[-1] == last
    if op_type == "Gather":
        return call.attribute("axis", 0) not in (-1, last)
    if op_type == "Slice":
        axes = call.array(3)
        return axes is not None and {-1, last}.isdisjoint(axes.tolist())
    is_as_long = last_length(x) is not None and last_length(x) == last_length(y)
    return is_as_long and op_type in (*_KEEPING_ROWS, "Split")


def _pads_whole_rows(call: Call) -> bool:
    pads = call.array(1)
    is_plain = pads is not None and call.value(3) is None and pads.size > 0
    return is_plain and not pads.reshape(2, -1)[:, -1].any()  # type: ignore[union-attr]


def _ellipsoid(call: Call | None) -> _Ellipsoid | None:
    if call is None or (count := last_length(call.node.outputs[0])) is None:
        return None
    op_type = call.node.op_type
    if norms.is_over_the_last_axis(call):
        unit = _Ellipsoid(np.full(count, math.sqrt(count)), np.zeros(count)).then()
        if op_type in ("Mul", "Div"):
            return unit
        scale, bias = _per_feature(call, 1, count, 1), _per_feature(call, 2, count, 0)
        return None if scale is None or bias is None else unit.then(scale, bias)
    if _keeps_rows(call):
        found = _ellipsoid(call.maker(0))
        return found and found.then()
    if op_type == "Concat" and all(last_length(each) == count for each in call.node.inputs):
        found = _ellipsoid(call.maker(0))
        for position in range(1, len(call.node.inputs)):
            piece = found and _ellipsoid(call.maker(position))
            found = piece and found and found.around(piece)
        return found
    if op_type == "Pad" and call.input(2, ZERO) == ZERO and _pads_whole_rows(call):
        return _ellipsoid(call.maker(0))
    for position in (0, 1) if op_type in ("Add", "Mul") else ():
        if last_length(call.value(position)) == count and (x := _ellipsoid(call.maker(position))):
            other = _per_feature(call, 1 - position, count, 0)
            return None if other is None else x.then(*([other] if op_type == "Mul" else [1, other]))
    return None


def _projection(call: Call) -> tuple[np.ndarray, np.ndarray] | None:
    """For rows of `u @ matrix`, with a u no longer than 1, and how far each column may be off."""
    if call.attribute("transA"):
        return None
    if (x := _ellipsoid(call.maker(0))) is None or (matrix := call.array(1)) is None:
        return None
    matrix = matrix.T if call.attribute("transB") else matrix
    if matrix.ndim != 2 or len(matrix) != len(x.radii):
        return None
    x = x.then()
    offsets = x.offsets.astype(np.float32) @ np.abs(matrix)
    return (
        (x.radii.astype(np.float32)[:, None] * matrix, offsets)
        if np.isfinite(offsets).all()
        else None
    )


def product(call: Call) -> Range | None:
    """The range of a product of matrices, if its first operand comes from a norm."""
    # The other dtypes have too much room to be worth a second reading of the weights.
    if call.math.dtype != ir.DataType.FLOAT16 or call.x.inf or (found := _projection(call)) is None:
        return None
    matrix, offsets = found
    size = float((np.sqrt(np.einsum("ij,ij->j", matrix, matrix)) + offsets).max(initial=0))
    return call.math.rounded(Range(-size, size, call.x.nan))


def _of_blocks(call: Call, width: int) -> float | None:
    """The largest singular value of a block of columns bounds the length of its part of a row."""
    if call.attribute("alpha", 1) != 1 or (found := _projection(call)) is None:
        return None
    matrix, offsets = found
    blocks = matrix.T.reshape(-1, width, len(matrix))
    stretches = np.sqrt(np.linalg.eigvalsh(blocks @ blocks.swapaxes(1, 2))[:, -1].clip(0))
    bias = 0.0 if call.value(2) is None else call.input(2).size * abs(call.attribute("beta", 1))
    offsets = np.linalg.norm(offsets.reshape(-1, width) + bias, axis=1)
    return float((stretches + offsets).max())


def _through(call: Call, width: int, of: Callable[[int, int], float]) -> float | None:
    """`of` gives the length of an operand's blocks."""
    op_type, count = call.node.op_type, last_length(call.node.outputs[0])
    counts = [last_length(each) for each in call.node.inputs]
    if count is None or not count or count % width:
        return None
    if op_type in ("MatMul", "Gemm"):
        return _of_blocks(call, width)
    if op_type == "Neg" or _keeps_rows(call):
        return of(0, width)
    if op_type in ("Add", "Sub"):
        return of(0, width) + of(1, width)
    if op_type == "Mul":
        return min(of(0, width) * call.input(1).size, of(1, width) * call.input(0).size)
    if op_type == "Concat" and all(each == count for each in counts):
        return max(of(position, width) for position in range(len(counts)))
    if op_type == "Concat" and count == width and None not in counts:
        return math.hypot(*(of(position, each) for position, each in enumerate(counts) if each))
    pieces = [last_length(each) for each in call.node.outputs]
    is_aligned = all(each and each % width == 0 for each in (counts[0], *pieces))
    if op_type in ("Reshape", "Split") and is_aligned:
        return of(0, width)
    # A part of a row is no longer than the row.
    return of(0, counts[0]) if op_type in ("Slice", "Split") and counts[0] else None


def length(call: Call, position: int, width: int) -> float:
    """Of the finite part of any block of `width` elements in an operand's rows."""
    plain, value = call.input(position).size * math.sqrt(width), call.value(position)
    count, source = last_length(value), call.maker(position)
    if count is None or count % width:
        return plain
    if source is None:
        array = call.array(position)
        if array is None or not np.isfinite(array).all():
            return plain
        return float(np.linalg.norm(array.reshape(-1, width), axis=1).max(initial=0)) * _SLACK
    if count == width and (x := _ellipsoid(source)):
        return min(plain, float(x.radii.max() + np.linalg.norm(x.offsets)))
    found = _through(source, width, lambda at, size: length(source, at, size))
    return plain if found is None else min(plain, found * _SLACK + _SUBNORMAL * math.sqrt(width))
