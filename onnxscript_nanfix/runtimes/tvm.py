"""TVM, compiled for the CPU."""

from __future__ import annotations

import copy

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime, as_proto


class Tvm(Runtime):
    name, package = "TVM", "apache-tvm"

    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded:
        import tvm
        from tvm.relax.frontend.onnx import from_onnx

        proto = as_proto(model)
        compiled = tvm.compile(from_onnx(copy.deepcopy(proto)), "llvm")
        machine = tvm.relax.VirtualMachine(compiled, tvm.cpu())

        def run(feeds: Feeds) -> list[np.ndarray]:
            given = (feeds[each.name] for each in proto.graph.input if each.name in feeds)
            results = machine["main"](*map(tvm.runtime.tensor, given))
            return [each.numpy() for each in ([results] if hasattr(results, "numpy") else results)]

        return run
