"""Arithmetic with a constant that onnxscript's optimizer would take for 0 or 1 and delete.

Its rules match a 0-d constant within 1e-8 of 0, or within 1e-5 of 1. The forms here give the same
bits and match no rule. Every other operand keeps the plain node, which runtimes fuse.
"""

from __future__ import annotations

import math

from onnxscript_nanfix.formulas.tracing import Tensor, constant, number_of, op


def _is_mistaken_for(identity: float, operand: Tensor) -> bool:
    number = number_of(operand)
    if number is None or number == identity:
        return False
    return math.isclose(number, identity, rel_tol=1e-5, abs_tol=1e-8)


def _negated(operand: Tensor) -> Tensor:
    number = number_of(operand)
    assert number is not None
    return constant(-number, operand.dtype)


def protected(op_type: str, a: Tensor, b: Tensor) -> Tensor | None:
    """The safe form of an Add, Sub, Mul or Div of floats, if it needs one."""
    if op_type == "Add":
        if _is_mistaken_for(0, a) or _is_mistaken_for(0, b):
            return op.Sum(a, b)
    elif op_type == "Sub":
        if _is_mistaken_for(0, b):
            return op.Sum(a, _negated(b))
    elif _is_mistaken_for(1, b):
        return -getattr(op, op_type)(a, _negated(b))
    elif op_type == "Mul" and _is_mistaken_for(1, a):
        return -(_negated(a) * b)
    return None
