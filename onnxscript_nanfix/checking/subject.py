"""The ONNX model under test, tied to the torch program that it was translated from."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from onnxscript_nanfix import _loading, _upstream, exporter
from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.checking.comparison import to_array
from onnxscript_nanfix.checking.inputs import Call
from onnxscript_nanfix.checking.runtime import Session

OnnxModel = torch.onnx.ONNXProgram | onnx.ModelProto | ir.Model | str | os.PathLike[str]

_FX_NODE = re.compile(r"%(\w+) .*?target=(?:torch\.ops\.)?([\w.]+)")


class Unplaceable(Exception):
    """Says why a fault can't be traced to an operator."""


class Subject:
    def __init__(
        self,
        model: Any,
        example: Call,
        onnx_model: OnnxModel | None,
        provider: str,
        options: Mapping[str, Any],
    ) -> None:
        self.torch_model, self.example, self.provider = model, example, provider
        self.names = example.names(model)
        self._options = dict(options)
        if onnx_model is None:
            onnx_model = example.export(exporter.export, model, **options)

        self._program = None
        if isinstance(onnx_model, torch.onnx.ONNXProgram):
            self.model, self._program = onnx_model.model, onnx_model.exported_program
        elif isinstance(onnx_model, onnx.ModelProto):
            self.model = ir.from_proto(onnx_model)
        elif isinstance(onnx_model, ir.Model):
            self.model = onnx_model
        elif isinstance(onnx_model, str | os.PathLike):
            self.model = _loading.load_model(onnx_model)
        else:
            raise TypeError(
                "onnx_model must be an ONNXProgram, a ModelProto or a path, "
                f"not {type(onnx_model).__name__}."
            )
        self.inputs = self._match_inputs()
        # Set if the model loads only with the runtime's graph optimizer off.
        self.load_error = None
        try:
            self.session = Session(self.model, provider, optimize=True)
        except ValueError as error:
            self.session, self.load_error = self.unoptimized_session, str(error)

    @property
    def opset(self) -> int:
        return max(self.model.opset_imports.get("", 18), 18)

    @functools.cached_property
    def unoptimized_session(self) -> Session:
        return Session(self.model, self.provider, optimize=False)

    def _match_inputs(self) -> dict[int, ir.Value]:
        """The ONNX input for each leaf of a call that has one: by name, or else in order."""
        wanted = [value for value in self.model.graph.inputs if value.const_value is None]
        if all(value.name in self.names for value in wanted):
            return {self.names.index(str(value.name)): value for value in wanted}
        for kinds in (torch.Tensor, torch.Tensor | int | float):
            given = [i for i, leaf in enumerate(self.example.leaves) if isinstance(leaf, kinds)]
            if len(given) == len(wanted):
                return dict(zip(given, wanted, strict=True))
        raise ValueError(
            f"The ONNX model takes the inputs {[value.name for value in wanted]}, "
            f"which don't correspond to the example's {self.names}."
        )

    def feeds(self, call: Call) -> dict[str, np.ndarray]:
        """The ONNX inputs for a call. Raises if the model doesn't take their dtypes or shapes."""
        leaves, feeds = call.leaves, {}
        for position, value in self.inputs.items():
            array = feeds[str(value.name)] = to_array(leaves[position])
            what = f"{call.label}: {self.names[position]!r} has"
            if value.dtype is not None and value.dtype.numpy() != array.dtype:
                taken = value.dtype.numpy()
                raise ValueError(f"{what} dtype {array.dtype}, but the ONNX model takes {taken}.")
            if value.shape is not None and not _fits(array.shape, value.shape):
                raise ValueError(
                    f"{what} shape {list(array.shape)}, but the ONNX model takes {value.shape}."
                )
        return feeds

    def _dynamic_shapes(self) -> Any:
        """Those that the user gave, or else the ones that the ONNX inputs show."""
        if "dynamic_shapes" in self._options:
            return self._options["dynamic_shapes"]
        axes = {
            position: [axis for axis, size in enumerate(value.shape or ()) if type(size) is not int]
            for position, value in self.inputs.items()
        }
        return self.example.dynamic_shapes(self.torch_model, axes)

    @functools.cached_property
    def captured(self) -> torch.export.ExportedProgram | Unplaceable:
        """The program before decomposition."""
        if isinstance(self.torch_model, torch.export.ExportedProgram):
            return self.torch_model
        try:
            call = self.example.copy()
            return _upstream.capture(
                self.torch_model, call.args, call.kwargs, self._dynamic_shapes()
            )
        except Exception as error:
            return Unplaceable(f"torch.export can't capture the model ({first_line(error)})")

    @functools.cached_property
    def program(self) -> torch.export.ExportedProgram | Unplaceable:
        """The decomposed program, whose nodes have the names of the ONNX values."""
        if self._program is not None:
            return self._program
        texts = (node.metadata_props.get(_upstream.FX_NODE_KEY, "") for node in self.model.graph)
        recorded = {match.groups() for text in texts if (match := _FX_NODE.match(text))}
        if not recorded:
            return Unplaceable(
                "the ONNX model has no export metadata, which ties its nodes to torch's operators"
            )
        if isinstance(self.captured, Unplaceable):
            return self.captured
        # What the table translates is not decomposed, so it must be the table that was used.
        for table in ({}, exporter.translation_table()):
            program = _upstream.decompose(self.captured, table, self.opset)
            matches = (_FX_NODE.match(node.format_node() or "") for node in program.graph.nodes)
            if recorded <= {match.groups() for match in matches if match}:
                return program
        return Unplaceable(
            "the ONNX model's export metadata doesn't correspond to this model as exported here; "
            "it may come from other code, another torch or a translation table of its own"
        )


def _fits(shape: tuple[int, ...], declared: ir.Shape) -> bool:
    return len(shape) == len(declared) and all(
        size == wanted for size, wanted in zip(shape, declared, strict=True) if type(wanted) is int
    )
