"""Logarithms and exponentials."""

from __future__ import annotations

from onnxscript_nanfix.formulas.basics import NAN, cast, widened
from onnxscript_nanfix.formulas.tracing import Number, Tensor, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import promoted

XLOGY = declare(
    "xlogy",
    "xlogy(0, NaN) gives 0, and so hides the NaN.",
    Witness("torch.xlogy(x, y)", {"x": [0.0, 0.0, 2.0], "y": [NAN, 0.0, 3.0]}),
    ulp=4,
)


# The special_xlogy overloads decompose into these.
@translates(XLOGY, "xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other")
def aten_xlogy(self: Tensor | Number, other: Tensor | Number) -> Tensor:
    self, other = promoted(self, other, to_float=True)
    x, y = widened(self), widened(other)
    vanishes = op.And(op.Equal(x, 0), op.Equal(y, y))
    return cast(op.Where(vanishes, 0, x * op.Log(y)), self.dtype)
