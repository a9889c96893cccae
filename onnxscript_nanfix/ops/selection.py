"""Elementwise operators that choose by a comparison, which a NaN always fails."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF, NAN, cast, widened
from onnxscript_nanfix.formulas.tracing import BOOL, Number, Tensor, number_of, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import comparable, is_float, promoted

THRESHOLD = declare(
    "threshold",
    "The threshold and the replacement value are rounded to float32 in a float64 model.",
    Witness("F.threshold(x, 0.1, 0.3)", {"x": [NAN, -INF, 0.1, 0.5, INF]}, "float64"),
    ulp=0,
)


@translates(THRESHOLD, "threshold")
def aten_threshold(self: Tensor, threshold: Number, value: Number) -> Tensor:
    # A NaN fails the comparison, and so is kept.
    wide = widened(self)
    return op.Where(wide <= cast(threshold, wide.dtype), cast(value, self.dtype), self)


SIGN = declare(
    "sign",
    "The sign of NaN is NaN, where eager gives 0.",
    Witness("torch.sign(x)", {"x": [NAN, -2.0, 0.0, INF]}),
    ulp=0,
)


@translates(SIGN, "sign", "sgn")
def aten_sign(self: Tensor) -> Tensor:
    if not is_float(self):
        return self if self.dtype == BOOL else op.Sign(self)
    return cast(cast(self > 0, ir.DataType.FLOAT) - cast(self < 0, ir.DataType.FLOAT), self.dtype)


CLAMP = declare(
    "clamp",
    "An infinity on the open side becomes the largest finite value, and a NaN bound is ignored.",
    Witness("x.clamp(min=0.1)", {"x": [NAN, -INF, 0.5, INF]}),
    ulp=0,
)


@translates(CLAMP, "clamp", "clamp.Tensor")
def aten_clamp(
    self: Tensor, min: Tensor | Number | None = None, max: Tensor | Number | None = None
) -> Tensor:
    self, min, max = promoted(self, min, max)
    numbers = [number_of(bound) for bound in (min, max) if bound is not None]
    if self.dtype != BOOL and None not in numbers:
        if any(number is not None and math.isnan(number) for number in numbers):
            return self + NAN
        return op.Clip(self, min, max)

    # Clip ignores a NaN bound and takes only 0-d ones.
    larger, smaller = (op.Or, op.And) if self.dtype == BOOL else (op.Max, op.Min)
    result = self if min is None else larger(self, min)
    # With the bound first, the optimizer doesn't merge the two nodes into a Clip.
    return result if max is None else smaller(max, result)


@translates(CLAMP, "clamp_min", "clamp_min.Tensor")
def aten_clamp_min(self: Tensor, min: Tensor | Number) -> Tensor:
    return aten_clamp(self, min=min)


@translates(CLAMP, "clamp_max", "clamp_max.Tensor")
def aten_clamp_max(self: Tensor, max: Tensor | Number) -> Tensor:
    return aten_clamp(self, max=max)


@translates(CLAMP, "hardtanh")
def aten_hardtanh(self: Tensor, min_val: Number = -1, max_val: Number = 1) -> Tensor:
    return aten_clamp(self, cast(min_val, self.dtype), cast(max_val, self.dtype))


FMAX = declare(
    "fmax",
    "fmax and fmin don't export.",
    Witness("torch.fmax(x, y)", {"x": [NAN, 1.0, NAN], "y": [2.0, NAN, NAN]}),
    ulp=0,
)


def _skipping_nan(beats: Callable[..., Tensor], self: Tensor, other: Tensor) -> Tensor:
    operands = promoted(self, other)
    a, b = map(comparable, operands)
    keeps_a = op.Or(beats(a, b), op.Not(op.Equal(b, b)))
    return cast(op.Where(keeps_a, a, b), operands[0].dtype)


@translates(FMAX, "fmax")
def aten_fmax(self: Tensor, other: Tensor) -> Tensor:
    return _skipping_nan(op.Greater, self, other)


@translates(FMAX, "fmin")
def aten_fmin(self: Tensor, other: Tensor) -> Tensor:
    return _skipping_nan(op.Less, self, other)
