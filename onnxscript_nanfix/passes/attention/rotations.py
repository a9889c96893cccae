"""Rotary embedding in fewer kernels, whose launches take most of a decoding step on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import rewriter
from onnxscript.rewriter import pattern

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.graphs.typing import last_length
from onnxscript_nanfix.passes.operands import small_constant


def _taken(piece: ir.Value, width: int) -> range | None:
    """The positions of a slice along the last axis."""
    x, *given = piece.producer().inputs  # type: ignore[union-attr]
    numbers: list[Any] = [small_constant(each) for each in given]
    if x is None or x.shape is None or len(numbers) < 3 or not all(numbers):
        return None
    (start,), (end,), (axis,), (step,) = (*numbers, [1])[:4]
    return range(width)[start:end:step] if axis in (-1, len(x.shape) - 1) else None


class _RotateHalves(pattern.RewriteRuleClassBase):
    """`cat(-x2, x1) * sin` is `x[..., order] * (signs * sin)`, and all layers share that factor."""

    def pattern(self, op: Any, x: Any, sin: Any) -> Any:
        first = op.Slice(x, _allow_other_inputs=True, _outputs=["first"])
        second = op.Slice(x, _allow_other_inputs=True, _outputs=["second"])
        return op.Mul(op.Concat(op.Neg(second), first, _outputs=["joined"]), sin)

    def check(self, context: Any, x: Any, sin: Any, first: Any, second: Any, joined: Any) -> Any:
        width = last_length(x)
        if not (width and x.dtype and x.dtype.is_floating_point() and last_length(sin) == width):
            return False
        halves = _taken(first, width), _taken(second, width)
        is_last = joined.producer().attributes.get_int("axis") in (-1, len(x.shape) - 1)
        return is_last and halves == (range(width // 2), range(width // 2, width)) and not width % 2

    def rewrite(self, op: Any, x: Any, sin: Any, **_: Any) -> Any:
        half = x.shape[-1] // 2
        order = ir.tensor(np.roll(np.arange(2 * half), half), ir.DataType.INT64)
        signs = ir.tensor(np.repeat([-1, 1], half).astype(x.dtype.numpy()))
        swapped = op.Gather(x, op.Constant(value=order), axis=-1)
        return op.Mul(swapped, op.Mul(sin, op.Constant(value=signs)))


def rotating_pass() -> ir.passes.PassBase:
    rules = _RotateHalves.rule().commute()
    return rewriter.RewritePass([_upstream.with_quick_refusal(rule) for rule in rules])
