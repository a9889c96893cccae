"""Place a fault on an input that the example's path may not cover."""

from __future__ import annotations

import dataclasses

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import markers
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.capturing import Programs, Unplaceable
from onnxscript_nanfix.checking.locating import Locator, Verdict
from onnxscript_nanfix.checking.program import Run
from onnxscript_nanfix.checking.runs import Runs
from onnxscript_nanfix.checking.sides import Sides
from onnxscript_nanfix.comparing.comparer import Tolerance, compare_all

ELSEWHERE = "this input takes another path through the model than the example"


class PathLocator:
    def __init__(
        self, candidate: Candidate, programs: Programs, sides: Sides, tolerance: Tolerance
    ) -> None:
        self._candidate, self._programs = candidate, programs
        self._sides, self._tolerance = sides, tolerance
        self._on_the_path = Locator(candidate, programs, tolerance)

    def _is_covered(self, runs: Runs) -> bool:
        """Whether the program that was captured on the example is right for an input."""
        try:
            outputs = Run(self._programs.any, runs.call).outputs
        except Unplaceable:
            return False
        if len(outputs) != len(runs.expected):
            return False
        return not compare_all(outputs, runs.expected, self._tolerance)

    def _branches_on_values(self) -> bool:
        try:
            return bool(markers.conditions(self._programs.any))
        except Unplaceable:
            return False

    def _is_quantized_afterwards(self) -> bool:
        """A quantizer's nodes have no export metadata, and stand for nothing in the model."""
        nodes = (each for each in self._candidate.model.graph if "QuantizeLinear" in each.op_type)
        if all(map(_upstream.recorded_fx_node, nodes)):
            return False
        try:
            return not any(
                "quantize" in str(each.target) for each in self._programs.any.graph.nodes
            )
        except Unplaceable:
            return False

    def locate(self, runs: Runs) -> Verdict:
        if not (runs.differences or runs.failure):
            return Verdict()
        if runs.differences and self._is_quantized_afterwards():
            return Verdict(is_quantized=True)
        broken = self._sides.broken(runs.call)
        if (broken is None and not self._branches_on_values()) or self._is_covered(runs):
            return self._on_the_path.locate(runs) if runs.differences else Verdict()
        verdict = Verdict()
        if runs.differences:
            # A capture on this input can still tell rounding from a fault.
            there = dataclasses.replace(self._programs, example=runs.call, given=ELSEWHERE)
            verdict = Locator(self._candidate, there, self._tolerance).locate(runs)
        has_paths = any(node.op_type == "If" for node in self._candidate.model.graph)
        if verdict.excuse or verdict.overflow or has_paths or broken is None:
            return verdict
        return Verdict(assumption=(self._sides.text(broken), broken.source))
