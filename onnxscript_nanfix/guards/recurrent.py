"""Recurrent layers that keep a NaN, which a runtime's clipping of the gates would make finite."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import INF, NAN, arange, cast, ints, sliced, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, INT64, Tensor, constant, immune, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard


def _nans(x: Tensor) -> Tensor:
    return cast(op.IsNaN(x), FLOAT)


def _count(flags: Tensor, *axes: int, keepdims: bool = True) -> Tensor:
    return op.ReduceSum(flags, ints(*axes), keepdims=keepdims)


def _length(x: Tensor, axis: int) -> Tensor:
    """Shape has no `start` before opset 15."""
    return op.Gather(op.Shape(x), ints(axis))


def _by_gate(values: Tensor, r: Tensor) -> Tensor:
    """With the last of four axes split into one for the gates and one for the units."""
    return op.Reshape(values, op.Concat(ints(0, 0, 0, -1), _length(r, 2), axis=0))


def _products(x: Tensor, weights: Tensor) -> Tensor:
    return op.MatMul(widened(x), op.Transpose(widened(weights), perm=[0, 2, 1]))


def _sources(inputs: Tensor, r: Tensor, b: Tensor | None, directions: int) -> Tensor:
    """[steps, directions, batch, units]: above 0 where one of a unit's gates gets a NaN afresh."""
    gates = _nans(inputs) + op.Transpose(_count(_nans(r), 2), perm=[0, 2, 1])
    if b is not None:
        gates = gates + _count(op.Reshape(_nans(b), ints(directions, 2, -1)), 1)
    return _count(_by_gate(gates, r), 3, keepdims=False)


def _steps(x: Tensor) -> Tensor:
    return op.Reshape(arange(_length(x, 0)), ints(-1, 1, 1, 1))


def _last(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Each sequence's last step, on an axis of length 1."""
    if lengths is None:
        return sliced(x, 0, -1)
    return op.GatherElements(x, op.Expand(op.Max(lengths - 1, 0), op.Shape(sliced(x, 0, 0, 1))))


def _from_infinite_state(
    op_type: str,
    inputs: Tensor,
    r: Tensor,
    h: Tensor,
    lengths: Tensor | None,
    backward: list[int],
    resets_last: bool,
) -> Tensor:
    """The same for an infinite initial state. If its first step makes no NaN, no later one does."""
    ends = [_last(inputs, lengths) if reverse else sliced(inputs, 0, 0, 1) for reverse in backward]
    first = op.Concat(*(sliced(end, 1, i, i + 1) for i, end in enumerate(ends)), axis=1)
    gates = _by_gate(first + _products(h, r), r)
    flags = _count(_nans(gates), 3, keepdims=False)
    if op_type == "GRU":
        # A gate that is shut is 0, and meets the infinity that it should have held back.
        update, reset = (
            op.Equal(op.Gather(gates, cast(gate, INT64), axis=3), -INF) for gate in (0, 1)
        )
        is_infinite = op.Equal(op.Abs(h), INF)
        if resets_last:
            spoiled = cast(reset, FLOAT) * _count(cast(is_infinite, FLOAT), 2)
        else:
            spoiled = _count(cast(op.And(reset, is_infinite), FLOAT), 3)
        flags = flags + spoiled + cast(op.And(update, is_infinite), FLOAT)
    last = (_length(inputs, 0) if lengths is None else lengths) - 1
    starts = constant(np.reshape(backward, (-1, 1, 1)), INT64) * last
    return flags * cast(op.Equal(_steps(inputs), starts), FLOAT)


def _from_overflow(inputs: Tensor, r: Tensor, y: Tensor, backward: list[int]) -> Tensor:
    """The same for a state without bounds, as after Relu, whose infinities may cancel."""
    zero, sides = op.Expand(cast(0, y.dtype), op.Shape(sliced(y, 0, 0, 1))), []
    for position, reverse in enumerate(backward):
        parts = [sliced(y, 0, 1), zero] if reverse else [zero, sliced(y, 0, 0, -1)]
        sides.append(sliced(op.Concat(*parts, axis=0), 1, position, position + 1))
    return _nans(inputs + _products(op.Concat(*sides, axis=1), r))


def _keeping_nan(op_type: str, *inputs: Any, **attributes: Any) -> list[Tensor]:
    given: Any = (*inputs, *[None] * 7)
    x, w, r, b, lengths, h, c = given[:7]
    inside = None
    if lengths is not None:
        lengths = op.Reshape(cast(lengths, INT64), ints(1, 1, -1, 1))
        inside = cast(_steps(x) < lengths, FLOAT)
    direction = attributes.get("direction") or "forward"
    backward = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
    outputs = getattr(op, op_type)(*inputs, **attributes)
    with immune("ReduceSum CumSum", "digits"):
        # The product itself, since two infinities in one input can make a NaN too.
        products = _products(op.Unsqueeze(x, ints(1)), w)
        fresh, steps, lasts = _sources(products, r, b, len(backward)), [], []
        if h is not None:
            resets_last = bool(attributes.get("linear_before_reset"))
            fresh = fresh + _from_infinite_state(
                op_type, products, r, h, lengths, backward, resets_last
            )
        if op_type == "RNN" and set(attributes.get("activations") or ()) - {"Tanh"}:
            fresh = fresh + _from_overflow(products, r, outputs[0], backward)
        # A NaN in the cell shows in its own unit at once, and one in the state in every unit.
        fresh = fresh if c is None else fresh + _nans(c)
        fresh = fresh if inside is None else fresh * inside
        for position, reverse in enumerate(backward):
            own = op.Gather(fresh, ints(position), axis=1)
            flags = own + op.CumSum(_count(own, 3), cast(0, INT64), exclusive=1, reverse=reverse)
            if h is not None:
                flags = flags + _count(_nans(op.Gather(h, ints(position))), 2)
            steps.append(flags := flags if inside is None else flags * inside)
            lasts.append(op.Gather(flags if reverse else _last(flags, lengths), cast(0, INT64)))
    masks = op.Concat(*steps, axis=1), *[op.Concat(*lasts, axis=0)] * 2
    return [op.Where(mask > 0, NAN, each) for each, mask in zip(outputs, masks, strict=False)]


def _is_plain(*_: Any, layout: int = 0, **_attributes: Any) -> bool:
    return not layout


for _op_type, _gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    _witness = Witness(
        lambda x: np.cumsum(x * np.zeros(8), 0)[:, None],
        {"hidden_size": 8} | ({"activations": ["Relu"]} if _op_type == "RNN" else {}),
        (X, np.zeros((1, _gates * 8, 1)), np.zeros((1, _gates * 8, 8)), np.zeros((1, _gates * 16))),
        [[[1.0], [1.0]], [[NAN], [1.0]], [[1.0], [1.0]]],
    )
    guard(_op_type, "nan", _witness, handles=_is_plain, name="keeping_nan")(
        functools.partial(_keeping_nan, _op_type)
    )
