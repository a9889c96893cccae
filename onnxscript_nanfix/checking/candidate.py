"""The ONNX model under test, and how a call of the torch model feeds it."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
import torch

from onnxscript_nanfix.capture.inputs import Call, to_array
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.files import loading
from onnxscript_nanfix.graphs.typing import flattened
from onnxscript_nanfix.passes.state import next_values
from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime, misfit

OnnxModel = torch.onnx.ONNXProgram | onnx.ModelProto | ir.Model | str | os.PathLike[str]
_T = TypeVar("_T")
# What the TorchScript exporter calls an input that was given no name.
_UNNAMED = re.compile(r"::|\.1$|^\d+$")


def _match_inputs(
    model: ir.Model, example: Call, names: list[str], buffers: Collection[str]
) -> dict[int, ir.Value]:
    """The ONNX input for each leaf of a call that has one: by name, or else in order."""
    state = next_values(model).keys() & set(buffers) - set(names)
    wanted = [x for x in model.graph.inputs if x.const_value is None and x.name not in state]
    if all(value.name in names for value in wanted):
        return {names.index(str(value.name)): value for value in wanted}
    for kinds in (torch.Tensor, torch.Tensor | int | float):
        given = [i for i, leaf in enumerate(example.leaves) if isinstance(leaf, kinds)]
        if len(given) == len(wanted):
            return dict(zip(given, wanted, strict=True))
    raise ValueError(
        f"The ONNX model takes the inputs {[value.name for value in wanted]}, "
        f"which don't correspond to the example's {names}."
    )


class Candidate:
    def __init__(
        self,
        model: OnnxModel,
        example: Call,
        names: list[str],
        runtime: Runtime,
        buffers: Mapping[str, torch.Tensor],
    ) -> None:
        self.model, self.names, self.runtime = (
            loading.as_ir(getattr(model, "model", model)),
            names,
            runtime,
        )
        self.opset = max(self.model.opset_imports.get("", 18), 18)
        self.inputs = _match_inputs(self.model, example, names, buffers)
        # What reports call each leaf.
        self.labels = list(names)
        for position, value in self.inputs.items():
            if not _UNNAMED.search(str(value.name)):
                self.labels[position] = str(value.name)
        # Either name may say that it is a mask.
        self.hints = [" ".join(each) for each in zip(names, self.labels, strict=True)]
        # By the name of an input, the position of the output that is fed back to it.
        self.state = next_values(self.model)
        self.output_names = self._without_state([str(v.name) for v in self.model.graph.outputs])
        self.output_count = len(self.output_names)
        # The buffers among them that have no default, or whose values have moved on since.
        self._buffers = {
            str(value.name): array
            for value in self.model.graph.inputs
            if value.name in self.state and value.name in buffers
            for array in [to_array(buffers[value.name]).copy()]
            if value.const_value is None or not np.array_equal(array, value.const_value.numpy())
        }
        self._ranks = [getattr(leaf, "ndim", 0) for leaf in example.leaves]
        self.plain_runtime = runtime.unoptimized()
        # Set if the model loads only with the runtime's graph optimizer off.
        self.load_error = None
        try:
            self._loaded = runtime.load(self.model)
        except ValueError as error:
            self._loaded, self.load_error = self._loaded_plainly, str(error)

    @functools.cached_property
    def _loaded_plainly(self) -> Loaded:
        return self.plain_runtime.load(self.model)

    @functools.cached_property
    def flat(self) -> ir.Model:
        """A typed copy to take apart, without the outputs of the state."""
        model = flattened(self.model)
        model.graph.outputs[:] = self._without_state(list(model.graph.outputs))
        return model

    def side(self, call: Call) -> Side:
        runtime = self.plain_runtime if self.load_error else self.runtime
        return Side(self.flat, runtime, self.feeds(call))

    def _without_state(self, outputs: list[_T]) -> list[_T]:
        return [each for n, each in enumerate(outputs) if n not in self.state.values()]

    def run(self, feeds: Feeds) -> list[np.ndarray]:
        return self._without_state(self._loaded(feeds))

    def run_unoptimized(self, feeds: Feeds) -> list[np.ndarray]:
        return self._without_state(self._loaded_plainly(feeds))

    def run_repeatedly(self, feeds: Feeds) -> Iterator[list[np.ndarray]]:
        """With the state fed back."""
        while True:
            outputs = self._loaded(feeds)
            feeds = {**feeds, **{name: outputs[n] for name, n in self.state.items()}}
            yield self._without_state(outputs)

    @property
    def dynamic_axes(self) -> dict[tuple[int, int], Any]:
        """By the position of a leaf and by its axis."""
        return {
            (position, axis): ir.SymbolicDim(None) if value.shape is None else value.shape[axis]
            for position, value in self.inputs.items()
            for axis in range(self._ranks[position])
            if value.shape is None or value.shape.is_dynamic(axis)
        }

    def feeds(self, call: Call) -> dict[str, np.ndarray]:
        """The ONNX inputs for a call. Raises if the model doesn't take their dtypes or shapes."""
        leaves, feeds = call.leaves, dict(self._buffers)
        for position, value in self.inputs.items():
            array = feeds[str(value.name)] = to_array(leaves[position])
            if problem := misfit(array, value):
                raise ValueError(f"{call.label}: {self.labels[position]!r} {problem}.")
        return feeds
