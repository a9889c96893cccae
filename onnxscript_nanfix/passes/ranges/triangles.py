"""The range of a mask on one side of its diagonal."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.graphs.intervals import ZERO, Range
from onnxscript_nanfix.graphs.typing import are_equal
from onnxscript_nanfix.passes.operands import small_constant
from onnxscript_nanfix.passes.ranges import Ranges

_Lengths = Sequence[int | ir.SymbolicDim]
# These keep each element at its place in the last two axes, as long as those keep their lengths.
_IN_PLACE = """Add And Cast Equal Expand Greater GreaterOrEqual Identity Less LessOrEqual Mul Neg
    Not Or Reshape Squeeze Sub Unsqueeze Where""".split()
# By the operator, the operand that is the key's position, and the answer where that is the later.
_COMPARISONS = {
    "Greater": (0, 1.0),
    "LessOrEqual": (0, 0.0),
    "Less": (1, 1.0),
    "GreaterOrEqual": (1, 0.0),
}


def spans(dim: int | ir.SymbolicDim, length: int | ir.SymbolicDim) -> bool:
    """A slice of a buffer has a minimum for its length. Where that is less, the model raises."""
    sliced = re.fullmatch(r"Min\((\d+), (.+)\)", str(dim))
    if sliced and int(sliced[1]) > 1 and are_equal(ir.SymbolicDim(sliced[2]), length):
        return True
    return are_equal(dim, length)


def has_lengths(value: ir.Value, lengths: _Lengths) -> bool:
    shape = value.shape
    return shape is not None and len(shape) > 1 and all(map(spans, shape[-2:], lengths))


def _counts(value: ir.Value | None, ranges: Ranges) -> bool:
    """Whether its elements are 0, 1, 2 and so on."""
    if value is None or value.dtype not in (ir.DataType.INT64, ir.DataType.INT32):
        return False
    if (array := ranges.array(value)) is not None:
        return np.array_equal(array.ravel(), np.arange(array.size))
    if (node := value.producer()) is None or node.domain:
        return False
    if node.op_type == "Range":
        return [small_constant(node.inputs[position]) for position in (0, 2)] == [[0], [1]]
    return node.op_type in ("Cast", "Reshape", "Unsqueeze") and _counts(node.inputs[0], ranges)


def _is_position(value: ir.Value | None, axis: int, lengths: _Lengths, ranges: Ranges) -> bool:
    if value is None or value.shape is None or not _counts(value, ranges):
        return False
    dims = [1, 1, *value.shape]
    return spans(dims.pop(axis), lengths[axis]) and all(each == 1 for each in dims)


def _starts_at_the_corner(node: ir.Node) -> bool:
    _, starts, _, _, steps = (*node.inputs, None, None)[:5]
    is_dense = steps is None or set(small_constant(steps, 8) or [0]) == {1}
    return is_dense and set(small_constant(starts, 8) or [1]) == {0}


def on_one_side(
    value: ir.Value, lengths: _Lengths, ranges: Ranges, *, is_later: bool, reach: int = 24
) -> Range:
    """Where the key comes later than the query, or where it doesn't.

    Args:
        lengths: Those of the queries and of the keys.
    """

    def inner(each: ir.Value, own: _Lengths = lengths) -> Range:
        return on_one_side(each, own, ranges, is_later=is_later, reach=reach - 1)

    if not (reach and has_lengths(value, lengths)):
        return ranges[value]
    if (array := ranges.array(value)) is not None:
        side = array[..., (np.tri(array.shape[-2], array.shape[-1]) == 0) == is_later]
        return Range.of(side) if side.size else Range()
    node = value.producer()
    if node is None or node.domain or not node.inputs or (x := node.inputs[0]) is None:
        return ranges[value]
    if node.op_type in _COMPARISONS:
        key, answer = _COMPARISONS[node.op_type]
        pairs = ((node.inputs[key], -1), (node.inputs[1 - key], -2))
        if all(_is_position(*pair, lengths, ranges) for pair in pairs):
            return Range.of(answer if is_later else 1 - answer)
    if node.op_type == "Trilu":
        is_upper, given = node.attributes.get_int("upper", 1), (*node.inputs, None)[1]
        if (small_constant(given) if given else [0]) == [is_upper]:
            return inner(x) if is_later == bool(is_upper) else ZERO
    if node.op_type == "Slice" and x.shape is not None and _starts_at_the_corner(node):
        return inner(x, x.shape[-2:])
    return ranges.by_rule(value, inner) if node.op_type in _IN_PLACE else ranges[value]
