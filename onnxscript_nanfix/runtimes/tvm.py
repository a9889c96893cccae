"""TVM, compiled for the CPU."""

from __future__ import annotations

import copy

import numpy as np
import onnx

from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime


class Tvm(Runtime):
    def load(self, model: onnx.ModelProto) -> Loaded:
        import tvm
        from tvm.relax.frontend.onnx import from_onnx

        compiled = tvm.compile(from_onnx(copy.deepcopy(model)), "llvm")
        machine = tvm.relax.VirtualMachine(compiled, tvm.cpu())

        def run(feeds: Feeds) -> list[np.ndarray]:
            given = (feeds[each.name] for each in model.graph.input if each.name in feeds)
            results = machine["main"](*map(tvm.runtime.tensor, given))
            return [each.numpy() for each in ([results] if hasattr(results, "numpy") else results)]

        return run
