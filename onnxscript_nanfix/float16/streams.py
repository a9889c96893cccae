"""Run a model over many steps with its state fed back."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import feeding
from onnxscript_nanfix.comparing.report import listed
from onnxscript_nanfix.float16 import feedback
from onnxscript_nanfix.float16.planning import Plan
from onnxscript_nanfix.graphs.typing import float_dtype
from onnxscript_nanfix.runtimes import Feeds, Loaded
from onnxscript_nanfix.runtimes.strict import Strict

# A stream has as many steps as this much work allows, with each node counted as some of it.
_WORK, _WORK_OF_A_NODE, _FEWEST_STEPS, _MOST_STEPS = 2e9, 2e4, 16, 1024
_STEPS_JUDGED = 128
Outputs = list[np.ndarray]


class Streams:
    """They have no steps for a model without state."""

    def __init__(
        self,
        reference: ir.Model,
        model: ir.Model,
        plan: Plan,
        feeds: list[Feeds],
        expected: list[Outputs],
    ) -> None:
        inputs, outputs = model.graph.inputs, model.graph.outputs
        self._states = states = feedback.states(model, plan.flows, feeds, expected)
        # Each input of the state, with the output that is its next value.
        self.carried = [(x, outputs[states[x.name]]) for x in inputs if x.name in states]
        floats = [position for position, value in enumerate(outputs) if float_dtype(value)]
        # The state matters only for what it does to others.
        self._compared = [each for each in floats if each not in states.values()] or floats
        cost = sum(plan.work.values()) + _WORK_OF_A_NODE * (len(plan.nodes) + 1)
        steps = int(np.clip(_WORK / cost, _FEWEST_STEPS, _MOST_STEPS))
        self._inputs = feedback.streams(feeds, states, steps) if states else []
        self._expected = self.of_a_model(reference)

    def of(self, run: Loaded) -> list[Outputs]:
        """Of each step. Other outputs are left empty, since a tolerance goes by position."""
        steps = (x for each in self._inputs for x in feedback.played(run, each, self._states))
        return [
            [x if position in self._compared else np.empty(0) for position, x in enumerate(each)]
            for each in steps
        ]

    def of_a_model(self, model: ir.Model) -> list[Outputs]:
        if not self._states:
            return []
        run = Strict().load(model)
        return self.of(lambda feeds: run(feeding.in_the_types_of(model, feeds)))

    def judged(self, stream: list[Outputs]) -> list[tuple[Outputs, Outputs]]:
        """Some steps, the last among them, each with what float32 gives."""
        steps = list(zip(stream, self._expected, strict=True))
        return steps[:: -max(len(steps) // _STEPS_JUDGED, 1)]

    def notes(self) -> list[str]:
        if not self._states:
            return []
        pairs = listed([f"{result.name!r} into {x.name!r}" for x, result in self.carried])
        return [f"The state was fed back, and verified over {len(self._expected)} steps: {pairs}."]
