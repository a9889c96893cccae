"""The one place that patches torch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._export import non_strict_utils
from torch._subclasses import fake_impls
from torch.distributions import distribution
from torch.export import ExportedProgram, _patches, _trace
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.onnx._internal.exporter import (
    _capture_strategies,
    _core,
    _dispatching,
    _dynamic_shapes,
    _fx_passes,
    _ir_passes,
)
from torch.onnx._internal.fx.passes import type_promotion
from torch.utils._sympy.reference import PythonReferenceAnalysis

from onnxscript_nanfix._upstream import required
from onnxscript_nanfix.capture import (
    complex_nodes,
    functions,
    fused,
    hints,
    inputs,
    kernels,
    leniency,
    programs,
    ranks,
    rewrites,
    sequences,
    state,
)
from onnxscript_nanfix.capture.snapshots import restoring as restoring_attributes
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.capture.sizes import recording
from onnxscript_nanfix.capture.values import deciding, markers

aten = torch.ops.aten
# torch's exporter keeps its own state in globals too, so exports take turns.
LOCK = threading.RLock()
# They report each operator that refuses a size, and each export's missing packages.
_LOGGERS = """torch._subclasses.fake_tensor torch._export.non_strict_utils torch._guards
    torch.export._trace
    torch.fx.experimental.recording torch.fx.experimental.symbolic_shapes
    torch.onnx._internal.exporter._registration torch.onnx._internal.exporter._core""".split()


@dataclasses.dataclass
class Session:
    """What one export asks of the patches, and what they find out."""

    is_dynamic: bool
    # Those that have a translation of ours.
    overloads: Collection[Any]
    # Gives the translation of a call on complex tensors, which no table is asked for, or None.
    translate_complex: Callable[[complex_nodes.ComplexCall], Any] = lambda _: None
    is_rewritten: bool = True
    # Whether the user has captured the program.
    is_given: bool = False
    # What it takes to translate the captured program again.
    opset: int | None = None
    is_grad_enabled: bool = dataclasses.field(default_factory=torch.is_grad_enabled)
    # The buffers and inputs whose new values are to follow the outputs.
    state: Sequence[str] = ()

    recorder: recording.Recorder = dataclasses.field(default_factory=recording.Recorder)
    decider: deciding.Decider = dataclasses.field(default_factory=deciding.Decider)
    # The arguments and the dynamic shapes, once the exporter has put them in order.
    example: Call | None = None
    dynamic_shapes: Any = None
    # Whether Dynamo made the capture.
    is_strict: bool = False
    # The program before its decomposition, and the node that was translated last.
    captured: ExportedProgram | None = None
    node: torch.fx.Node | None = None
    # What the exporter would have named. Names are given after the optimizer: it takes two axes
    # with one name for equal, and until then two outputs may be one value, or an input.
    input_names: list[str] = dataclasses.field(default_factory=list)
    output_names: list[str] = dataclasses.field(default_factory=list)
    name_axes: Callable[[torch.onnx.ONNXProgram], None] = lambda _: None
    # One entry for each input of the ONNX model. torch's count includes arguments such as flags.
    _flat_shapes: list[dict[int, Any]] = dataclasses.field(default_factory=list)

    def _note_shapes(self, _original: Any, dynamic_shapes: Any) -> Any:
        self.dynamic_shapes = dynamic_shapes
        return hints.without_names(dynamic_shapes)

    def _capture(self, original: Any, strategy: Any, model: Any, *given: Any) -> ExportedProgram:
        args, kwargs, shapes = given
        self.example = Call("the example", args, kwargs or {})
        self.is_strict = isinstance(strategy, _capture_strategies.TorchExportStrictStrategy)
        self.decider.decisions, self.recorder.is_capturing = [], True
        attempt = functools.partial(original, strategy, model, args, kwargs, hints.lenient(shapes))
        try:
            # torch leaves its stand-ins for tensors in attributes that the model has assigned.
            with restoring_attributes(model):
                program = attempt() if self.is_strict else self._following(model, attempt)
        finally:
            self.recorder.is_capturing = False
        specs = self.example.axis_specs(model, self.dynamic_shapes)
        self._flat_shapes = [
            {axis: spec for (at, axis), spec in specs.items() if at == position and is_tensor}
            for position, is_tensor in programs.onnx_inputs(program).items()
        ]
        return program if self.is_strict else self._with_dynamo(program, model, *given)

    def _following(self, model: Any, attempt: Callable[[], ExportedProgram]) -> ExportedProgram:
        """With answers to Python's questions. Where one may have come from `len`, once more."""
        assert self.example is not None
        with contextlib.ExitStack() as undo:
            _wrap(
                undo, torch.nn.functional, "scaled_dot_product_attention", leniency.with_plain_flag
            )
            while True:
                try:
                    with restoring_attributes(model), self.decider.following(model, self.example):
                        program = attempt()
                except Exception:
                    if not self.decider.with_len:
                        raise
                if not self.decider.with_len:
                    return program
                while self.decider.with_len:
                    _update(undo, self.decider.with_len.pop(), {"len": deciding.length})

    def _with_dynamo(self, program: ExportedProgram, model: Any, *given: Any) -> ExportedProgram:
        """It gets a turn if Python has wanted a plain number, as in `len(x)` or `int(x.max())`."""
        assert self.example is not None
        demanded = hints.demanded(self.example.axis_specs(model, given[-1]))
        lost = self.recorder.fixed_as_numbers(program, demanded)
        is_read = any(not (each.is_branch or each.is_known) for each in self.decider.decisions)
        if not (lost or is_read) or self.decider.is_guessing:
            return program
        decisions = self.decider.decisions
        with quietly():
            found = _capture_strategies.TorchExportStrictStrategy()(model, *given).exported_program
        if found is not None:
            still_lost = self.recorder.fixed_as_numbers(found, demanded)
            if still_lost < lost or (is_read and still_lost == lost):
                return found
        self.is_strict, self.decider.decisions = False, decisions
        return program

    def _convert(self, original: Any, program: ExportedProgram, **options: Any) -> Any:
        with state.as_outputs(program) if self.state else contextlib.nullcontext():
            converted = original(program, **options)
        if self.state:
            state.arrange_outputs(converted.model, program, self.state)
        markers.add_outputs(converted.model, program)
        return converted

    def _prepare(self, original: Any, program: ExportedProgram, **options: Any) -> ExportedProgram:
        if self.is_rewritten:
            state.require_steady_shapes(program)
        programs.forget_pending_symbols(program)
        self.captured, decomposed = program, original(program, **options)
        if self.is_rewritten:
            rewrites.rewrite(decomposed, self.overloads)
        return decomposed

    def _note_markers(self, original: Any, module: torch.fx.GraphModule) -> Any:
        if self.is_given:
            lines = markers.note_assumptions(module)
            self.decider.decisions = [deciding.Decision(True, each, each, False) for each in lines]
        else:
            markers.note(module)
        return original(module)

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
        def name_axes(program: torch.onnx.ONNXProgram) -> None:
            once = hints.each_name_once(program.model.graph.inputs, self._flat_shapes)
            original(program, once if self._flat_shapes else dynamic_shapes)

        self.name_axes = name_axes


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
        _wrap(undo, _patches, "one_layer_while_loop_lstm", kernels.lstm_layer)
        for overload, kernel in ours.items():
            _update(undo, overload.py_kernels, {kernels.COMPOSITE: kernel})


