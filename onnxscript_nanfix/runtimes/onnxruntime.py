"""ONNX Runtime, on any of its providers."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.runtimes import Loaded, Runtime

_PROTOBUF_LIMIT = 1 << 30


def _module() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError(
            "Checking needs ONNX Runtime: install onnxscript-nanfix with the extra cpu or gpu."
        ) from error
    return onnxruntime


@dataclasses.dataclass(frozen=True)
class OnnxRuntime(Runtime):
    provider: str = "CPUExecutionProvider"
    # Whether the runtime's own graph optimizer is on.
    optimize: bool = True

    def __post_init__(self) -> None:
        if self.provider not in (available := _module().get_available_providers()):
            raise ValueError(
                f"The provider {self.provider!r} is not available: {', '.join(available)} are."
            )

    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded:
        runtime, folder = _module(), None
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        # Idle sessions would otherwise spin on the cores that eager needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not self.optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL

        source: Any
        if isinstance(model, ir.Model) and _needs_data_file(model):
            folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            source = Path(folder.name, "model.onnx")
            ir.save(model, source, external_data="model.data")
        else:
            source = (
                ir.to_proto(model) if isinstance(model, ir.Model) else model
            ).SerializeToString()
        try:
            session = runtime.InferenceSession(source, options, providers=[self.provider])
        except Exception as error:
            raise ValueError(f"ONNX Runtime can't load the model: {first_line(error)}") from error
        # It falls back to the CPU without an error.
        if session.get_providers()[0] != self.provider:
            raise ValueError(f"The provider {self.provider!r} failed to start.")
        # The runtime maps the data file, so the folder lives as long as the session.
        session.folder = folder
        return lambda feeds: list(session.run(None, dict(feeds)))


def _needs_data_file(model: ir.Model) -> bool:
    weights = [value.const_value for value in model.graph.initializers.values()]
    external = any(isinstance(each, ir.ExternalTensor) for each in weights)
    return external or sum(each.nbytes for each in weights if each is not None) > _PROTOBUF_LIMIT
