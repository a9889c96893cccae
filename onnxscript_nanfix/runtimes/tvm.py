"""TVM, compiled for the CPU."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime, as_proto


def _as_array(result: Any) -> np.ndarray:
    """A shape comes as a tuple, and one of its sizes as a number."""
    return result.numpy() if hasattr(result, "numpy") else np.array(result, np.int64)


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
            return list(map(_as_array, results if len(proto.graph.output) > 1 else [results]))

        return run