def _record_conditions(undo: contextlib.ExitStack, session: Session) -> None:
    _wrap(undo, _dynamic_shapes, "convert_str_to_export_dim", session._note_shapes)
    # One of torch's steps wants the shapes of `**kwargs` under that name, and another by keyword.
    # From torch 2.14 on, they all bind the arguments through one function.
    if hasattr(torch.export.dynamic_shapes, binder := "_combine_args_from_signature"):
        _wrap(undo, torch.export.dynamic_shapes, binder, lambda _, *call: inputs.bound_to(*call))
    else:
        for module in (torch.export.dynamic_shapes, non_strict_utils, _trace):
            _wrap(undo, module, "_combine_args", lambda _, *call: inputs.bound(*call))
    refine = "refine_dynamic_shapes_from_suggested_fixes"
    _wrap(undo, torch.export.dynamic_shapes, refine, hints.without_promises)
    _wrap(undo, fake_impls, "infer_size", ranks.broadcast_as_in_example)
    _wrap(undo, ShapeEnv, "_log_guard", session.recorder.guard)
    for name in recording.DECISIONS:
        _wrap(undo, SymNode, name, session.recorder.decision)
    for name, true in recording.COMPARISONS.items():
        _wrap(undo, SymNode, name, functools.partial(session.recorder.comparison, true))


def _follow_values(undo: contextlib.ExitStack, session: Session) -> None:
    _wrap(undo, _capture_strategies.TorchExportNonStrictStrategy, "_capture", session._capture)
    _wrap(undo, _capture_strategies.TorchExportStrictStrategy, "_capture", session._capture)
    _wrap(undo, _fx_passes, "remove_assertion_nodes", session._note_markers)
    for name, kind in deciding.QUESTIONS.items():
        _wrap(undo, SymNode, name, functools.partial(session.decider.answer, kind))
    # In place of a branch, a newer torch leaves an assertion here that its exporter drops.
    if hasattr(distribution, validator := "_all_true_or_runtime_assert"):
        _wrap(undo, distribution, validator, lambda _, valid, _message: bool(valid.all()))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For work on sizes that the user never gave. It takes its turn as an export does."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with LOCK, warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(is_of_another_thread)
            undo.callback(logger.removeFilter, is_of_another_thread)
        yield


@contextlib.contextmanager
def patched(session: Session) -> Iterator[None]:
    """torch as an export needs it. All is restored, also if a patch finds nothing to hold."""
    with LOCK, contextlib.ExitStack() as undo:
        with required():
            promotion = type_promotion._TypePromotionInterpreter
            _wrap(undo, promotion, "_maybe_promote_node", leniency.promote_if_possible)
            _wrap(undo, promotion, "run_node", leniency.view_if_possible)
            for name, function in leniency.SIZE_ARITHMETIC.items():
                as_node = functools.partial(leniency.as_node, function)
                _wrap(undo, PythonReferenceAnalysis, name, as_node)
            _wrap(undo, _core, "_prepare_exported_program_for_export", session._prepare)
            _wrap(undo, _core, "_exported_program_to_onnx_program", session._convert)
            _wrap(undo, _dispatching, "dispatch", session._dispatch)
            _wrap(undo, _ir_passes, "rename_inputs", session._note_inputs)
            _wrap(undo, _ir_passes, "rename_outputs", session._note_outputs)
            _wrap(undo, torch.onnx.ONNXProgram, "_rename_dynamic_axes", session._note_axes)
            for module, forward in (fused.FORWARDS | sequences.FORWARDS).items():
                _wrap(undo, module, "forward", forward)
            handler = non_strict_utils._NonStrictTorchFunctionHandler
            _wrap(undo, handler, "_override", functions.override)
            squeeze = aten.squeeze.dims in session.overloads
            _update(undo, decomposition_table, ranks.rules(squeeze=squeeze))
            _swap_kernels(undo, is_dynamic=session.is_dynamic)
            if session.is_dynamic:
                _record_conditions(undo, session)
            _follow_values(undo, session)
        yield
