"""`run()`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnxscript_nanfix.comparing import feeding
from onnxscript_nanfix.files import loading
from onnxscript_nanfix.files.loading import AnyModel
from onnxscript_nanfix.runtimes import Runner
from onnxscript_nanfix.runtimes.registry import get_runtime


def run(
    onnx_model: AnyModel,
    inputs: Iterable[Mapping[str, np.ndarray]],
    *,
    runtime: str | Runner = "strict",
) -> list[list[Any]]:
    """Return, for each input, the list of a model's outputs. It needs no torch.

    Args:
        onnx_model: A `ModelProto`, an `ir.Model` or a path.
        inputs: A dict of arrays for each run.
        runtime: What runs the model. "strict" gives every value its declared dtype, as a GPU does.
    """
    chosen, model = get_runtime(runtime), loading.as_ir(onnx_model)
    feeds = feeding.fitted(feeding.labelled(inputs), model)
    return list(map(chosen.load(model), feeds.values()))
