"""`run()`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from onnxscript_nanfix.comparing import adapting
from onnxscript_nanfix.comparing.adapting import Input
from onnxscript_nanfix.files import loading
from onnxscript_nanfix.files.loading import AnyModel
from onnxscript_nanfix.runtimes import Runner
from onnxscript_nanfix.runtimes.registry import get_runtime


def run(
    onnx_model: AnyModel, inputs: Iterable[Input] | Input, *, runtime: str | Runner = "strict"
) -> list[list[Any]]:
    """Return, for each input, the list of a model's outputs. It needs no torch.

    Args:
        onnx_model: A `ModelProto`, an `ir.Model` or a path.
        inputs: A dict of arrays or a path for each run. It warns of what it has to adjust.
        runtime: What runs the model. "strict" gives every value its declared dtype, as a GPU does.
    """
    chosen, model = get_runtime(runtime), loading.as_ir(onnx_model)
    adapter = adapting.Adapter(model)
    feeds = adapter.fitted(adapting.labelled(inputs))
    for note in adapter.notes:
        warnings.warn(note, stacklevel=2)
    return list(map(chosen.load(model), feeds.values()))
