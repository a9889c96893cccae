"""Running a model on ONNX Runtime."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix._errors import first_line

_PROTOBUF_LIMIT = 1 << 30


def _onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError(
            "Checking needs ONNX Runtime: install onnxscript-nanfix with the extra cpu or gpu."
        ) from error
    return onnxruntime


def require_provider(provider: str) -> None:
    available = _onnxruntime().get_available_providers()
    if provider not in available:
        raise ValueError(f"The provider {provider!r} is not available: {', '.join(available)} are.")


class Session:
    """A model, loaded with the runtime's graph optimizer on or off."""

    def __init__(self, model: ir.Model, provider: str, *, optimize: bool) -> None:
        runtime = _onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        # Idle sessions would otherwise spin on the cores that eager needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL

        weights = [value.const_value for value in model.graph.initializers.values()]
        external = any(isinstance(each, ir.ExternalTensor) for each in weights)
        source: Any
        if external or sum(each.nbytes for each in weights if each is not None) > _PROTOBUF_LIMIT:
            # The runtime maps the data file, so the folder lives as long as the session.
            self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            source = Path(self._folder.name, "model.onnx")
            ir.save(model, source, external_data="model.data")
        else:
            source = ir.to_proto(model).SerializeToString()
        try:
            self._session = runtime.InferenceSession(source, options, providers=[provider])
        except Exception as error:
            raise ValueError(f"ONNX Runtime can't load the model: {first_line(error)}") from error
        # It falls back to the CPU without an error.
        if self._session.get_providers()[0] != provider:
            raise ValueError(f"The provider {provider!r} failed to start.")

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return list(self._session.run(None, dict(feeds)))
