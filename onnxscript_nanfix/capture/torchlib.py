"""torch's operators by name, and their stock translations.

The imports stand inside the functions, since `fixes()` loads `ops/` and must not load torch.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from onnxscript_nanfix._upstream import required


@required()
def resolve_overload(name: str) -> Any:
    """`torch.ops.aten.add.Tensor` for "aten::add.Tensor", and `math.ceil` for "math::ceil".

    None for an operator that no model can call: torch has removed it, or its library is not loaded.
    """
    import torch

    namespace, _, rest = name.partition("::")
    if namespace in ("operator", "math", "builtins", "torch"):
        return getattr(importlib.import_module(namespace), rest)
    packet, _, overload = rest.partition(".")
    if not hasattr(getattr(torch.ops, namespace), packet):
        return None
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@required()
def check_exporter() -> None:
    """Fail before an export starts, where the exporter would bury the cause in its own report."""
    from onnxscript import evaluator
    from torch.onnx._internal.exporter import _building, _core

    _ = evaluator.default, evaluator.default_as, _building.OpRecorder.eval
    _ = _core._handle_call_function_node_with_lowering
    stock_translation("aten::add.Tensor", 18)


def recorder_opset(recorder: Any) -> int:
    """The opset that the exporter's recorder is building."""
    return int(recorder.opset.version)


def scratch_recorder(recorder: Any) -> Any:
    return type(recorder)(recorder.opset, {})


@functools.cache
@required()
def stock_translation(name: str, opset: int) -> Callable[..., Any] | None:
    """The function that the stock exporter calls for real inputs, if it has one."""
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401 (fills it)
    from torch.onnx._internal.exporter._torchlib import _torchlib_registry

    # torch has a registry of its own, which goes before onnxscript's.
    target = resolve_overload(name)
    own = [
        entry
        for entry in _torchlib_registry.get_torchlib_ops()
        if entry.fx_target == target and not entry.is_complex and entry.opset_introduced <= opset
    ]
    if own:
        return max(own, key=lambda entry: entry.opset_introduced).onnx_function
    registry = registration.default_registry
    return next(iter(registry[name].overloads), None) if name in registry else None
