"""Sums and products of int64 that are exact also where a reduction accumulates in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnxscript_nanfix.formulas.basics import ints, padded, size_of, sliced
from onnxscript_nanfix.formulas.shortcuts import or_shorter
from onnxscript_nanfix.formulas.tracing import Tensor, op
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
