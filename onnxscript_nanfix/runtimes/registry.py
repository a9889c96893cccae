"""From what a user calls a runtime to the runtime."""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.runtimes import Loaded, Runner, Runtime, as_proto
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.runtimes.openvino import OpenVino
from onnxscript_nanfix.runtimes.strict import Strict
from onnxscript_nanfix.runtimes.tvm import Tvm

RUNTIMES = {"onnxruntime": OnnxRuntime, "strict": Strict, "openvino": OpenVino, "tvm": Tvm}


@dataclasses.dataclass(frozen=True)
class _Function(Runtime):
    run: Runner

    def __str__(self) -> str:
        return f"the function {getattr(self.run, '__name__', type(self.run).__name__)}"

    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded:
        proto = as_proto(model)
        return lambda feeds: [np.asarray(each) for each in self.run(proto, dict(feeds))]


def get_runtime(runtime: str | Runner, provider: str = OnnxRuntime.provider) -> Runtime:
    if provider != OnnxRuntime.provider:
        if runtime not in ("onnxruntime", provider):
            raise ValueError(f"A provider can't be given with the runtime {runtime!r}.")
        return OnnxRuntime(provider)
    if callable(runtime):
        return runtime if isinstance(runtime, Runtime) else _Function(runtime)
    if isinstance(runtime, str) and runtime.endswith("ExecutionProvider"):
        return OnnxRuntime(runtime)
    if not isinstance(runtime, str) or runtime not in RUNTIMES:
        raise ValueError(
            f"Unknown runtime {runtime!r}. Valid runtimes: {', '.join(RUNTIMES)}, a provider of "
            "ONNX Runtime, or a function (model, feeds) -> outputs."
        )
    return RUNTIMES[runtime]()
