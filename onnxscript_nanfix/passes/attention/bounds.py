"""What the ranges say of an attention's operands."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_nanfix.formulas.attention.problem import Bounds
from onnxscript_nanfix.graphs.intervals import ZERO
from onnxscript_nanfix.passes.attention import tokens
from onnxscript_nanfix.passes.ranges import Ranges, attention


def of(node: ir.Node, ranges: Ranges, *, is_tight: bool = False) -> Bounds:
    call = ranges.call(node)
    is_tight = is_tight or call.math.dtype == ir.DataType.FLOAT16
    return Bounds(
        q=call.input(0),
        k=call.input(1),
        v=call.input(2),
        mask=call.input(3, ZERO),
        scores=attention.largest_score(call, is_tight=is_tight),
        values_show_nan=tokens.values_show_nan(node, ranges),
        overflows=call.math.overflows,
    )
