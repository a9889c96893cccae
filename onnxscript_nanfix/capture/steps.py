"""The steps of torch's exporter, under our patches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import _capture_strategies, _core, _flags, _registration

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import hints, programs
from onnxscript_nanfix.capture.complex_nodes import ComplexCall
from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.capture.patching import Session, patched, quietly
from onnxscript_nanfix.capture.values import markers


class Untranslatable(Exception):
    """The exporter stopped at a node. Its error is the cause."""

    def __init__(self, node: torch.fx.Node) -> None:
        self.node = node


@dataclasses.dataclass(frozen=True)
class Translator:
    """Runs torch's exporter up to its optimizer, and names nothing."""

    table: Mapping[Any, Callable[..., Any]]
    # Those of its overloads whose translation is ours.
    overloads: Collection[Any]
    translate_complex: Callable[[ComplexCall], Any]

    def __call__(
        self, model: Any, args: Any, options: Mapping[str, Any], **known: Any
    ) -> tuple[torch.onnx.ONNXProgram, Session]:
        """`known` has fields for the session."""
        is_dynamic = _has_dynamic_axes(model, args, options)
        opset = options.get("opset_version")
        known.setdefault("is_given", isinstance(model, ExportedProgram))
        session = Session(is_dynamic, self.overloads, self.translate_complex, opset=opset, **known)
        ours: Any = {"dynamo": True, "custom_translation_table": self.table, "optimize": False}
        try:
            with patched(session):
                program = torch.onnx.export(model, args, **ours, **options)
        except torch.onnx.OnnxExporterError as error:
            if session.node is None:
                raise
            raise Untranslatable(session.node) from error
        assert program is not None
        _require_traces(program, session, options, isinstance(model, ExportedProgram))
        if options.get("verify"):
            # It left a session of the graph as it was. Releasing runs a slow garbage collection.
            program.release()
        _declare_specialized_axes(program)
        return program, session

    def again(
        self, earlier: Session, state: Sequence[str] = ()
    ) -> tuple[torch.onnx.ONNXProgram, Session]:
        """Translate what an earlier session has captured, with the new values of `state`."""
        options = {"opset_version": earlier.opset, "verbose": False}
        with torch.set_grad_enabled(earlier.is_grad_enabled), quietly():
            known = {"recorder": earlier.recorder, "decider": earlier.decider, "state": state}
            return self(earlier.captured, (), options, is_given=earlier.is_given, **known)


def _has_dynamic_axes(model: Any, args: Any, options: Mapping[str, Any]) -> bool:
    if isinstance(model, ExportedProgram):
        return bool(model.range_constraints)
    if options.get("dynamic_shapes") is not None:
        return True
    # Given no arguments, the exporter asks such a module for them and for their axes.
    has_arguments = torch.is_tensor(args) or args or options.get("kwargs")
    is_asked = isinstance(model, getattr(torch.onnx, "ExportableModule", ())) and not has_arguments
    return is_asked and model.dynamic_shapes() is not None


def _require_traces(
    program: torch.onnx.ONNXProgram, session: Session, options: Mapping[str, Any], is_given: bool
) -> None:
    """A patch that torch no longer calls, or a key that it no longer writes, would go unnoticed."""
    assert program.exported_program is not None
    nodes = list(program.model.graph)
    is_computed = session.node is not None and any(node.op_type != "Identity" for node in nodes)
    calls = [n for n in program.exported_program.graph.nodes if str(n.target).startswith("aten.")]
    found = {
        "the step that decomposes": session.captured is not None,
        "the step that captures": session.example is not None or is_given,
        "the step that removes assertions": (
            len(markers.conditions(program.exported_program)) >= len(session.decider.decisions)
        ),
        "the step that picks a translation": session.node is not None or not calls,
        "the origin of an FX node": any("from_node" in node.meta for node in calls) or not calls,
        "the step that names inputs": session.input_names or not options.get("input_names"),
        "the step that names outputs": session.output_names or not options.get("output_names"),
        f"the metadata {_upstream.FX_NODE}": (
            any(map(_upstream.recorded_fx_node, nodes)) or not is_computed
        ),
        f"the metadata {_upstream.STACK_TRACE}": (
            any(_upstream.STACK_TRACE in node.metadata_props for node in nodes) or not is_computed
        ),
    }
    if missing := [name for name, is_found in found.items() if not is_found]:
        raise _upstream.unsupported(", ".join(missing))


def _declare_specialized_axes(program: torch.onnx.ONNXProgram) -> None:
    assert program.exported_program is not None
    sizes = programs.specialized_sizes(program.exported_program)
    for value in program.model.graph.inputs:
        if value.shape is not None and sizes:
            dims = [sizes.get(str(each), each) for each in value.shape]
            value.shape = type(value.shape)(dims)


def capture(model: torch.nn.Module, call: Call, dynamic_shapes: Any, session: Session) -> None:
    """The exporter's first step. The session says whether Dynamo makes it, and gets the program."""
    with _upstream.required():
        strategies = _capture_strategies
        chosen: Any = strategies.TorchExportNonStrictStrategy()
        if session.is_strict:
            chosen = strategies.TorchExportStrictStrategy()
        strategy = _flags.set_onnx_exporting_flag(chosen)
        shapes, _ = hints.without_names(dynamic_shapes)
    with patched(session), quietly():
        result = strategy(model, call.args, call.kwargs, shapes)
    if result.exported_program is None:
        raise result.exception or RuntimeError("torch.export gave no program")
    session.captured = result.exported_program


def decompose(
    program: ExportedProgram, table: Mapping[Any, Any], opset: int, *, is_rewritten: bool
) -> ExportedProgram:
    """The exporter's second step. Only `export()` rewrites the result."""
    with _upstream.required():
        registry = _registration.ONNXRegistry.from_torchlib(opset)
    for overload, translation in table.items():
        registry.register_op(overload, translation)
    with patched(Session(bool(program.range_constraints), table, is_rewritten=is_rewritten)):
        prepare = _flags.set_onnx_exporting_flag(_core._prepare_exported_program_for_export)
        return prepare(program, registry=registry)
