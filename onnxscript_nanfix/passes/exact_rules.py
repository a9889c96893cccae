"""Value-preserving versions of those of onnxscript's rewrite rules that change values.

The stock ones match a constant with a tolerance, go wrong on disjoint clamps and NaN bounds, drop a
cast that rounds, and ignore a scatter's reduction.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import pattern

from onnxscript_nanfix.graphs.typing import are_equal
from onnxscript_nanfix.passes.stock_rules import constant

_FITS_FLOAT32 = {
    ir.DataType[name] for name in ("BOOL", "INT8", "UINT8", "INT16", "FLOAT16", "BFLOAT16", "FLOAT")
}


def _scalar(value: ir.Value | None) -> np.ndarray | None:
    array = constant(value)
    return array if array is not None and array.ndim == 0 else None


def _no_op(op_type: str, identity: int) -> pattern.RewriteRule:
    """Remove `x + 0` and its kin when the constant is the identity itself, not merely close."""
    return pattern.RewriteRule(
        lambda op, x, operand: getattr(op, op_type)(x, operand),
        lambda op, x, **_: op.Identity(x),
        lambda _context, operand, **_: bool(_scalar(operand) == identity),
        name=f"Exact{op_type}NoOp",
    )


def _bounds(node: ir.Node, dtype: ir.DataType) -> tuple[Any, Any] | None:
    """The interval onto which a node clamps its first input, if it is known."""
    low, high = (-np.inf, np.inf) if dtype.is_floating_point() else (dtype.min, dtype.max)
    given = list(node.inputs[1:])
    if node.op_type == "Relu":
        return 0, high
    if node.op_type == "Min":
        given.insert(0, None)
    bounds = [low, high]
    for side, value in enumerate(given):
        if value is not None:
            bound = _scalar(value)
            if bound is None or bound != bound:
                return None
            bounds[side] = bound.item()
    # With crossed bounds, everything becomes the upper one.
    return min(bounds), bounds[1]


class _MergeClamps(pattern.RewriteRuleClassBase):
    """Merge two clamps into one Clip: the second clamps the first one's bounds."""

    def __init__(self, first: str, second: str) -> None:
        super().__init__(f"Merge{first}{second}")
        self._op_types = (first, second)

    def pattern(self, op: Any, x: Any) -> Any:
        for op_type, name in zip(self._op_types, ("first", "second"), strict=True):
            x = getattr(op, op_type)(x, _allow_other_inputs=True, _outputs=[name])
        return x

    def check(self, context: Any, x: ir.Value, first: Any, second: Any) -> Any:
        nodes = (first.producer(), second.producer())
        return x.dtype is not None and all(
            (node.op_type == "Clip" or len(node.inputs) <= 2) and _bounds(node, x.dtype)
            for node in nodes
        )

    def rewrite(self, op: Any, x: Any, first: Any, second: Any) -> Any:
        inner, outer = (_bounds(value.producer(), x.dtype) for value in (first, second))
        assert inner is not None and outer is not None
        merged = (np.array(min(max(end, outer[0]), outer[1]), x.dtype.numpy()) for end in inner)
        return op.Clip(x, *(op.Constant(value=ir.tensor(end)) for end in merged))


_CLAMPS = ("Clip", "Relu", "Max", "Min")

_skip_cast_through_float32 = pattern.RewriteRule(
    lambda op, x, to: op.Cast(op.Cast(x, to=ir.DataType.FLOAT.value), to=to),
    lambda op, x, to: op.Cast(x, to=to),
    lambda _context, x, **_: x.dtype in _FITS_FLOAT32,
    name="ExactCastCast",
)


def _overwrites_everything(_context: Any, data: Any, indices: Any, updates: Any, out: Any) -> bool:
    rows = ir.convenience.get_const_tensor(indices)
    return (
        out.producer().attributes.get_string("reduction", "none") == "none"
        and rows is not None
        and data.shape is not None
        and data.shape.is_static()
        and data.shape == updates.shape
        and rows.numpy().tolist() == [[row] for row in range(data.shape[0])]
    )


_scatter_everything = pattern.RewriteRule(
    lambda op, data, indices, updates: op.ScatterND(data, indices, updates, _outputs=["out"]),
    lambda op, updates, **_: op.Identity(updates),
    _overwrites_everything,
    name="ExactScatterAll",
)


def _keeps_its_shape(_context: Any, x: ir.Value, out: ir.Value, **_: Any) -> bool:
    before, after = x.shape, out.shape
    is_known = before is not None and after is not None and len(before) == len(after)
    return is_known and all(map(are_equal, before, after))  # type: ignore[arg-type]


_idle_reshape = pattern.RewriteRule(
    lambda op, x, shape: op.Reshape(x, shape, _allow_other_attributes=True, _outputs=["out"]),
    lambda op, x, **_: op.Identity(x),
    _keeps_its_shape,
    name="ExactIdleReshape",
)


class _FuseRmsNorm(pattern.RewriteRuleClassBase):
    """An RMS norm that applies its weights in float32, between casts that must stay."""

    def pattern(self, op: Any, x: Any, two: Any, axes: Any, epsilon: Any, scale: Any) -> Any:
        mean = op.ReduceMean(op.Pow(x, two), axes, keepdims=1, _allow_other_attributes=True)
        return op.Mul(op.Mul(x, op.Reciprocal(op.Sqrt(op.Add(mean, epsilon)))), scale)

    def check(self, context: Any, x: Any, two: Any, axes: Any, epsilon: Any, scale: Any) -> Any:
        if x.dtype != ir.DataType.FLOAT or not x.shape or scale.shape is None:
            return False
        is_plain = _scalar(two) == 2 and _scalar(epsilon) is not None
        is_last = np.array_equal(constant(axes), [-1])  # type: ignore[arg-type]
        return (
            is_plain
            and is_last
            and len(scale.shape) == 1
            and are_equal(scale.shape[0], x.shape[-1])
        )

    def rewrite(self, op: Any, x: Any, epsilon: Any, scale: Any, **_: Any) -> Any:
        return op.RMSNormalization(x, scale, axis=-1, epsilon=float(_scalar(epsilon)))  # type: ignore[arg-type]


def opset_23_fusions() -> list[pattern.RewriteRule]:
    return [_FuseRmsNorm.rule()]


_RULES = (
    _idle_reshape,
    *_no_op("Add", 0).commute(),
    *_no_op("Mul", 1).commute(),
    *_no_op("And", True).commute(),
    _no_op("Sub", 0),
    _no_op("Div", 1),
    _skip_cast_through_float32,
    _scatter_everything,
)


def rules_for(model: ir.Model) -> list[pattern.RewriteRule]:
    # Every rule is tried on every node, so those that can't match are left out.
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    present = {node.op_type for graph in graphs for node in graph.all_nodes()}
    clamps = [op_type for op_type in _CLAMPS if op_type in present]
    pairs = [pair for pair in itertools.product(clamps, clamps) if pair != ("Relu", "Relu")]
    return [*_RULES, *(_MergeClamps.rule(*pair) for pair in pairs)]
