"""State that a caller feeds back, in which rounding adds up over many steps."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing.comparer import is_float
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
_RECORDING, _QUIET = 32, 0.01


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


def _quiet(feeds: Feeds, fed_back: Collection[str]) -> Feeds:
    def is_signal(name: str, x: Any) -> bool:
        is_floats = isinstance(x, np.ndarray) and x.ndim and is_float(x)
        return bool(is_floats) and name not in fed_back and "mask" not in name.lower()

    return {
        name: x * x.dtype.type(_QUIET) if is_signal(name, x) else x for name, x in feeds.items()
    }


def streams(feeds: Sequence[Feeds], fed_back: Collection[str], steps: int) -> list[list[Feeds]]:
    """The inputs of each step. Many inputs are taken for a recording, and a few are each held.

    The second stream is a quiet one, in which a state adds up errors as large as the signal.
    """
    turns = max(steps // 2 // len(feeds), 1)
    return [
        each * turns if len(each) >= _RECORDING else [x for x in each for _ in range(turns)]
        for each in ([*feeds], [_quiet(x, fed_back) for x in feeds])
    ]


def played(
    run: Loaded, stream: Sequence[Feeds], fed_back: Mapping[str, int]
) -> Iterator[list[Any]]:
    """The outputs of each step."""
    state: dict[str, np.ndarray] = {}
    for given in stream:
        if any(name in given and given[name].shape != x.shape for name, x in state.items()):
            state = {}
        yield (outputs := run({**given, **state}))
        state = {name: outputs[position] for name, position in fed_back.items()}
