"""Comparisons, which a NaN must fail, and the other blocks that cures are built from."""

from __future__ import annotations

import functools
import math

import numpy as np

from onnxscript_nanfix.formulas.basics import INF, cast, ints, widened
from onnxscript_nanfix.formulas.tracing import (
    BOOL,
    DOUBLE,
    FLOAT,
    HALVES,
    INT64,
    Tensor,
    may_be_nan,
    number_of,
    op,
)
from onnxscript_nanfix.guards._declaration import Witness, X, Y, examine, guard
from onnxscript_nanfix.guards._tracer import shows

_ANY = "nan inf finite missing"
_COMPARISONS = {
    "Less": (np.less, "Greater"),
    "Greater": (np.greater, "Less"),
    "LessOrEqual": (np.less_equal, "GreaterOrEqual"),
    "GreaterOrEqual": (np.greater_equal, "LessOrEqual"),
    "Equal": (np.equal, None),
}


def _are_sound(op_types: str, x: Tensor, *_: Tensor) -> bool:
    return not any(shows(each, _ANY, x.dtype) for each in op_types.split())


def _can_mirror(op_type: str, mirror: str, x: Tensor, *_: Tensor) -> bool:
    """In place of a missing operator, a mirror will do that needs a guard of its own."""
    is_needed = shows(op_type, "missing", x.dtype) and not shows(mirror, "finite missing", x.dtype)
    return is_needed or _are_sound(mirror, x)


def _mirrored(mirror: str, a: Tensor, b: Tensor) -> Tensor:
    return getattr(op, mirror)(b, a)


def _among_numbers(op_type: str, a: Tensor, b: Tensor) -> Tensor:
    result = getattr(op, op_type)(a, b)
    for x in filter(may_be_nan, dict.fromkeys((a, b))):
        result = op.And(result, op.Not(op.IsNaN(x)))
    return result


def _or_equal(strict: str, a: Tensor, b: Tensor) -> Tensor:
    return op.Or(getattr(op, strict)(a, b), op.Equal(a, b))


for _op_type, (_right, _mirror) in _COMPARISONS.items():
    _constant = Witness(lambda x, right=_right: right(x, 0.5), inputs=(X, 0.5))
    examine(_op_type, Witness(_right, inputs=(X, Y)), _constant)
    if _mirror:
        _handles = functools.partial(_can_mirror, _op_type, _mirror)
        guard(_op_type, _ANY, handles=_handles, name="mirrored")(
            functools.partial(_mirrored, _mirror)
        )
    if _op_type.endswith("OrEqual"):
        guard(_op_type, _ANY, name="or_equal")(
            functools.partial(_or_equal, _op_type.removesuffix("OrEqual"))
        )
    guard(_op_type, "nan", last=True, name="among_numbers")(
        functools.partial(_among_numbers, _op_type)
    )
examine("Equal", Witness(lambda x: x == x, inputs=(X, X)))


@guard("Equal", _ANY, handles=functools.partial(_are_sound, "LessOrEqual"), name="between")
def between(a: Tensor, b: Tensor) -> Tensor:
    return op.And(a <= b, b <= a)


@guard(
    "IsNaN", _ANY, Witness(np.isnan), handles=functools.partial(_are_sound, "Equal"), name="is_nan"
)
def is_nan(x: Tensor) -> Tensor:
    return op.Not(op.Equal(x, x))


@guard("IsNaN", _ANY, name="is_unordered")
def is_unordered(x: Tensor) -> Tensor:
    return op.Not(op.Or(x < 1, op.Less(0, x)))


@guard(
    "IsInf", _ANY, Witness(np.isposinf, {"detect_negative": 0}), Witness(np.isinf), name="is_inf"
)
def is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return op.Equal(op.Abs(x), INF)
    if detect_negative or detect_positive:
        return op.Equal(x, INF if detect_positive else -INF)
    return x > INF


def _is_to_bool(_: Tensor, to: int, **__: int) -> bool:
    return to == BOOL


@guard("Cast", "nan", Witness(lambda x: x != 0, {"to": BOOL}), when=_is_to_bool, name="is_nonzero")
def is_nonzero(x: Tensor, **_: int) -> Tensor:
    return op.Not(op.Equal(x, 0))


