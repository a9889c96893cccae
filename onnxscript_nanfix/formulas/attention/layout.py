"""Sums over the keys and the features of attention's operands, with no large tensor moved."""

from __future__ import annotations

import dataclasses

from onnxscript_nanfix.formulas.basics import arange, cast, ints, size_of, widened
from onnxscript_nanfix.formulas.tracing import INT64, Tensor, immune, op

# The sums only tell whether a term is infinite, NaN or other than 0. With this weight, which is the
# least of float16, no finite one overflows. They are products, which a GPU does at the speed of
# its memory, and several times faster than a reduction. A weight of 0 gives 0 or NaN.
_WEIGHT = 2.0**-24


def repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    """Repeat each head of x, so that a group of query heads shares it."""
    heads = size_of(query, -3)
    return op.Gather(x, op.Div(arange(heads), op.Div(heads, size_of(x, -3))), axis=-3)


def over_features(x: Tensor, weight: float = _WEIGHT) -> Tensor:
    shape = op.Concat(size_of(x, -1), ints(1), axis=0)
    return op.MatMul(x, op.Expand(cast(weight, x.dtype), shape))


def finite_rows(x: Tensor) -> Tensor:
    return op.Equal(over_features(x, 0), 0)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Tensors are [batch, heads, length, width], or if packed [batch, length, heads, width]."""

    # The queries as the node takes them, and the number of keys as a vector of one element.
    q: Tensor
    keys: Tensor
    # 0 unless the heads are packed.
    q_heads: int = 0
    k_heads: int = 0
    is_grouped: bool = False
    is_causal: bool = False

    @property
    def length_axis(self) -> int:
        return 1 if self.q_heads else -2

    def split(self, x: Tensor, heads: int) -> Tensor:
        if not heads:
            return x
        width = op.Div(size_of(x, -1), heads)
        return op.Reshape(x, op.Concat(ints(0, 0, heads), width, axis=0))

    def merged(self, y: Tensor) -> Tensor:
        return op.Reshape(y, ints(0, 0, -1)) if self.q_heads else y

    def swapped(self, x: Tensor) -> Tensor:
        """From the order of a mask's axes to this layout, or back."""
        if not self.q_heads:
            return x
        return op.Transpose(op.Expand(x, ints(1, 1, 1, 1)), perm=[0, 2, 1, 3])

    def repeated(self, x: Tensor) -> Tensor:
        """For each head of the queries."""
        if not self.is_grouped:
            return x
        if not self.q_heads:
            return repeat_heads(x, self.q)
        groups = self.q_heads // self.k_heads
        return op.Gather(x, ints(*(head // groups for head in range(self.q_heads))), axis=2)

    def over_keys(self, x: Tensor, weight: float = _WEIGHT) -> Tensor:
        """The sum over all keys, for each head of the keys."""
        shape = op.Concat(ints(1), self.keys, axis=0)
        weights = op.Expand(cast(weight, x.dtype), shape)
        return self.split(op.MatMul(weights, self.merged(x)), self.k_heads)

    def over_earlier_keys(self, x: Tensor) -> Tensor:
        """The same, but a causal query has a sum of its own."""
        if not self.is_causal:
            return self.over_keys(x)
        with immune("CumSum", "digits"):
            running = op.CumSum(widened(x) * _WEIGHT, cast(self.length_axis, INT64))
        last = op.Min(arange(size_of(self.q, -2)), self.keys - 1)
        return cast(op.Gather(running, last, axis=self.length_axis), x.dtype)
