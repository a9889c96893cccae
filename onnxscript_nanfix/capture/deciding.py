"""Answer the questions that Python asks of a tensor's values, at which torch.export would stop."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from onnxscript_nanfix.capture import frames, markers, steps
from onnxscript_nanfix.capture.calls import packet_name
from onnxscript_nanfix.capture.conditions import Condition, Decision, Script
from onnxscript_nanfix.capture.evaluating import UNKNOWN, Evaluator
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.capture.programs import value_of

_SYMBOLS: dict[type, Any] = {bool: torch.SymBool, int: torch.SymInt, float: torch.SymFloat}
# A loop whose end is only guessed may have none.
_MOST_GUESSES = 1000
_MOST_DISTINCT = 16


class Decider(contextlib.ExitStack):
    """Of one attempt to capture. It leaves a marker in the graph for each answer.

    Args:
        script: The first answers.
        earlier: The decisions on the example. If given, the inputs' values are not read: a question
            past the script gets the answer that it last got there.
    """

    def __init__(
        self, model: torch.nn.Module, call: Call, script: Script, earlier: Sequence[Decision] | None
    ) -> None:
        super().__init__()
        parts = model.named_parameters, model.named_buffers
        self._weights = [pair for each in parts for pair in each(remove_duplicate=False)]
        self._leaves, self._script = call.leaves, script
        self._guesses = None if earlier is None else {each.site: each.answer for each in earlier}
        self._answered: dict[Any, Condition] = {}
        self._evaluators: dict[bool, Evaluator] = {}

    def count(self, symbolic: Any) -> int | None:
        """The length of what `unique` gives is mostly small, so each is asked for as a branch."""
        mode = get_proxy_mode()
        nodes = mode.tracer.graph.nodes if mode and symbolic.pytype is int else ()
        results = (value_of(each) for each in nodes if "unique" in packet_name(each.target))
        lengths = (size for found in results for size in steps.tensors(found)[0].shape)
        if symbolic.expr not in map(steps.expression_of, lengths):
            return None
        return next((n for n in range(_MOST_DISTINCT) if torch.SymInt(symbolic) == n), None)

    def decide(self, symbolic: Any) -> Condition | None:
        """None if there is no answer."""
        question, mode = _SYMBOLS[symbolic.pytype](symbolic), get_proxy_mode()
        # Inside an operator nothing is traced, so no marker could be left.
        if mode is None or question not in mode.tracer.symnode_tracker:
            return None
        if symbolic.expr in self._answered:
            return self._answered[symbolic.expr]
        node, site = get_proxy_slot(question, mode.tracer).force().node, frames.site()
        number, known = len(self._answered), self._value(mode.tracer, node, with_inputs=False)
        if number < len(self._script):
            answer = self._script[number]
        elif known is not UNKNOWN or symbolic.pytype is float:
            # No other input would give the same float.
            answer = known
        elif self._guesses is None:
            answer = self._value(mode.tracer, node, with_inputs=True)
        elif number < len(self._script) + _MOST_GUESSES:
            answer = self._guesses.get(site, False if symbolic.pytype is bool else UNKNOWN)
        else:
            answer = UNKNOWN
        if answer is UNKNOWN:
            return None
        answer = symbolic.pytype(answer)
        weights = None if known is UNKNOWN else self._weights_behind(node)
        markers.leave(question, answer, number)
        decision = Decision(number, answer, symbolic._expr, site, weights)
        return self._answered.setdefault(symbolic.expr, Condition.of(decision, frames.source()))

    def _value(self, tracer: Any, node: Node, *, with_inputs: bool) -> Any:
        if with_inputs not in self._evaluators:
            given: list[Any] = [x for _, x in self._weights]
            given += [each if with_inputs else UNKNOWN for each in self._leaves]
            evaluator = Evaluator(tracer, given, draws=with_inputs)
            self._evaluators[with_inputs] = self.enter_context(evaluator)
        return self._evaluators[with_inputs].value(node)

    def _weights_behind(self, node: Node) -> frozenset[str]:
        needed = {node}
        for each in reversed(node.graph.nodes):
            if each in needed:
                needed.update(each.all_input_nodes)
        placeholders = zip(self._weights, node.graph.find_nodes(op="placeholder"), strict=False)
        return frozenset(name for (name, _), each in placeholders if each in needed)
