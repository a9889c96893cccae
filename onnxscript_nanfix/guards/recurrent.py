"""Recurrent layers that keep a NaN, which a runtime's clipping of the gates would make finite."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import NAN, cast, ints, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, INT64, Tensor, immune, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard


def _nans(x: Tensor) -> Tensor:
    return cast(op.IsNaN(x), FLOAT)


def _count(flags: Tensor, *axes: int, keepdims: bool = True) -> Tensor:
    return op.ReduceSum(flags, ints(*axes), keepdims=keepdims)


def _sources(x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, directions: int) -> Tensor:
    """[steps, directions, batch, units]: above 0 where one of a unit's gates gets a NaN afresh."""
    # The product itself, since two infinities in one input can make a NaN too.
    gates = _nans(
        op.MatMul(op.Unsqueeze(widened(x), ints(1)), op.Transpose(widened(w), perm=[0, 2, 1]))
    )
    gates = gates + op.Transpose(_count(_nans(r), 2), perm=[0, 2, 1])
    if b is not None:
        gates = gates + _count(op.Reshape(_nans(b), ints(directions, 2, -1)), 1)
    by_gate = op.Concat(ints(0, 0, 0, -1), op.Gather(op.Shape(r), ints(2)), axis=0)
    return _count(op.Reshape(gates, by_gate), 3, keepdims=False)


def _keeping_nan(op_type: str, *inputs: Any, **attributes: Any) -> list[Tensor]:
    given: Any = (*inputs, *[None] * 7)
    x, w, r, b, _, h, c = given[:7]
    direction = attributes.get("direction") or "forward"
    backward = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
    with immune("ReduceSum CumSum", "digits"):
        fresh, steps, lasts = _sources(x, w, r, b, len(backward)), [], []
        # A NaN in the cell shows in its own unit at once, and one in the state in every unit.
        fresh = fresh if c is None else fresh + _nans(c)
        for position, reverse in enumerate(backward):
            own = op.Gather(fresh, ints(position), axis=1)
            flags = own + op.CumSum(_count(own, 3), cast(0, INT64), exclusive=1, reverse=reverse)
            if h is not None:
                flags = flags + _count(_nans(op.Gather(h, ints(position))), 2)
            steps.append(flags)
            lasts.append(op.Gather(flags, cast(reverse - 1, INT64)))
    masks = op.Concat(*steps, axis=1), *[op.Concat(*lasts, axis=0)] * 2
    outputs = getattr(op, op_type)(*inputs, **attributes)
    return [op.Where(mask > 0, NAN, each) for each, mask in zip(outputs, masks, strict=False)]


def _is_plain(*inputs: Any, layout: int = 0, **_: Any) -> bool:
    return not layout and (len(inputs) < 5 or inputs[4] is None)


for _op_type, _gates in (("GRU", 3), ("LSTM", 4)):
    _witness = Witness(
        lambda x: np.cumsum(x * np.zeros(8), 0)[:, None],
        {"hidden_size": 8},
        (X, np.zeros((1, _gates * 8, 1)), np.zeros((1, _gates * 8, 8)), np.zeros((1, _gates * 16))),
        [[[1.0], [1.0]], [[NAN], [1.0]], [[1.0], [1.0]]],
    )
    guard(_op_type, "nan", _witness, handles=_is_plain)(functools.partial(_keeping_nan, _op_type))
