"""The Attention node, and the one that stands for eager's attention during an export."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxscript_nanfix.formulas.attention.problem import PLACEHOLDER
from onnxscript_nanfix.graphs.intervals import APPROXIMATED, UNIT, ZERO, Range
from onnxscript_nanfix.graphs.typing import last_length
from onnxscript_nanfix.passes.ranges import rows
from onnxscript_nanfix.passes.ranges._rule import Call, rule

# Scores below this have room in any dtype, so a better bound is not worth the reading of weights.
_SMALL = 4096


def largest_score(call: Call, *, is_tight: bool) -> float:
    """The magnitude of a finite query's scaled product with a finite key, or of that query.

    Args:
        is_tight: Whether to read the weights again, for the lengths of the heads.
    """
    count = last_length(call.value(0))
    if not count:
        return math.inf
    width = count // (call.attribute("q_num_heads") or 1)
    scale = abs(call.attribute("scale") or width**-0.5)
    q, k = call.input(0).size, call.input(1).size
    found = q * k * width * scale
    if is_tight and found > _SMALL:
        found = min(found, rows.length(call, 0, width) * rows.length(call, 1, width) * scale)
    return max(found, q * scale)


@rule("Attention", domains=("", PLACEHOLDER[0]))
def _attended(call: Call) -> Range | None:
    if any(call.node.inputs[4:6]):
        return None
    mask, do = call.input(3, ZERO), call.math
    # The placeholder holds its scores as eager does.
    dtype = ir.DataType.FLOAT if call.node.domain else do.dtype
    room = min(float(dtype.max), float(ir.DataType.FLOAT.max)) * float(dtype.eps) / 8
    may_overflow = do.overflows and largest_score(call, is_tight=False) > room
    is_spoilt = may_overflow or mask.nan or mask.plus_inf or call.attribute("dead_rows") == "nan"
    nan = is_spoilt or not (call.x.is_finite and call.input(1).is_finite)
    # The weights of a row add up to 1 or to 0.
    mean = do.rounded(do.multiply(UNIT, call.input(2)), APPROXIMATED)
    return mean | Range(nan=nan or (mean.plus_inf and mean.minus_inf))


@rule("RotaryEmbedding")
def _rotated(call: Call) -> Range:
    do, x = call.math, call.x | call.math.apply(lambda x: -x, call.x)
    return x | do.add(do.multiply(x, call.input(1)), do.multiply(x, call.input(2)))
