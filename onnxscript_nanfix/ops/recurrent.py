"""The operators that stand for a recurrent layer on packed sequences, and for the CTC loss."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF, arange, cast, ints, size_of, sliced, widened
from onnxscript_nanfix.formulas.tracing import Tensor, immune, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._loops import loop

SEQUENCES = declare(
    "sequences",
    "Packed sequences, an LSTM with proj_size and ctc_loss don't export. Needs export().",
    Witness(
        "F.ctc_loss(x, i, n, n - 1)", {"x": [[[-1.0, -2.0]], [[-3.0, -0.5]]], "i": [[1]], "n": [2]}
    ),
    ulp=16,
)


@translates(SEQUENCES, "onnxscript_nanfix::recurrent")
def recurrent(
    x: Tensor, w: Tensor, r: Tensor, b: Any, lengths: Any, h: Any, c: Any, mode: str, direction: str
) -> tuple[Tensor, ...]:
    lengths = None if lengths is None else cast(lengths, ir.DataType.INT32)
    common = {"direction": direction, "hidden_size": r.shape[2]}
    if mode == "LSTM":
        return tuple(op.LSTM(x, w, r, b, lengths, h, c, **common))
    if mode == "GRU":
        y, last = op.GRU(x, w, r, b, lengths, h, linear_before_reset=1, **common)
    else:
        activations = [mode.removeprefix("RNN_").title()] * (
            2 if direction == "bidirectional" else 1
        )
        y, last = op.RNN(x, w, r, b, lengths, h, activations=activations, **common)
    return y, last, op.Expand(cast(0, x.dtype), op.Shape(last))


def _log_of_sum(*terms: Tensor) -> Tensor:
    """A NaN that Max loses comes back through its own term."""
    with immune("Max", "nan"):
        largest = op.Max(*terms)
    largest = op.Where(op.Equal(largest, -INF), 0, largest)
    return op.Log(op.Sum(*(op.Exp(each - largest) for each in terms))) + largest


@translates(SEQUENCES, "onnxscript_nanfix::ctc_losses")
def ctc_losses(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> Tensor:
    """The forward variables of Graves et al. (2006), over the targets with blanks around them."""
    x, counts = widened(log_probs), op.Unsqueeze(target_lengths, ints(1))
    places = arange(size_of(targets, 1) * 2 + 1)
    is_label = op.And(op.Equal(op.Mod(places, 2), 1), places < counts * 2)
    padded = op.Pad(targets, ints(0, 0, 0, 1))
    labels = op.Where(is_label, op.Gather(padded, places / 2, axis=1), blank)

    def before(values: Tensor, count: int, filler: Any) -> Tensor:
        shifted = op.Pad(values, ints(0, count, 0, 0), cast(filler, values.dtype))
        return sliced(shifted, 1, 0, -count)

    may_skip = op.Not(op.Equal(labels, before(labels, 2, blank)))
    lengths = op.Unsqueeze(input_lengths, ints(1))

    def step(time: Tensor, alpha: Tensor) -> list[Tensor]:
        skipped = op.Where(may_skip, before(alpha, 2, -INF), -INF)
        emitted = op.GatherElements(op.Gather(x, time), labels, axis=1)
        new = _log_of_sum(alpha, before(alpha, 1, -INF), skipped) + emitted
        # Eager leaves the first step's later places at -inf, whatever they emit.
        new = op.Where(op.And(op.Equal(time, 0), places > 1), -INF, new)
        return [op.Where(time < lengths, new, alpha)]

    start = op.Where(op.Equal(places, 0), cast(0, x.dtype), cast(-INF, x.dtype))
    steps = op.Squeeze(size_of(x, 0))
    (alpha,) = loop("ctc", steps, step, [op.Expand(start, op.Shape(labels))])
    ends = [op.GatherElements(each, counts * 2, axis=1) for each in (alpha, before(alpha, 1, -INF))]
    return cast(-op.Squeeze(_log_of_sum(*ends), ints(1)), log_probs.dtype)