def _on_booleans(right: np.ufunc) -> Witness:
    return Witness(right, inputs=(X, Y)[: right.nin], dtypes=[BOOL])


@guard("Not", "finite missing", _on_booleans(np.logical_not), dtypes=[BOOL], name="negation")
def negation(x: Tensor) -> Tensor:
    return cast(x, FLOAT) < 0.5


@guard("And", "finite missing", _on_booleans(np.logical_and), dtypes=[BOOL], name="both")
def both(a: Tensor, b: Tensor) -> Tensor:
    return cast(cast(a, FLOAT) * cast(b, FLOAT), BOOL)


@guard("Or", "finite missing", _on_booleans(np.logical_or), dtypes=[BOOL], name="either")
def either(a: Tensor, b: Tensor) -> Tensor:
    return op.Not(op.And(op.Not(a), op.Not(b)))


@guard("Xor", "finite missing", _on_booleans(np.logical_xor), dtypes=[BOOL], name="unequal")
def unequal(a: Tensor, b: Tensor) -> Tensor:
    return op.And(op.Or(a, b), op.Not(op.And(a, b)))


_SIGNED_ZERO = Witness(lambda x: x, inputs=([True], X, X), x=[-0.0])


@guard("Where", "digits", _SIGNED_ZERO, costly=(FLOAT, DOUBLE, *HALVES), name="where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    def with_sign_of(x: Tensor) -> Tensor:
        # TVM stops on the reciprocal of a constant 0.
        if (number := number_of(x)) is None:
            return op.Reciprocal(widened(x))
        return cast(math.copysign(1, number), DOUBLE if x.dtype == DOUBLE else FLOAT)

    chosen = op.Where(condition, a, b)
    inverse = op.Where(condition, with_sign_of(a), with_sign_of(b))
    is_negative_zero = op.And(op.Equal(chosen, 0), inverse < 0)
    # Only the false branch keeps -0.0. Not(...) in place of Xor would be optimized into a swap.
    return op.Where(op.Xor(is_negative_zero, True), chosen, -0.0)


_CHOICE = np.array([True, False]).reshape(2, 1, 1, 1)


@guard(
    "Where",
    _ANY,
    Witness(lambda x, y: np.where(_CHOICE, x, y), inputs=(_CHOICE, X, Y)),
    name="gathered",
)
def gathered(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """For a runtime that selects by arithmetic, and so lets the other branch's NaN through."""
    index = cast(condition, INT64)
    for each in (a, b):
        index = op.Expand(index, op.Shape(each))
    both = [op.Unsqueeze(op.Expand(each, op.Shape(index)), ints(0)) for each in (b, a)]
    picked = op.GatherElements(op.Concat(*both, axis=0), op.Unsqueeze(index, ints(0)), axis=0)
    return op.Squeeze(picked, ints(0))


# These have no cure, but a fault in one is named.
for _op_type, _witness in {
    "Concat": Witness(lambda x, y: np.concatenate([x, y]), {"axis": 0}, (X, Y)),
    "Expand": Witness(lambda x: x.repeat(2, 0), inputs=(X, [2, 1, 1])),
    "Flatten": Witness(lambda x: x.reshape(1, -1)),
    "Gather": Witness(lambda x: x[..., [2, 0]], {"axis": 2}, (X, [2, 0])),
    "GatherElements": Witness(lambda x: x[2::-1], inputs=(X, [2, 1, 0]), x=np.ravel),
    "Identity": Witness(lambda x: x),
    "MatMul": Witness(lambda x: x * [0.5, 0], inputs=(X, [[0.5, 0]]), x=lambda x: x[..., None]),
    "Reshape": Witness(np.ravel, inputs=(X, [-1])),
    "Slice": Witness(lambda x: x[..., 1:3], inputs=(X, [1], [3], [2])),
    "Squeeze": Witness(lambda x: x[0], inputs=(X, [0])),
    "Transpose": Witness(np.transpose),
    "Unsqueeze": Witness(lambda x: x[None], inputs=(X, [0])),
}.items():
    examine(_op_type, _witness)
# A runtime may narrow int64 on its way in.
examine("Reshape", Witness(np.ravel, inputs=(X, [-1]), x=np.array([[2**53 + 1]]), dtypes=[INT64]))
