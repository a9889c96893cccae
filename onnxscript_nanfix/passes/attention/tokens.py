"""Prove that a NaN in a token's query or key is in all of its value too.

That holds where the three are projections of one tensor with no infinity, as behind a norm. The
value's NaN then reaches every row, whatever weight it gets, and the scores need no guard.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxscript_nanfix.graphs.typing import FLOATS, are_equal
from onnxscript_nanfix.passes.attention.nodes import operands
from onnxscript_nanfix.passes.operands import small_constant
from onnxscript_nanfix.passes.ranges import Ranges

# Those of a value along which the tokens lie, from the outermost.
_Axes = tuple[int, ...]
_ELEMENTWISE = ("Add", "Sub", "Mul", "Neg", "Cast", "Identity", "Expand")
_ALONG_ROWS = ("LayerNormalization", "RMSNormalization", "RotaryEmbedding")
# The squares of a norm can't overflow below this.
_MODEST = 2.0**40


def _before_reshaping(x: ir.Shape, y: ir.Shape, axes: _Axes) -> _Axes | None:
    rest = y[len(axes) :]
    if axes == tuple(range(len(axes))) and all(isinstance(each, int) for each in rest):
        # The tokens come first, and each has as many elements as before.
        for first in range(len(x) - 1, 0, -1):
            if not isinstance(x[first], int):
                break
            if math.prod(x[first:]) == math.prod(rest):
                return tuple(range(first))
    # Heads are merged or split between the batch and the length, or an axis in front is dropped.
    front = 1 if len(x) > len(y) and x[0] == 1 and are_equal(x[1], y[0]) else 0
    pairs = ((x[front], y[0]), *zip(x[-2:], y[-2:], strict=False))
    if axes == (0, len(y) - 2) and len(x) > front + 2 and all(are_equal(*each) for each in pairs):
        return front, len(x) - 2
    return None


def _before_picking(node: ir.Node, rank: int, axes: _Axes) -> _Axes | None:
    along = [node.attributes.get_int("axis", 0)]
    if node.op_type == "Slice":
        along = [int(each) for each in small_constant((*node.inputs, None)[3], 8) or range(rank)]
    along = [each % rank for each in along]
    if node.op_type == "Gather":
        added = len(node.outputs[0].shape) - rank  # type: ignore[arg-type]
        if any(along[0] <= axis <= along[0] + added for axis in axes):
            return None
        axes = tuple(axis - added if axis >= along[0] else axis for axis in axes)
    return axes if set(along).isdisjoint(axes) else None


def _steps_back(
    value: ir.Value, axes: _Axes, ranges: Ranges
) -> list[tuple[ir.Value, _Axes | None]]:
    """The operands whose NaNs a node passes on within their tokens, if it makes none of its own."""
    node, y = value.producer(), value.shape
    assert node is not None and y is not None
    floats = [each for each in node.inputs if each is not None and each.dtype in FLOATS]
    if not floats or any(x.shape is None or ranges[x].inf for x in floats):
        return []
    x, op_type = floats[0], node.op_type
    assert x.shape is not None
    if op_type in _ELEMENTWISE:
        carrying = [each for each in floats if ranges[each].nan]
        shapes = [each.shape for each in carrying if each.shape and len(each.shape) == len(y)]
        fits = len(shapes) == len(carrying)
        fits &= all(are_equal(shape[axis], y[axis]) for shape in shapes for axis in axes)
        return [(each, axes if fits else None) for each in carrying]
    if op_type in _ALONG_ROWS:
        is_plain = node.attributes.get_int("axis", -1) in (-1, len(y) - 1)
        is_plain &= node.attributes.get_float("epsilon", 1) > 1 / _MODEST**2
        is_plain &= ranges[x].size < _MODEST and all(ranges[w].is_finite for w in floats[1:])
        return [(x, axes)] if is_plain and len(y) - 1 not in axes else []
    if op_type == "Transpose" and (perm := node.attributes.get_ints("perm")):
        return [(x, tuple(perm[axis] for axis in axes))]
    if op_type in ("Reshape", "Squeeze", "Unsqueeze", "Flatten"):
        return [(x, _before_reshaping(x.shape, y, axes))]
    if op_type in ("Concat", "Gather", "Slice", "Split"):
        return [(each, _before_picking(node, len(x.shape), axes)) for each in floats]
    return []


def _projected(
    value: ir.Value, axes: _Axes | None, ranges: Ranges, reach: int = 24
) -> ir.Value | None:
    """The tensor with a row for each token, such that the token is NaN just if that row has one."""
    node = value.producer()
    if axes is None or node is None or node.domain or value.shape is None or not reach:
        return None
    if ranges[value].inf:
        return None
    if node.op_type in ("MatMul", "Gemm"):
        x, weights, *bias = node.inputs
        is_plain = (
            not node.attributes.get_int("transA", 0) and weights and len(weights.shape or ()) == 2
        )
        is_finite = all(each is None or ranges[each].is_finite for each in (weights, *bias))
        has_rows = axes == tuple(range(len(value.shape) - 1))
        return x if x and is_plain and is_finite and has_rows and not ranges[x].inf else None
    # By identity, since torch's values trace a comparison.
    found = [_projected(*step, ranges, reach - 1) for step in _steps_back(value, axes, ranges)]
    return found[0] if found and all(each is found[0] for each in found) else None


def values_show_nan(node: ir.Node, ranges: Ranges) -> bool:
    q, k, v, _ = operands(node)
    if any(x.shape is None or len(x.shape) != len(v.shape) for x in (v, q, k)):
        return False
    if len(v.shape) not in (3, 4) or not (ranges[q].nan or ranges[k].nan):
        return False
    axes = (0, len(v.shape) - 2)
    if not all(are_equal(x.shape[0], v.shape[0]) for x in (q, k)):
        return False
    source = _projected(v, axes, ranges)
    spoilt = (x for x in (q, k) if not ranges[x].is_finite)
    return source is not None and all(_projected(x, axes, ranges) is source for x in spoilt)


def nan_shows_anyway(node: ir.Node, ranges: Ranges) -> bool:
    """For an Attention node of a file, where a cache of its own may hold anything."""
    return not any(node.inputs[4:]) and all(node.inputs[:3]) and values_show_nan(node, ranges)
