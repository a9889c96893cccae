"""Take away the masks that an Attention node can do without. Its fastest kernel takes none."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnxscript_nanfix.formulas.attention.problem import FIRST_OPSET, Bounds
from onnxscript_nanfix.graphs.intervals import Range
from onnxscript_nanfix.passes.attention import bounds
from onnxscript_nanfix.passes.attention.nodes import attentions, is_placeholder, operands
from onnxscript_nanfix.passes.ranges import Ranges, triangles

# This far below another score, a weight is 0 even in float64.
_NO_WEIGHT = 750


def _shows(mask: ir.Value, known: Range) -> bool:
    return known.number == (mask.dtype == ir.DataType.BOOL)


def leaves_no_weight(bias: Range, scores: float) -> bool:
    """Beside a key with no bias."""
    return not bias.nan and bias.at_most(-2 * scores - _NO_WEIGHT)


def is_causal(mask: ir.Value, q: ir.Value, k: ir.Value, scores: float, ranges: Ranges) -> bool:
    if q.shape is None or k.shape is None:
        return False
    lengths = q.shape[-2], k.shape[-2]
    if not _shows(mask, triangles.on_one_side(mask, lengths, ranges, is_later=False)):
        return False
    later = triangles.on_one_side(mask, lengths, ranges, is_later=True)
    return later.at_most(0) if mask.dtype == ir.DataType.BOOL else leaves_no_weight(later, scores)


def _may_skip_later_keys(node: ir.Node, known: Bounds) -> bool:
    """A mask lets their NaNs through, and a causal kernel need not read them."""
    if known.q.inf or known.k.inf or known.v.inf:
        return False
    # The guard of a placeholder brings those of the values back.
    if is_placeholder(node):
        return not known.may_hide_nan
    has_room = known.has_finite_scores(node.outputs[0].dtype)  # type: ignore[arg-type]
    return has_room and not (known.k.nan or known.v.nan)


def _simplify(node: ir.Node, ranges: Ranges, opset: int) -> bool:
    q, k, _, mask = operands(node)
    if mask is None or node.outputs[0].dtype is None or None in (q.shape, k.shape):
        return False
    # A node takes a short mask to hide the keys beyond its end.
    is_whole = is_placeholder(node) or triangles.has_lengths(mask, (q.shape[-2], k.shape[-2]))
    if not (is_whole and _shows(mask, ranges[mask])):
        if opset < FIRST_OPSET or node.attributes.get_int("is_causal", 0) != 0:
            return False
        known = bounds.of(node, ranges)
        if not (_may_skip_later_keys(node, known) and is_causal(mask, q, k, known.scores, ranges)):
            return False
        node.attributes.add(ir.AttrInt64("is_causal", 1))
        if is_placeholder(node):
            node.attributes.add(ir.AttrInt64("skips_later_keys", 0))
    node.resize_inputs(3)
    return True


class DropMasksPass(ir.passes.InPlacePass):
    """Uses what the ranges prove of a mask.

    1. One that hides no key and adds nothing goes.
    2. One that hides just the later keys becomes `is_causal`, unless those may hold a NaN or an
       infinity that would then be lost.
    """

    def __init__(self, ranges: Callable[[ir.Graph], Ranges]) -> None:
        self._ranges_of = ranges

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        ranges, opset = self._ranges_of(model.graph), model.opset_imports.get("", 0)
        changed = [_simplify(node, ranges, opset) for node in attentions(model)]
        return ir.passes.PassResult(model, any(changed))
