"""Cumulative operators and binary search, as flat graphs with one step for each bit of a length."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxscript_nanfix.formulas.basics import INF, cast, padded, size_of, sliced
from onnxscript_nanfix.formulas.tracing import DOUBLE, INT64, Tensor, op

# A dynamic length is taken to fit in this many bits. Steps that it doesn't need do next to nothing.
_DYNAMIC_BITS = 32


def scan(
    combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int, length: int | None
) -> Tensor:
    """Each element combined with all before it, by doubling (Hillis and Steele, 1986)."""
    for bit in range(_DYNAMIC_BITS if length is None else max(length - 1, 0).bit_length()):
        shift = 1 << bit
        combined = combine(sliced(x, axis, 0, -shift), sliced(x, axis, shift))
        x = op.Concat(sliced(x, axis, 0, shift), combined, axis=axis)
    return x


def _times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    # In three factors, each of them finite.
    exponent = op.Clip(exponent, -3000, 3000)
    third = op.Round(exponent / 3)
    factor = op.Pow(cast(2, DOUBLE), third)
    return x * factor * factor * op.Pow(cast(2, DOUBLE), exponent - third * 2)


def cumulative_product(x: Tensor, axis: int, length: int | None) -> Tensor:
    """Running products, with the binary exponent carried apart.

    A scan multiplies runs from the middle of x, which could overflow where no prefix does, and
    then meet a zero. Rescaled so that every prefix is near 1, every run is near 1 too.
    """
    wide = cast(x, DOUBLE)
    bits = op.Log(op.Abs(wide)) / math.log(2)
    exponents = op.Round(op.CumSum(op.Where(op.Abs(bits) < INF, bits, 0), axis))
    previous = op.Concat(
        sliced(exponents, axis, 0, 1) * 0, sliced(exponents, axis, 0, -1), axis=axis
    )
    products = scan(op.Mul, _times_power_of_two(wide, previous - exponents), axis, length)
    return cast(_times_power_of_two(products, exponents), x.dtype)


def search_sorted(rows: Tensor, values: Tensor, length: int | None, *, right: bool) -> Tensor:
    """Where each value would go in its sorted row. The two differ only in the last axis."""
    low = op.Expand(cast(0, INT64), op.Shape(values))
    high = low + size_of(rows, -1)
    # One more element, so that a finished search and an empty row have something to read.
    rows = padded(rows, -1, 0, 1)
    for _ in range(_DYNAMIC_BITS if length is None else length.bit_length()):
        middle = (low + high) / 2
        probe = op.GatherElements(rows, middle, axis=-1)
        # Phrased so that a NaN on either side sends the search to the right, as in eager.
        stays_left = op.Or(probe > values if right else probe >= values, op.Equal(low, high))
        low, high = op.Where(stays_left, low, middle + 1), op.Where(stays_left, middle, high)
    return low
