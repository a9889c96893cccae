"""The steps of torch's exporter that follow the capture, under our patches."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import _core, _decomp, _dispatching, _fx_passes, _registration

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import (
    complex_nodes,
    decomposing,
    hints,
    markers,
    patches,
    programs,
    rewrites,
    state,
)
from onnxscript_nanfix.capture.capturing import Capture
from onnxscript_nanfix.capture.conditions import Condition, decisions
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.capture.patching import Wrap, patched
from onnxscript_nanfix.capture.recording import Recorder

# torchlib is written for this one. An older one is converted to afterwards.
_OLDEST_OPSET = 18


class Untranslatable(Exception):
    """The exporter stopped at a node. Its error is the cause."""

    def __init__(self, node: torch.fx.Node) -> None:
        self.node = node


@dataclasses.dataclass(frozen=True, eq=False)
class Decomposed:
    capture: Capture
    # In the operators that have a translation.
    program: ExportedProgram
    # Those that the decomposition has added.
    conditions: tuple[Condition, ...]
    # The line of each assertion on values. Their markers follow those of the decisions.
    assertions: tuple[str | None, ...]


@dataclasses.dataclass(frozen=True)
class Translator:
    """Runs torch's exporter up to its optimizer, and names nothing."""

    table: Mapping[Any, Callable[..., Any]]
    opset: int | None
    # The overloads whose translation is ours. With None, the graph is not rewritten for them.
    overloads: Collection[Any] | None = None
    # Gives the translation of a call on complex tensors, which no table is asked for, or None.
    translate_complex: Callable[[complex_nodes.ComplexCall], Any] = lambda _: None

    @property
    def translates_squeeze(self) -> bool:
        ours = self.table if self.overloads is None else self.overloads
        return torch.ops.aten.squeeze.dims in ours

    @functools.cached_property
    def _registry(self) -> Any:
        with _upstream.required():
            opset = max(self.opset or torch.onnx._constants.ONNX_DEFAULT_OPSET, _OLDEST_OPSET)
            registry = _registration.ONNXRegistry.from_torchlib(opset)
        for overload, translation in self.table.items():
            if isinstance(translation, Sequence):
                raise TypeError("custom_translation_table takes one callable for each operator.")
            registry.register_op(overload, translation)
        return registry

    @functools.cached_property
    def _rules(self) -> decomposing.Rules:
        translated = set(_decomp.get_onnx_implemented_overloads(self._registry))
        return decomposing.Rules(_decomp.create_onnx_friendly_decomposition_table(translated))

    def _in_pieces(self, original: Any, program: ExportedProgram, registry: Any) -> ExportedProgram:
        try:
            return decomposing.decomposed(program, self._rules)
        except decomposing.NeedsTheWhole:
            return original(program, registry)

    def _for_operators(self, program: ExportedProgram) -> Any:
        is_dynamic = bool(programs.dynamic_sizes(program))
        return patches.for_operators(is_dynamic=is_dynamic, squeeze=self.translates_squeeze)

    def decompose(self, capture: Capture) -> Decomposed:
        recorder, registry, noted = Recorder(), self._registry, list[Any]()
        recorder.environment = programs.shape_environment(capture.program)
        count = len(decisions(capture.conditions))

        def note_markers(original: Any, module: torch.fx.GraphModule) -> Any:
            noted.append(markers.note(module, count, keeps_all=capture.is_given))
            return original(module)

        programs.forget_pending_symbols(capture.program)
        with patched(
            self._for_operators(capture.program),
            patches.as_the_model_sees_an_export(),
            patches.for_type_promotion(),
            patches.for_questions(recorder),
            patches.for_guards(recorder),
            # The exporter drops all assertions, our markers among them.
            [Wrap(_fx_passes, "remove_assertion_nodes", note_markers)],
            # Only in a program that was just traced do the tensors show which are views of which.
            [Wrap(_fx_passes, "decompose_with_registry", self._in_pieces)] if capture.trace else [],
        ):
            program = _core._prepare_exported_program_for_export(capture.program, registry=registry)
        if not noted:
            raise _upstream.unsupported("the step that removes assertions")
        if self.overloads is not None:
            rewrites.rewrite(program, self.overloads)
        return Decomposed(capture, program, tuple(recorder.conditions), tuple(noted[0]))

    def translate(
        self,
        decomposed: Decomposed,
        carried: Sequence[str],
        options: Mapping[str, Any],
        enforce: Callable[[ir.Graph, Mapping[ir.Value, str | None]], None],
    ) -> torch.onnx.ONNXProgram:
        """After the model's outputs come the new values of its state, and then its markers.

        `enforce` gets each subgraph that has assertions, with their truths and lines.
        """
        registry, program, nodes = self._registry, decomposed.program, list[torch.fx.Node]()

        def convert(original: Any, _: ExportedProgram, **rest: Any) -> Any:
            with state.as_outputs(program) if carried else contextlib.nullcontext():
                converted = original(program, **rest)
            if carried:
                state.arrange_outputs(converted.model, program, carried)
            markers.add_outputs(converted.model, program)
            for graph, lines in markers.inner_assertions(converted.model, program):
                enforce(graph, lines)
            _date_control_flow(converted.model)
            return converted

        def dispatch(original: Any, node: torch.fx.Node, registry: Any) -> Any:
            nodes.append(node)
            real = (e.onnx_function for e in registry.get_decomps(node.target) if not e.is_complex)
            call = complex_nodes.describe(node, next(real, None))
            chosen = call and self.translate_complex(call)
            return original(node, registry) if chosen is None else (chosen, "")

        own = [
            # These two steps are done.
            Wrap(_registration.ONNXRegistry, "from_torchlib", lambda *_, **__: registry),
            Wrap(_core, "_prepare_exported_program_for_export", lambda *_, **__: program),
            # The exporter keeps only the user's outputs.
            Wrap(_core, "_exported_program_to_onnx_program", convert),
            # Complex tensors never reach a table.
            Wrap(_dispatching, "dispatch", dispatch),
        ]
        ours: Any = {"dynamo": True, "optimize": False, "opset_version": self.opset}
        try:
            with torch.set_grad_enabled(decomposed.capture.is_grad_enabled), patched(own):
                translated = torch.onnx.export(decomposed.capture.program, **ours, **options)
        except torch.onnx.OnnxExporterError as error:
            if not nodes:
                raise
            raise Untranslatable(nodes[-1]) from error
        assert translated is not None
        _require_traces(translated, program, is_dispatched=bool(nodes))
        if options.get("verify"):
            # It left a session of the graph as it was. Releasing runs a slow garbage collection.
            translated.release()
        _declare_specialized_axes(translated, program)
        return translated


