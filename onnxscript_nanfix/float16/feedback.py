"""State that a caller feeds back, in which rounding adds up over many steps."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.float16.flows import Flows
from onnxscript_nanfix.graphs.typing import MOVING, float_dtype
from onnxscript_nanfix.runtimes import Feeds, Loaded

RECURRENT = {"LSTM", "GRU", "RNN"}
# "hidden_states" is what transformers calls any layer's input.
_STATE = re.compile(r"(?<!hidden_)state|carry", re.IGNORECASE)
# These say so only if the output's name does too.
_MAYBE_STATE = re.compile(
    r"hidden(?!_states)|cell|cache|mem|past|present|prev|running|buffer|accum|history"
    r"|(^|[_.])[hc][xn]?\d*($|[_.])",
    re.IGNORECASE,
)
_NEXT = re.compile(r"next|new|updated", re.IGNORECASE)
_INITIAL_STATE = 5
_RECORDING = 32


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name))


def _starts_a_recurrence(value: ir.Value, flows: Flows) -> bool:
    forms = flows.after(value, lambda node: node.op_type in MOVING)
    uses = (use for each in forms for use in each.uses())
    return any(node.op_type in RECURRENT and position >= _INITIAL_STATE for node, position in uses)


def states(
    model: ir.Model, flows: Flows, feeds: Sequence[Feeds], outputs: Sequence[list[np.ndarray]]
) -> dict[str, int]:
    """By the name of an input, the position of the output that is evidently its next value."""
    likeness: dict[tuple[str, int], float] = {}
    for value in filter(float_dtype, model.graph.inputs):
        name, reached = str(value.name), flows.after(value)
        given = [each.get(name, value.const_value) for each in feeds]
        is_state = _STATE.search(name) or _starts_a_recurrence(value, flows)
        for position, output in enumerate(model.graph.outputs):
            shapes = zip(given, outputs, strict=True)
            if output not in reached or output.dtype != value.dtype:
                continue
            other = str(output.name)
            is_hinted = any(each.search(other) for each in (_STATE, _MAYBE_STATE, _NEXT))
            is_named = _NEXT.search(other) and _words(name) <= _words(other)
            is_evident = is_state or is_named or (is_hinted and _MAYBE_STATE.search(name))
            if is_evident and all(x.shape == y[position].shape for x, y in shapes):  # type: ignore[union-attr]
                ratio = difflib.SequenceMatcher(None, name, other).ratio()
                likeness[name, position] = ratio + is_hinted
    found: dict[str, int] = {}
    for name, position in sorted(likeness, key=lambda pair: -likeness[pair]):
        if name not in found and position not in found.values():
            found[name] = position
    return found


def stream(
    run: Loaded, feeds: Sequence[Feeds], fed_back: Mapping[str, int], steps: int
) -> Iterator[list[Any]]:
    """The outputs of each step. Many inputs are taken for a recording, and a few are each held."""
    turns = max(steps // len(feeds), 1)
    order = (
        [*feeds] * turns if len(feeds) >= _RECORDING else [x for x in feeds for _ in range(turns)]
    )
    state: dict[str, np.ndarray] = {}
    for given in order:
        if any(name in given and given[name].shape != x.shape for name, x in state.items()):
            state = {}
        yield (outputs := run({**given, **state}))
        state = {name: outputs[position] for name, position in fed_back.items()}
