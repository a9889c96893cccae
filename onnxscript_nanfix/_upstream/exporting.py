"""The steps of torch's exporter."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from unittest import mock

from onnxscript_nanfix._upstream.programs import resolve_overload
from onnxscript_nanfix._upstream.shape_rules import true_ranks
from onnxscript_nanfix._upstream.versions import required

if TYPE_CHECKING:
    import onnx_ir as ir
    import torch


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


def scratch_recorder(recorder: Any) -> Any:
    return type(recorder)(recorder.opset, {})


@contextlib.contextmanager
def dispatching(choose: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Have the exporter first ask `choose(node, translation_for_real_tensors)`, which may say None.

    A table can't do this: it sees no node, and no complex tensor reaches it.
    """
    with required():
        from torch.onnx._internal.exporter import _dispatching

        original = _dispatching.dispatch

    def dispatch(node: Any, registry: Any) -> Any:
        real = (
            each.onnx_function for each in registry.get_decomps(node.target) if not each.is_complex
        )
        chosen = choose(node, next(real, None))
        return original(node, registry) if chosen is None else (chosen, "")

    _dispatching.dispatch = dispatch
    try:
        yield
    finally:
        _dispatching.dispatch = original


@contextlib.contextmanager
def lenient_promotion() -> Iterator[None]:
    """Where torch's type promotion leaves no overload that fits, leave the node as it was."""
    with required():
        from torch.onnx._internal.fx.passes.type_promotion import _TypePromotionInterpreter

        interpreter: Any = _TypePromotionInterpreter
        original = interpreter._maybe_promote_node

    def promote(self: Any, node: Any, rule: Any) -> Any:
        before = node.target, node.args, node.kwargs, node.meta.get("val")
        try:
            return original(self, node, rule)
        except (RuntimeError, AssertionError):
            node.target, node.args, node.kwargs, node.meta["val"] = before
            return node

    interpreter._maybe_promote_node = promote
    try:
        yield
    finally:
        interpreter._maybe_promote_node = original


def _without_guards(overload: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
    from torch._guards import detect_fake_mode

    sizes = getattr(detect_fake_mode(args), "shape_env", None)
    with sizes.suppress_guards() if sizes else contextlib.nullcontext():
        return overload._op_dk(key, *args, **kwargs)


@contextlib.contextmanager
def dynamic_kernels(*, dynamic: bool) -> Iterator[None]:
    """Keep the axes dynamic that torch's kernels would fix for no reason, through a whole export.

    torch swaps the recurrent kernels for the first step at most, and its cache keeps what it saw
    first. Its `max_pool1d` reads the length as a plain number, unless a gradient is wanted.
    `gradient` and `embedding_bag` read a size in that way only to check an argument.
    """
    with required():
        import torch
        from torch.export import _patches

        aten, composite = torch.ops.aten, torch._C.DispatchKey.CompositeImplicitAutograd
        pool = {composite: lambda *args, **kwargs: aten.max_pool1d_with_indices(*args, **kwargs)[0]}
        checking = [aten.embedding_bag.padding_idx]
        # An older torch can't size the slices in `gradient` unless the axis is fixed.
        if torch.__version__ >= "2.13":
            checking += [getattr(aten.gradient, name) for name in aten.gradient.overloads()]
        kernels: dict[Any, dict[Any, Callable[..., Any]]] = {
            o: {composite: functools.partial(_without_guards, o, composite)} for o in checking
        }
        kernels[aten.max_pool1d.default] = pool
        swaps: tuple[Callable[[], Any], ...] = (
            _patches.register_gru_while_loop_decomposition,
            _patches.register_lstm_while_loop_decomposition,
            *(functools.partial(mock.patch.dict, o.py_kernels, own) for o, own in kernels.items()),
        )
    with contextlib.ExitStack() as stack:
        for overload in (aten.gru.input, aten.lstm.input, *kernels):
            overload._dispatch_cache.clear()
            stack.callback(overload._dispatch_cache.clear)
        for swap in swaps if dynamic else ():
            stack.enter_context(swap())
        yield


@contextlib.contextmanager
def postponing_axis_names() -> Iterator[list[Callable[[], None]]]:
    """Gives the steps that name the dynamic axes, for after the optimizer, as in torch.

    The optimizer takes two axes with one name for equal, and a user's names promise no such thing.
    """
    with required():
        import torch

        program: Any = torch.onnx.ONNXProgram
        original = program._rename_dynamic_axes
    steps: list[Callable[[], None]] = []
    program._rename_dynamic_axes = lambda *args: steps.append(functools.partial(original, *args))
    try:
        yield steps
    finally:
        program._rename_dynamic_axes = original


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


def capture(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    """The exporter's first step."""
    with required():
        from torch.onnx._internal.exporter import _capture_strategies, _dynamic_shapes, _flags

        strategy = _flags.set_onnx_exporting_flag(
            _capture_strategies.TorchExportNonStrictStrategy()
        )
        shapes, _ = _dynamic_shapes.convert_str_to_export_dim(dynamic_shapes)
    with dynamic_kernels(dynamic=bool(shapes)), true_ranks(squeeze=True):
        result = strategy(model, args, kwargs, shapes)
    if result.exported_program is None:
        raise result.exception or RuntimeError("torch.export gave no program")
    return result.exported_program


def decompose(
    program: torch.export.ExportedProgram, table: Mapping[Any, Any], opset: int
) -> torch.export.ExportedProgram:
    """The exporter's second step."""
    with required():
        from torch.onnx._internal.exporter import _core, _flags, _registration

        registry = _registration.ONNXRegistry.from_torchlib(opset)
        prepare = _flags.set_onnx_exporting_flag(_core._prepare_exported_program_for_export)
    for overload, translation in table.items():
        registry.register_op(overload, translation)
    with (
        lenient_promotion(),
        dynamic_kernels(dynamic=bool(program.range_constraints)),
        true_ranks(squeeze=resolve_overload("aten::squeeze.dims") in table),
    ):
        return prepare(program, registry=registry)
