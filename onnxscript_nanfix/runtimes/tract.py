"""tract, on the CPU."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime, as_proto


class Tract(Runtime):
    name = package = "tract"

    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded:
        import tract

        proto = as_proto(model)
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(proto, path := Path(folder, "model.onnx"))
            runnable = tract.onnx().load(path).into_model().into_runnable()

        def run(feeds: Feeds) -> list[np.ndarray]:
            given = [
                np.array(feeds[x.name], order="C") for x in proto.graph.input if x.name in feeds
            ]
            # Copied, since the array is a view of memory that goes with the tensor.
            return [each.to_numpy().copy() for each in runnable.run(given)]

        return run
