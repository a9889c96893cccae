"""Place a fault in a file that nothing ties to torch's operators, as TorchScript's exporter writes.

It is compared with a file that agrees with eager: our own export, or else itself in wider floats.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.runs import Runs
from onnxscript_nanfix.comparing import comparer, placing
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.pairing import Pairs
from onnxscript_nanfix.comparing.report import Finding
from onnxscript_nanfix.comparing.sides import Side, tolerance_for
from onnxscript_nanfix.diagnosing import findings, widening
from onnxscript_nanfix.diagnosing.references import Reference
from onnxscript_nanfix.runtimes.strict import Strict


@dataclasses.dataclass
class ForeignLocator:
    candidate: Candidate
    model: torch.nn.Module
    example: Call
    export: Callable[[], Any]
    tolerance: Tolerance

    def __post_init__(self) -> None:
        self._pairs: dict[bool, Pairs] = {}
        self._found: dict[str | None, Finding] = {}

    @functools.cached_property
    def _ours(self) -> Candidate | None:
        """None for a model that only the TorchScript exporter takes."""
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return Candidate(self.export(), self.example, self.candidate.names, Strict(), {})
        return None

    @functools.cached_property
    def _wider(self) -> Reference:
        return Reference(widening.widened(self.candidate.flat), Strict(), "a wider run")

    def _references(self) -> Iterator[Reference]:
        if ours := self._ours:
            inputs = {
                str(value.name): str(ours.inputs[position].name)
                for position, value in self.candidate.inputs.items()
                if position in ours.inputs
            }
            yield Reference(ours.flat, Strict(), "our export", True, inputs)
        yield self._wider

    def _is_cured_by_export(self, runs: Runs) -> bool:
        """On the runtime under test, where our export may have the same fault."""
        assert self._ours is not None
        side = dataclasses.replace(self._ours.side(runs.call), runtime=self.candidate.runtime)
        tolerance = tolerance_for(self.tolerance, side.model)
        with contextlib.suppress(Exception):
            return comparer.distance_of_all(side.outputs(), runs.expected, tolerance) <= 1
        return False

    def _paired(self, reference: Reference, tolerance: Tolerance) -> Pairs:
        """On the example, since the values of an edge input are too much alike."""
        if reference.is_another_file not in self._pairs:
            side = self.candidate.side(self.example)
            found = reference.pairs(side, reference.side(side.feeds), tolerance)
            self._pairs[reference.is_another_file] = found
        return self._pairs[reference.is_another_file]

    def _module(self, name: str | None) -> str | None:
        """That exporter numbers the further calls of a module."""
        known = dict(self.model.named_modules(remove_duplicate=False))
        return name if name is None or name in known else re.sub(r"_\d+$", "", name)

    def _finding(self, runs: Runs, reference: Reference) -> Finding | None:
        side = self.candidate.side(runs.call)
        other = reference.side(side.feeds)
        tolerance = tolerance_for(self.tolerance, reference.model)
        expected = other.outputs()
        if comparer.distance_of_all(expected, runs.expected, tolerance) > 1:
            return None
        pair = functools.partial(reference.pairs, tolerance=tolerance)
        pairs, outputs = self._paired(reference, tolerance), (runs.actual, expected)
        fault = placing.Comparison(side, other, pairs, tolerance, pair, *outputs).fault()
        if fault is None:
            return None
        if fault.node.name not in self._found:
            found = self._described(fault, side, outputs, tolerance, reference)
            is_repaired = (found.fix or "").startswith("repair")
            if reference.is_another_file and not is_repaired and self._is_cured_by_export(runs):
                remedy = "onnxscript_nanfix.export(), confirmed by trying"
                found = dataclasses.replace(found, fix="export()", _remedy=remedy)
            self._found[fault.node.name] = dataclasses.replace(found, input=runs.call.label)
        return self._found[fault.node.name]

    def _described(
        self,
        fault: placing.Fault,
        side: Side,
        outputs: Any,
        tolerance: Tolerance,
        reference: Reference,
    ) -> Finding:
        found = findings.of_a_fault(fault, side, outputs[0], outputs[1], tolerance, "")
        found = dataclasses.replace(found, module=self._module(found.module))
        if not reference.is_another_file:
            return found
        found, other = findings.in_both_files(found, fault), fault.counterpart
        operator = other and _upstream.recorded_fx_node(other)
        return dataclasses.replace(
            found, op=operator[1] if operator else found.op, reference_node=None
        )

    def locate(self, runs: Runs) -> Finding | None:
        for reference in self._references():
            # The reference may not run this input, or the runtime may not run the file in parts.
            with contextlib.suppress(Exception):
                if finding := self._finding(runs, reference):
                    return finding
        return None