def _date_control_flow(model: ir.Model) -> None:
    """The version converter skips the subgraphs of a node that claims the wanted opset already."""
    for graph in (model.graph, *(each.graph for each in model.functions.values())):
        for node in graph.all_nodes():
            if node.op_type in ("If", "Loop", "Scan"):
                node.version = None


def _require_traces(
    translated: torch.onnx.ONNXProgram, program: ExportedProgram, *, is_dispatched: bool
) -> None:
    """A patch that torch no longer calls, or a key that it no longer writes, would go unnoticed."""
    nodes = list(translated.model.graph)
    is_computed = is_dispatched and any(node.op_type != "Identity" for node in nodes)
    calls = [node for node in program.graph.nodes if str(node.target).startswith("aten.")]
    has_lines = is_computed and any(node.stack_trace for node in calls)
    found = {
        "the step that picks a translation": is_dispatched or not calls,
        "the origin of an FX node": any("from_node" in x.meta for x in program.graph.nodes)
        or not calls,
        f"the metadata {_upstream.FX_NODE}": (
            any(map(_upstream.recorded_fx_node, nodes)) or not is_computed
        ),
        f"the metadata {_upstream.STACK_TRACE}": (
            any(_upstream.STACK_TRACE in node.metadata_props for node in nodes) or not has_lines
        ),
    }
    if missing := [name for name, is_found in found.items() if not is_found]:
        raise _upstream.unsupported(", ".join(missing))


def _declare_specialized_axes(translated: torch.onnx.ONNXProgram, program: ExportedProgram) -> None:
    sizes = programs.specialized_sizes(program)
    for value in translated.model.graph.inputs:
        if value.shape is not None and sizes:
            value.shape = type(value.shape)([sizes.get(str(each), each) for each in value.shape])


def give_example(decomposed: Decomposed, example: Call) -> None:
    """To programs that were captured on tensors without values, and serve the example too."""
    for program in (decomposed.capture.program, decomposed.program):
        program._example_inputs = example.args, example.kwargs


@_upstream.required()
def name_axes(translated: torch.onnx.ONNXProgram, specs: Any) -> None:
    """By the specs of the axes, or for a program of the user's by its `dynamic_shapes`."""
    assert translated.exported_program is not None
    if not hints.has_names(specs):
        return
    if isinstance(specs, Mapping) and all(isinstance(key, tuple) for key in specs):
        shapes = [
            {axis: spec for (at, axis), spec in specs.items() if at == position and is_tensor}
            for position, is_tensor in programs.onnx_inputs(translated.exported_program).items()
        ]
        specs = hints.each_name_once(translated.model.graph.inputs, shapes)
    translated._rename_dynamic_axes(specs)
