"""The `ONNXProgram` that `export()` returns."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_nanfix.files import saving
from onnxscript_nanfix.graphs.weights import has_data
from onnxscript_nanfix.passes import naming
from onnxscript_nanfix.passes.optimizer import OptimizePass


@dataclasses.dataclass(frozen=True)
class Form:
    is_optimized: bool
    # Whether the user supplies or may override the weights, so that nothing can rest on them.
    has_open_weights: bool

    @staticmethod
    def opens_weights(include_initializers: bool, keep_initializers_as_inputs: bool) -> bool:
        return keep_initializers_as_inputs or not include_initializers


def open_weight_names(program: torch.onnx.ONNXProgram, form: Form) -> list[str]:
    """Those without data, as on the meta device, and in an open form all of the `state_dict`."""
    assert program.exported_program is not None
    given = program.exported_program.state_dict if form.has_open_weights else ()
    return [
        name
        for name, value in program.model.graph.initializers.items()
        if name in given or not has_data(value.const_value)
    ]


def _interface(model: ir.Model) -> list[ir.Value]:
    return [*model.graph.inputs, *model.graph.outputs]


class Program(torch.onnx.ONNXProgram):
    """Guards are left out and constants folded for the weights at hand, so others need a new graph.

    Args:
        build: Makes the model anew, in a form and with some weights replaced.
        axis_specs: What the user said of each dynamic axis, whose bounds the file doesn't hold.
    """

    def __init__(
        self,
        finished: torch.onnx.ONNXProgram,
        form: Form,
        build: Callable[[Form, dict[str, torch.Tensor]], ir.Model],
        axis_specs: Mapping[tuple[int, int], Any],
    ) -> None:
        super().__init__(finished.model, finished.exported_program)
        self._form, self._build, self.axis_specs = form, build, axis_specs
        self._weights: dict[str, torch.Tensor] = {}
        self._built = self._parts()

    def _parts(self) -> list[Any]:
        return [*_interface(self.model), *self.model.graph.all_nodes()]

    def _rebuild(self, form: Form, weights: dict[str, torch.Tensor]) -> None:
        if self._parts() != self._built:
            raise ValueError(
                "The graph has been edited since the export. Other weights need it built anew, "
                "which would undo the edits. Apply the weights first, or export with "
                "keep_initializers_as_inputs=True, whose graph holds for any weights."
            )
        old, new = self.model, self._build(form, weights)
        pairs = zip(_interface(old), _interface(new), strict=True)
        # By name, since without the optimizer one value may stand in several places.
        names: dict[str, ir.Value] = {}
        for before, after in pairs:
            names.setdefault(str(before.name), after)
            after.shape, after.doc_string = before.shape, before.doc_string
        naming.rename(new, {value: name for name, value in names.items()})
        for field in ("doc_string", "domain", "model_version", "producer_name", "producer_version"):
            setattr(new, field, getattr(old, field))
        new.metadata_props.update(old.metadata_props)
        new.ir_version = old.ir_version
        self.release()
        self.model, self._form, self._weights = new, form, weights
        self._built = self._parts()

    def apply_weights(self, state_dict: dict[str, torch.Tensor]) -> None:
        """Replace weights by their names in torch, those that were folded into others too."""
        if self._form.has_open_weights and self._parts() != self._built:
            self.release()
            super().apply_weights(state_dict)
        else:
            self._rebuild(self._form, self._weights | state_dict)

    def optimize(self) -> None:
        """Run the optimizer that keeps values, in place of onnxscript's."""
        if self._parts() != self._built:
            self.release()
            OptimizePass()(self.model)
        elif not self._form.is_optimized:
            self._rebuild(dataclasses.replace(self._form, is_optimized=True), self._weights)

    def save(
        self,
        destination: str | os.PathLike[str],
        *,
        include_initializers: bool = True,
        keep_initializers_as_inputs: bool = False,
        external_data: bool | None = None,
    ) -> None:
        """As in torch. If the user gets to set the weights, the graph is first built for any."""
        initializers = self.model.graph.initializers.items()
        absent = [name for name, value in initializers if not has_data(value.const_value)]
        if absent and include_initializers:
            raise ValueError(
                f"The weight {absent[0]!r} has no data to save. Give the weights with "
                "apply_weights(), or leave them out with export_params=False."
            )
        opens = Form.opens_weights(include_initializers, keep_initializers_as_inputs)
        if opens and not self._form.has_open_weights:
            self._rebuild(dataclasses.replace(self._form, has_open_weights=True), self._weights)
        inputs = self.model.graph.inputs
        # torch appends every initializer to the inputs, and those of the state are there already.
        state = [each for each in inputs if keep_initializers_as_inputs and each.is_initializer()]
        for value in state:
            inputs.remove(value)
        save = functools.partial(
            super().save,
            include_initializers=include_initializers,
            keep_initializers_as_inputs=keep_initializers_as_inputs,
            external_data=external_data,
        )
        try:
            saving.save_atomically(Path(destination), save)
        finally:
            inputs.extend(state)
