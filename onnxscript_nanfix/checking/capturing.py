"""The torch programs behind an ONNX model. Capturing is slow, so it waits for a difference."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from onnxscript_nanfix import _upstream
from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.capture import capturing, eager, given
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.capture.patching import quietly
from onnxscript_nanfix.capture.translating import Translator
from onnxscript_nanfix.exporting.table import translation_table


class Unplaceable(Exception):
    """Says why a fault can't be traced to an operator."""


def _raising(program: ExportedProgram | str) -> ExportedProgram:
    if isinstance(program, str):
        raise Unplaceable(program)
    return program


@dataclasses.dataclass
class Programs:
    """Its properties raise `Unplaceable`."""

    model: Any
    example: Call
    dynamic_shapes: Any
    onnx_model: ir.Model
    # The decomposed program, if it came with the ONNX model, or why none can serve.
    given: ExportedProgram | str | None

    @property
    def captured(self) -> ExportedProgram:
        """The program before decomposition."""
        if isinstance(self._captured, str):
            raise Unplaceable(self._captured)
        return self._captured.program

    @property
    def decomposed(self) -> ExportedProgram:
        """The program whose nodes have the names of the ONNX values."""
        return _raising(self.given or self._decomposed)

    @property
    def any(self) -> ExportedProgram:
        try:
            return self.decomposed
        except Unplaceable:
            return self.captured

    @functools.cached_property
    def _captured(self) -> capturing.Capture | str:
        if isinstance(self.model, ExportedProgram):
            return given.as_capture(self.model)[0]
        choices = capturing.Choices(self.example.axis_specs(self.model, self.dynamic_shapes()))
        try:
            with quietly():
                return capturing.capture(self.model, self.example.copy(), choices)
        except capturing.Stopped as stop:
            return f"torch.export can't capture the model ({first_line(stop.error)})"

    @functools.cached_property
    def _decomposed(self) -> ExportedProgram | str:
        recorded = set(map(_upstream.recorded_fx_node, self.onnx_model.graph)) - {None}
        if not recorded:
            return (
                "the ONNX model has no export metadata, which ties its nodes to torch's operators"
            )
        if isinstance(capture := self._captured, str):
            return capture
        for program in self._decompositions(capture):
            if recorded <= {_upstream.parse_fx_node(n.format_node()) for n in program.graph.nodes}:
                return program
        return (
            "the ONNX model's export metadata doesn't correspond to this model as exported here; "
            "it may come from other code, another torch or a translation table of its own"
        )

    def _decompositions(self, capture: capturing.Capture) -> Iterator[ExportedProgram]:
        opset = max(self.onnx_model.opset_imports.get("", 18), 18)
        # What the table translates is not decomposed, so it must be the table that was used.
        ours = translation_table()
        for table, rewritten in (({}, None), (ours, ours), (ours, None)):
            yield Translator(table, opset, rewritten).decompose(capture).program
        # With dynamic axes, the numbers in torch's names count its own arithmetic on sizes too.
        options = {"dynamic_shapes": self.dynamic_shapes(), "opset_version": opset}
        for table in ({}, ours) if capture.symbols else ():
            try:
                with quietly(), eager.preserving(self.model):
                    own = {"optimize": False, "custom_translation_table": table, **options}
                    exported = self.example.export(torch.onnx.export, self.model, **own)
            except torch.onnx.OnnxExporterError:
                continue
            yield exported.exported_program
