"""The buffers and inputs that a program changes, and whether a later call can tell."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from onnxscript_nanfix.capture import calls, markers, programs
from onnxscript_nanfix.capture.calls import named_arguments, packet_name
from onnxscript_nanfix.capture.eager import storage

# They read no more of their first operand than its shape.
_READING_SHAPES = ("copy", "fill", "zero", "sym_size", "sym_numel", "sym_stride")
# Applied again, they change nothing.
_SETTLING = ("relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "abs", "nan_to_num")
_NORMALIZED_RESULTS = 3


def written_storages(program: ExportedProgram) -> set[int]:
    """Of a program that is not yet decomposed."""
    graphs: Any = (each.graph for each in program.graph_module.modules())
    nodes = (node for graph in graphs for node in graph.nodes)
    changed = (x for node in nodes for x in calls.written(node.target, node.args, node.kwargs))
    return {storage(programs.value_of(x)) for x in changed if isinstance(x, Node)}


def written(program: ExportedProgram) -> set[str]:
    """The names of the weights and buffers among those."""
    storages = written_storages(program)
    values = {node.name: programs.value_of(node) for node in program.graph.nodes}
    return {
        spec.target
        for spec in program.graph_signature.input_specs
        if spec.target and storages and storage(values[spec.arg.name]) in storages
    }


def detach_constants(program: ExportedProgram, held: Sequence[tuple[str, Any]]) -> list[str]:
    """Have the program write to copies of tensors that are no buffers, and give their names."""
    changed, found = written(program), []
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    for name, target in program.graph_signature.inputs_to_lifted_tensor_constants.items():
        paths = [path for path, x in held if x is program.constants[target]]
        if target in changed and paths:
            with program.graph.inserting_after(list(nodes.values())[-1]):
                copy = program.graph.call_function(torch.ops.aten.clone.default, (nodes[name],))
            copy.meta.update(val=programs.value_of(nodes[name]))
            nodes[name].replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
            program.graph_module.recompile()
            found += paths[:1]
    return found


def _updates(program: ExportedProgram) -> dict[str, Node]:
    """By the name that a buffer or an input has in ONNX, its new value."""
    returned: Any = program.graph.output_node().args[0]
    specs = zip(program.graph_signature.output_specs, returned, strict=True)
    return {str(spec.target): node for spec, node in specs if spec.kind.name.endswith("_MUTATION")}


def _operands(node: Node) -> list[Node]:
    """Those whose values a node's value depends on."""
    name = packet_name(node.target)
    if name in _READING_SHAPES or name.endswith("_like") or name.startswith("new_"):
        return [each for each in node.args[1:] if isinstance(each, Node)]
    source: Any = node.args[0] if node.target is operator.getitem else None
    if source is not None and "batch_norm" in packet_name(source.target):
        given = named_arguments(source.target, source.args, source.kwargs)
        is_training = given.get("training", "with_update" in packet_name(source.target))
        if is_training and node.args[1] in range(_NORMALIZED_RESULTS):
            return [x for key, x in given.items() if isinstance(x, Node) and "running" not in key]
    return node.all_input_nodes


def sources(program: ExportedProgram, ends: Iterable[Node]) -> set[str]:
    """The buffers and inputs that some values depend on."""
    pending = list(ends)
    visited = set(pending)
    while pending:
        fresh = [each for each in _operands(pending.pop()) if each not in visited]
        visited.update(fresh)
        pending += fresh
    read = {node.name for node in visited}
    specs = program.graph_signature.input_specs
    return {spec.target or spec.arg.name for spec in specs if spec.arg.name in read}


def _settles(update: Node) -> bool:
    """As `ReLU(inplace=True)` does to an input, and `max_norm` to an embedding."""
    while packet_name(update.target) == "copy":
        update = update.all_input_nodes[-1]
    if "embedding_renorm" in programs.origin(update)[1]:
        return True
    operands = [each for each in update.all_input_nodes if not programs.is_promotion(each)]
    return packet_name(update.target) in _SETTLING and [n.op for n in operands] == ["placeholder"]


def carried(paths: Sequence[ExportedProgram]) -> list[str]:
    """The names of those whose update can reach a later output, on any of a model's paths."""
    updates: dict[str, list[tuple[ExportedProgram, Node]]] = {}
    for program in paths:
        inputs, outputs = programs.user_inputs(program), programs.user_outputs(program)
        for name, node in _updates(program).items():
            is_returned = name in (each.name for each in inputs) and node in outputs
            is_settled = _settles(node) and sources(program, [node]) >= {name}
            if not (is_returned or is_settled):
                updates.setdefault(name, []).append((program, node))
    if not updates:
        return []
    ends = ((each, [*programs.user_outputs(each), *markers.conditions(each)]) for each in paths)
    read = set().union(*(sources(*each) for each in ends))
    for _ in updates:
        feeding = (pair for name in read & updates.keys() for pair in updates[name])
        read = read.union(*(sources(program, [node]) for program, node in feeding))
    return [name for name in updates if name in read]


@contextlib.contextmanager
def as_outputs(program: ExportedProgram) -> Iterator[None]:
    """The exporter keeps only the user's outputs."""
    specs = program.graph_signature.output_specs
    changed = [(each, each.kind) for each in specs if each.kind.name.endswith("_MUTATION")]
    try:
        for spec, _ in changed:
            spec.kind = OutputKind.USER_OUTPUT
        yield
    finally:
        for spec, kind in changed:
            spec.kind = kind


def arrange_outputs(model: ir.Model, program: ExportedProgram, names: Sequence[str]) -> None:
    """torch has all updates first. Leave the user's outputs, and then those of these names."""
    graph, updated = model.graph, list(_updates(program))
    values = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
    values |= {name: graph.outputs.pop(0) for name in updated}
    for name in names:
        graph.append(copy := ir.node("Identity", [values[name]], name=f"node_new_{name}"))
        new = copy.outputs[0]
        new.name, new.type, new.shape = f"new_{name}", values[name].type, values[name].shape
        graph.outputs.append(new)
