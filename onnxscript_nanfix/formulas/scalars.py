"""Arithmetic with a constant that onnxscript's optimizer would take for 0 or 1 and delete.

Its rules match a 0-d constant within 1e-8 of 0, or within 1e-5 of 1. The forms here give the same
bits and match no rule. Every other operand keeps the plain node, which runtimes fuse.
"""

from __future__ import annotations

import math

from onnxscript_nanfix.formulas.tracing import Tensor, constant, number_of, op, replaces, tracer


def _is_mistaken_for(identity: float, operand: Tensor) -> bool:
    number = number_of(operand)
    if number is None or number == identity:
        return False
    return math.isclose(number, identity, rel_tol=1e-5, abs_tol=1e-8)


def _negated(operand: Tensor) -> Tensor:
    number = number_of(operand)
    assert number is not None
    return constant(-number, operand.dtype)


@replaces("Add", always=True)
def add(a: Tensor, b: Tensor) -> Tensor:
    at_risk = _is_mistaken_for(0, a) or _is_mistaken_for(0, b)
    # Adding a true zero is no identity either: it turns -0.0 into 0.0.
    if at_risk or (tracer().exact and 0 in (number_of(a), number_of(b))):
        return op.Sum(a, b)
    return op.Add(a, b)


@replaces("Sub", always=True)
def subtract(a: Tensor, b: Tensor) -> Tensor:
    return op.Sum(a, _negated(b)) if _is_mistaken_for(0, b) else op.Sub(a, b)


@replaces("Mul", always=True)
def multiply(a: Tensor, b: Tensor) -> Tensor:
    for x, factor in ((a, b), (b, a)):
        # A compiler may take x * 0 for 0.
        if number_of(factor) == 0 and tracer().shows("Mul", "nan", factor):
            return op.Where(op.Abs(x) < math.inf, op.Mul(a, b), math.nan)
    if _is_mistaken_for(1, b):
        return op.Neg(op.Mul(a, _negated(b)))
    if _is_mistaken_for(1, a):
        return op.Neg(op.Mul(_negated(a), b))
    return op.Mul(a, b)


@replaces("Div", always=True)
def divide(a: Tensor, b: Tensor) -> Tensor:
    return op.Neg(op.Div(a, _negated(b))) if _is_mistaken_for(1, b) else op.Div(a, b)
