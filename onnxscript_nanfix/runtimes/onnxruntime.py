"""ONNX Runtime, on any of its providers."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import importlib.metadata
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix import _upstream
from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.files import readable, saving
from onnxscript_nanfix.graphs.typing import flattened, has_halves
from onnxscript_nanfix.graphs.weights import size_of_weights
from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime, hanging

_PROTOBUF_LIMIT = 1 << 30
CPU, CUDA, WEBGPU = "CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"


def _module() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError(
            "This needs ONNX Runtime: install onnxscript-nanfix with the extra cpu or gpu."
        ) from error
    return onnxruntime


@functools.cache
def webgpu_devices() -> list[Any]:
    """The devices of the WebGPU provider, which is a plug-in."""
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError as error:
        raise ImportError("WebGPU needs the package onnxruntime-ep-webgpu.") from error
    _module().register_execution_provider_library("onnxscript_nanfix", plugin.get_library_path())
    found = [each for each in _module().get_ep_devices() if each.ep_name == WEBGPU]
    if not found:
        raise ValueError(
            "The WebGPU provider finds no GPU. For a software adapter, set "
            "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1."
        )
    return found[:1]


@functools.cache
def _preload_cuda() -> None:
    """The libraries that pip has installed are on no search path."""
    # Before 1.21 there is no such function. It prints, and a command's output may be JSON.
    with contextlib.redirect_stdout(sys.stderr):
        getattr(_module(), "preload_dlls", lambda: None)()


def open_session(source: Any, options: Any, provider: str, *, is_16_bit: bool = False) -> Any:
    """ONNX Runtime would fall back to the CPU without an error, at the start or in any run."""
    if provider in (CUDA, _TENSORRT):
        _preload_cuda()
    if provider == WEBGPU:
        options.add_provider_for_devices(webgpu_devices(), {})
        session = _module().InferenceSession(source, options)
    else:
        # TF32 keeps ten bits of a product's operands, which would pass for a fault of the model.
        # A 16-bit model has no more, and without TF32 gets other convolutions than its users do.
        chosen = (provider, {"use_tf32": "0"}) if provider == CUDA and not is_16_bit else provider
        session = _module().InferenceSession(source, options, providers=[chosen])
    if (first := session.get_providers()[0]) != provider:
        raise RuntimeError(f"{provider} is not available, and {first} would run in its place.")
    session.disable_fallback()
    return session


@dataclasses.dataclass(frozen=True)
class OnnxRuntime(Runtime):
    provider: str = CPU
    # Whether the runtime's own graph optimizer is on.
    optimize: bool = True
    falls_back: bool = True

    def __post_init__(self) -> None:
        if self.provider == WEBGPU:
            webgpu_devices()
        elif self.provider not in (available := _module().get_available_providers()):
            raise ValueError(
                f"The provider {self.provider!r} is not available: {', '.join(available)} are."
            )

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"ONNX Runtime, {self.provider}"

    @property
    def version(self) -> str:
        own = _module().__version__
        if self.provider == WEBGPU:
            return f"{own} with plug-in {importlib.metadata.version('onnxruntime-ep-webgpu')}"
        return own

    def __str__(self) -> str:
        return f"ONNX Runtime {self.version}, {self.provider}"

    def not_examined(self) -> list[str]:
        default = "TF32, this provider's default: a model with no 16-bit float ran with use_tf32=0."
        return [default] if self.provider == CUDA else []

    @property
    def can_hang(self) -> bool:
        return self.provider == CUDA

    def unoptimized(self) -> OnnxRuntime:
        return dataclasses.replace(self, optimize=False)

    def on_device(self) -> OnnxRuntime:
        return dataclasses.replace(self, falls_back=self.provider == CPU)

    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded:
        runtime, folder = _module(), None
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        # Idle sessions would otherwise spin on the cores that eager needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not self.optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not self.falls_back:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")

        model = hanging.with_stops(model) if self.can_hang else model
        is_16_bit = self.provider == CUDA and has_halves(flattened(model))
        source: Any
        if isinstance(model, ir.Model) and _needs_data_file(model):
            folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            source = Path(folder.name, "model.onnx")
            saving.write_model(model, source, external=True)
        else:
            source = (
                readable.to_proto(model) if isinstance(model, ir.Model) else model
            ).SerializeToString()
        try:
            session = open_session(source, options, self.provider, is_16_bit=is_16_bit)
        except Exception as error:
            cause = _missing_kernel(model, str(error)) or first_line(error)
            raise ValueError(f"ONNX Runtime can't load the model: {cause}") from error
        # The runtime maps the data file, so the folder lives as long as the session.
        session.folder = folder
        if any("bfloat16" in each.type for each in (*session.get_inputs(), *session.get_outputs())):
            return functools.partial(_run_with_bfloat16, session)
        return lambda feeds: list(session.run(None, dict(feeds)))


def _needs_data_file(model: ir.Model) -> bool:
    weights = (value.const_value for g in model.graphs() for value in g.initializers.values())
    is_external = any(isinstance(each, ir.ExternalTensor) for each in weights)
    return is_external or size_of_weights(model) > _PROTOBUF_LIMIT


def _missing_kernel(model: onnx.ModelProto | ir.Model, message: str) -> str | None:
    found = re.search(r"implementation for (\w+)\(\d+\) node with name '(.*)'", message)
    if found is None:
        return None
    graph = (model if isinstance(model, ir.Model) else readable.from_proto(model)).graph
    nodes = (n for n in graph.all_nodes() if (n.op_type, n.name or "") == found.groups())
    text = f"it has no kernel for the {found[1]} node {found[2]!r}"
    if node := next(nodes, None):
        operand = node.inputs[node.op_type == "Where"] if node.inputs else None
        text += f" in {operand.dtype.numpy()}" if operand and operand.dtype else ""
        text += f", from {source}" if (source := _upstream.recorded_source(node)) else ""
    return f"{text}."


def _run_with_bfloat16(session: Any, feeds: Feeds) -> list[np.ndarray]:
    """Through the values' memory, since the Python API converts no bfloat16."""
    make = _module().OrtValue

    def value(array: np.ndarray) -> Any:
        if array.dtype != ml_dtypes.bfloat16:
            return make.ortvalue_from_numpy(array)
        return make.ortvalue_from_numpy_with_onnx_type(
            array.view(np.uint16), onnx.TensorProto.BFLOAT16
        )

    def array(value: Any) -> np.ndarray:
        if "bfloat16" not in value.data_type():
            return value.numpy()
        memory = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
        return np.frombuffer(memory, ml_dtypes.bfloat16).reshape(value.shape()).copy()

    arrays = {name: np.array(each, order="C") for name, each in feeds.items()}
    values = {name: value(each) for name, each in arrays.items()}
    return [array(each) for each in session.run_with_ort_values(None, values)]
