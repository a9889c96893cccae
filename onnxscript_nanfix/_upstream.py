"""Every use of a private torch or onnxscript name, and nothing else.

Imports stand inside the functions, so that the parts of the package that need no torch load none.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir as ir
    import torch

SUPPORTED = {"torch": ">=2.11,<3", "onnxscript": ">=0.7.2,<0.8"}


class UnsupportedVersionError(ImportError):
    """The installed torch or onnxscript lacks something that this package relies on."""


def _installed(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


@contextlib.contextmanager
def required() -> Iterator[None]:
    """Turn a missing upstream name into one message that gives the supported versions."""
    try:
        yield
    except UnsupportedVersionError:
        raise
    except (ImportError, AttributeError) as error:
        supported = " and ".join(name + versions for name, versions in SUPPORTED.items())
        installed = " and ".join(map(_installed, SUPPORTED))
        raise UnsupportedVersionError(
            f"onnxscript_nanfix supports {supported}, but found {installed}, "
            f"where something that it relies on is missing: {error}"
        ) from error


@required()
def check_exporter() -> None:
    """Fail before an export starts, where the exporter would bury the cause in its own report."""
    from onnxscript import evaluator
    from torch.onnx._internal.exporter import _building, _ir_passes

    _ = evaluator.default, evaluator.default_as, _building.OpRecorder.eval
    _ = _ir_passes.rename_inputs, _ir_passes.rename_outputs
    stock_translation("aten::add.Tensor", 18)


def recorder_opset(recorder: Any) -> int:
    """The opset that the exporter's recorder is building."""
    return int(recorder.opset.version)


@required()
def resolve_overload(name: str) -> Any:
    """`torch.ops.aten.add.Tensor` for "aten::add.Tensor"."""
    import torch

    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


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


def fx_node(value: ir.Value) -> torch.fx.Node | None:
    """The node of the exported program that an argument of a translation came from."""
    producer = value.producer()
    return (value if producer is None else producer).meta.get("node")


def is_model_input(value: ir.Value) -> bool:
    """Whether a value is, while tracing, an input of the model and none of its weights."""
    # Weights are graph inputs too at this stage. torch.export marks them by a prefix.
    return (
        value.is_graph_input()
        and value.graph is not None
        and value.graph.name == "main_graph"
        and not str(value.name).startswith(("p_", "b_", "c_"))
    )


def take_back_input_names(model: ir.Model) -> list[str]:
    """Undo the exporter's `input_names`, and return them."""
    key = "pkg.torch.onnx.original_node_name"
    renamed = [value for value in model.graph.inputs if key in value.metadata_props]
    names = [str(value.name) for value in renamed]
    for value in renamed:
        value.name = value.metadata_props.pop(key)
    return names


@required()
def rename(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    from torch.onnx._internal.exporter import _ir_passes

    _ir_passes.rename_inputs(model, inputs)
    _ir_passes.rename_outputs(model, outputs)


@required()
def onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    from torch.onnx._internal.exporter import _core

    return _core.torch_dtype_to_onnx_dtype(dtype)


@required()
def default_rewrite_rules(*, without: Sequence[Any]) -> list[Any]:
    """The rules that onnxscript's optimizer applies, less some and their commuted copies."""
    from onnxscript import rewriter

    # A commuted copy shares this object with its original.
    dropped = {rule._replacement_pattern for rule in without}
    rules = rewriter._DEFAULT_REWRITE_RULES
    return [rule for rule in rules if rule._replacement_pattern not in dropped]


@required()
def fold_constants_pass() -> ir.passes.PassBase:
    """onnxscript's constant folding, set up as its optimizer does."""
    from onnxscript.optimizer import _constant_folding

    return _constant_folding.FoldConstantsPass(
        shape_inference=True,
        input_size_limit=_constant_folding.DEFAULT_CONSTANT_FOLD_INPUT_SIZE_LIMIT,
        output_size_limit=_constant_folding.DEFAULT_CONSTANT_FOLD_OUTPUT_SIZE_LIMIT,
    )
