"""Sums, products and powers of integers that are exact also where a kernel computes in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnxscript_nanfix.formulas.basics import cast, ints, padded, size_of, sliced
from onnxscript_nanfix.formulas.shortcuts import or_shorter
from onnxscript_nanfix.formulas.tracing import INT64, Tensor, op, whole_numbers_of
from onnxscript_nanfix.graphs.intervals import Range

# A float64 holds the sum of 2^31 terms below this.
_LIMB = 2**22


def plain_sum(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return op.ReduceSum(x, ints(*axes), keepdims=keepdim)


def exact_sum(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    """In three limbs."""
    add = functools.partial(plain_sum, axes=axes, keepdim=keepdim)
    low = op.Mod(x, _LIMB)
    rest = (x - low) / _LIMB
    middle = op.Mod(rest, _LIMB)
    result = add(low) + add(middle) * _LIMB + add((rest - middle) / _LIMB) * _LIMB**2

    def choose(known: Range) -> Callable[[Tensor], Tensor] | None:
        return add if known.size <= _LIMB else None

    return or_shorter(result, choose, x)


def exact_product(x: Tensor, axes: list[int], keepdim: bool, lengths: list[int | None]) -> Tensor:
    """By halving."""
    for axis, length in zip(axes, lengths, strict=True):
        x = padded(x, axis, 0, 1, 1)
        for _ in range(32 if length is None else length.bit_length()):
            even = padded(x, axis, 0, op.Mod(size_of(x, axis), 2), 1)
            x = sliced(even, axis, step=2) * sliced(even, axis, 1, step=2)
    return x if keepdim else op.Squeeze(x, ints(*axes))


def exact_power(base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, since Pow goes through a float and neither wraps nor keeps every digit."""
    x, numbers = cast(base, INT64), whole_numbers_of(exponent)
    if numbers and exponent.shape == [] and numbers[0] > 0:
        result = x
        for bit in bin(numbers[0])[3:]:
            result = result * result * x if bit == "1" else result * result
        return cast(result, base.dtype)
    power = cast(exponent, INT64)
    result, rest, square = cast(1, INT64), op.Abs(power), x
    for _ in range(exponent.dtype.bitwidth):
        result = result * op.Where(op.Mod(rest, 2) > 0, square, 1)
        rest, square = rest / 2, square * square
    is_fraction = op.And(power < 0, op.Not(op.Equal(op.Abs(x), 1)))
    return cast(op.Where(is_fraction, 0, result), base.dtype)
