"""From what a user calls a runtime to the runtime."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.runtimes import Loaded, Runner, Runtime, as_proto, hanging
from onnxscript_nanfix.runtimes.onnxruntime import CPU, WEBGPU, OnnxRuntime
from onnxscript_nanfix.runtimes.openvino import OpenVino
from onnxscript_nanfix.runtimes.strict import Strict
from onnxscript_nanfix.runtimes.tract import Tract
from onnxscript_nanfix.runtimes.tvm import Tvm
from onnxscript_nanfix.runtimes.web import Web

RUNTIMES: dict[str, Callable[[], Runtime]] = {
    "onnxruntime": OnnxRuntime,
    "strict": Strict,
    "onnxruntime-web": Web,
    "webgpu": functools.partial(OnnxRuntime, WEBGPU),
    "openvino": OpenVino,
    "tvm": Tvm,
    "tract": Tract,
}


@dataclasses.dataclass(frozen=True)
class Function(Runtime):
    run: Runner

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"the function {getattr(self.run, '__name__', type(self.run).__name__)}"

    @property
    def can_hang(self) -> bool:
        """It may run on a GPU, and nothing can end it."""
        return True

    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded:
        proto = as_proto(hanging.with_stops(model))
        return lambda feeds: [np.asarray(each) for each in self.run(proto, dict(feeds))]


def name_of(runtime: Runtime) -> str | None:
    if isinstance(runtime, OnnxRuntime):
        return {CPU: "onnxruntime", WEBGPU: "webgpu"}.get(runtime.provider)
    return next((name for name, make in RUNTIMES.items() if make is type(runtime)), None)


def is_runtime(name: object) -> bool:
    is_provider = isinstance(name, str) and name.endswith("ExecutionProvider")
    return callable(name) or is_provider or (isinstance(name, str) and name in RUNTIMES)


def get_runtime(runtime: str | Runner) -> Runtime:
    if not is_runtime(runtime):
        raise ValueError(
            f"Unknown runtime {runtime!r}. Valid runtimes: {', '.join(RUNTIMES)}, a provider of "
            "ONNX Runtime, or a function (model, feeds) -> outputs."
        )
    if callable(runtime):
        return runtime if isinstance(runtime, Runtime) else Function(runtime)
    return RUNTIMES[runtime]() if runtime in RUNTIMES else OnnxRuntime(runtime)
