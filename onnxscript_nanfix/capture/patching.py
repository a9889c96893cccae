"""The one place that patches torch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.export import ExportedProgram, _patches
from torch.onnx._internal.exporter import _core, _dispatching, _ir_passes
from torch.onnx._internal.fx.passes import type_promotion

from onnxscript_nanfix._upstream import required
from onnxscript_nanfix.capture import complex_nodes, fused, kernels, ranks, rewrites

aten = torch.ops.aten
# torch's exporter keeps its own state in globals too, so exports take turns.
_LOCK = threading.RLock()


@dataclasses.dataclass
class Session:
    """What one export asks of the patches, and what they find out."""

    is_dynamic: bool
    # Those that have a translation of ours.
    overloads: Collection[Any]
    # Gives the translation of a call on complex tensors, which no table is asked for, or None.
    translate_complex: Callable[[complex_nodes.ComplexCall], Any] = lambda _: None
    is_rewritten: bool = True
    # What it takes to translate the captured program again.
    opset: int | None = None
    is_grad_enabled: bool = dataclasses.field(default_factory=torch.is_grad_enabled)

    # The program before its decomposition, and the node that was translated last.
    captured: ExportedProgram | None = None
    node: torch.fx.Node | None = None
    # What the exporter would have named. Names are given after the optimizer: it takes two axes
    # with one name for equal, and until then two outputs may be one value, or an input.
    input_names: list[str] = dataclasses.field(default_factory=list)
    output_names: list[str] = dataclasses.field(default_factory=list)
    name_axes: Callable[[torch.onnx.ONNXProgram], None] = lambda _: None

    def _prepare(self, original: Any, program: ExportedProgram, **options: Any) -> ExportedProgram:
        self.captured, decomposed = program, original(program, **options)
        if self.is_rewritten:
            rewrites.rewrite(decomposed, self.overloads)
        return decomposed

    def _dispatch(self, original: Any, node: torch.fx.Node, registry: Any) -> Any:
        self.node = node
        real = (e.onnx_function for e in registry.get_decomps(node.target) if not e.is_complex)
        call = complex_nodes.describe(node, next(real, None))
        chosen = call and self.translate_complex(call)
        return original(node, registry) if chosen is None else (chosen, "")

    def _note_inputs(self, _original: Any, _model: Any, names: Any) -> None:
        self.input_names = list(names)

    def _note_outputs(self, _original: Any, _model: Any, names: Any) -> None:
        self.output_names = list(names)

    def _note_axes(self, original: Any, _program: Any, dynamic_shapes: Any) -> None:
        self.name_axes = lambda program: original(program, dynamic_shapes)


def _promote_if_possible(original: Any, interpreter: Any, node: torch.fx.Node, rule: Any) -> Any:
    """Where torch's type promotion leaves no overload that fits, leave the node as it was."""
    before = node.target, node.args, node.kwargs, node.meta.get("val")
    try:
        return original(interpreter, node, rule)
    except (RuntimeError, AssertionError):
        node.target, node.args, node.kwargs, node.meta["val"] = before
        return node


def _wrap(undo: contextlib.ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have this thread's calls go to `wrapper(original, ...)`. Other threads see no change."""
    original, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        # Dynamo, the exporter's second way to capture, can't trace the question of the thread.
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    undo.callback(setattr, owner, name, original)
    setattr(owner, name, replacement)


def _update(
    undo: contextlib.ExitStack, table: MutableMapping[Any, Any], new: Mapping[Any, Any]
) -> None:
    for key, value in new.items():
        if key in table:
            undo.callback(table.__setitem__, key, table[key])
        else:
            undo.callback(table.pop, key)
        table[key] = value


def _swap_kernels(undo: contextlib.ExitStack, *, is_dynamic: bool) -> None:
    """torch swaps the recurrent kernels for one step only, and its cache keeps the first it saw."""
    ours = kernels.for_dynamic_axes()
    for overload in (aten.gru.input, aten.lstm.input, *ours):
        overload._dispatch_cache.clear()
        undo.callback(overload._dispatch_cache.clear)
    if is_dynamic:
        undo.enter_context(_patches.register_gru_while_loop_decomposition())
        undo.enter_context(_patches.register_lstm_while_loop_decomposition())
        for overload, kernel in ours.items():
            _update(undo, overload.py_kernels, {kernels.COMPOSITE: kernel})


@contextlib.contextmanager
def patched(session: Session) -> Iterator[None]:
    """torch as an export needs it. All is restored, also if a patch finds nothing to hold."""
    with _LOCK, contextlib.ExitStack() as undo:
        with required():
            promotion = type_promotion._TypePromotionInterpreter
            _wrap(undo, promotion, "_maybe_promote_node", _promote_if_possible)
            _wrap(undo, _core, "_prepare_exported_program_for_export", session._prepare)
            _wrap(undo, _dispatching, "dispatch", session._dispatch)
            _wrap(undo, _ir_passes, "rename_inputs", session._note_inputs)
            _wrap(undo, _ir_passes, "rename_outputs", session._note_outputs)
            _wrap(undo, torch.onnx.ONNXProgram, "_rename_dynamic_axes", session._note_axes)
            for module, forward in fused.FORWARDS.items():
                _wrap(undo, module, "forward", forward)
            squeeze = aten.squeeze.dims in session.overloads
            _update(undo, decomposition_table, ranks.rules(squeeze=squeeze))
            _swap_kernels(undo, is_dynamic=session.is_dynamic)
        yield
