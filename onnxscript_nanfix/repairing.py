"""Run the guard pass on an existing model.

The pass reads an IR view of the model, and its changes are spliced into the protobuf. A round trip
through `onnx_ir` would rewrite what it doesn't touch, and would lose sparse tensors.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.files import loading, protos, readable, soundness
from onnxscript_nanfix.files.loading import AnyModel
from onnxscript_nanfix.formulas.marking import INSIDE_A_GUARD
from onnxscript_nanfix.graphs.typing import share_dtypes, subgraphs
from onnxscript_nanfix.passes import (
    editing,
    guard,
    size_checks,
    state,
    templates,
    upgrade,
    validation,
)
from onnxscript_nanfix.passes.attention import heads, masks
from onnxscript_nanfix.passes.ranges import ASSUME_FINITE, Ranges, Stored
from onnxscript_nanfix.targets import Target, TargetLike, get_target

_Key = tuple[str, str, str]

OLDEST_OPSET = 7


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}


def _readable(body: protos.Body, given: Mapping[str, onnx.AttributeProto]) -> None:
    """Put a call's attributes in place of references to them, and drop what the IR can't hold."""
    for kind in readable.types(body):
        readable.hide(kind)
    for node in (node for each in protos.bodies([body]) for node in each.node):
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            if (
                attribute.ref_attr_name
                or attribute.sparse_tensors
                or attribute.HasField("sparse_tensor")
            ):
                node.attribute.remove(attribute)


def _leave_out(function: onnx.FunctionProto, call: ir.Node) -> None:
    """Have its nodes do without the optional inputs that a call doesn't give."""
    given = {name for name, value in zip(function.input, call.inputs, strict=False) if value}
    absent = set(function.input) - given
    for node in (node for each in protos.bodies([function]) for node in each.node):
        if not absent.isdisjoint(node.input):
            node.input[:] = ["" if name in absent else name for name in node.input]


def _sort(model: onnx.ModelProto) -> None:
    """Converters append their casts out of order, which runtimes put up with."""
    for body in reversed(list(protos.bodies([model.graph, *model.functions]))):
        if (order := soundness.order(body)) != sorted(order):
            nodes = [copy.deepcopy(body.node[position]) for position in order]
            del body.node[:]
            body.node.extend(nodes)


def _view(model: onnx.ModelProto) -> ir.Graph:
    """The main graph with inferred types, and without a copy of its weights."""
    probe = protos.without_weights(model)
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        probe = onnx.shape_inference.infer_shapes(probe)
    _readable(probe.graph, {})
    return ir.serde.deserialize_graph(probe.graph)


@dataclasses.dataclass(frozen=True)
class Settings:
    target: Target
    exact: bool = False
    assume_finite: bool = False
    # Where the model's external data lies, if that is known.
    folder: str | os.PathLike[str] = ""


def _ranges(model: onnx.ModelProto, view: ir.Graph, settings: Settings) -> Ranges:
    """The view has the weights as inputs, and their data is in the model."""
    weights = {each.name: each for each in model.graph.initializer}
    sparse = {each.values.name for each in model.graph.sparse_initializer}
    declared = {each.name for each in model.graph.input}

    def stored(value: ir.Value) -> Stored:
        if value.graph is not view:
            return value.const_value, value.is_graph_input()
        if (proto := weights.get(value.name or "")) is None:
            return None, value.name not in sparse
        return ir.serde.deserialize_tensor(proto, settings.folder), value.name in declared

    return Ranges(view, assume_finite=settings.assume_finite, stored=stored)


class _Repair(guard.GuardPass):
    def __init__(self, model: onnx.ModelProto, settings: Settings) -> None:
        super().__init__(settings.target, lambda _: settings.exact)
        self._model, self._settings, self._is_exact = model, settings, settings.exact
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        # Serialized at once, which takes a fraction of the memory.
        self._replacements: dict[ir.Node, bytes] = {}
        # The repaired forms of each function by name, and the one that each kind of call goes to.
        self._forms: dict[_Key, dict[str, onnx.FunctionProto]] = {}
        self._callees: dict[tuple[object, ...], tuple[str, list[ir.Value]]] = {}
        self.taken.update(function.name for function in model.functions)
        for body in protos.bodies([model.graph, *model.functions]):
            self.taken.update(name for n in body.node for name in (n.name, *n.input, *n.output))
            if isinstance(body, onnx.GraphProto):
                self.taken.update(each.name for each in (*body.input, *body.initializer))

    def run(self) -> None:
        model, opsets = self._model, _opsets(self._model.opset_import)
        if (opset := opsets.setdefault("", templates.OLDEST_OPSET)) < OLDEST_OPSET:
            raise ValueError(f"The model has opset {opset}; repair needs {OLDEST_OPSET} or later.")
        self._check_calls(model.graph, 0, {})
        view = _view(model)
        self.ranges = _ranges(model, view, self._settings)
        self.guard(view, model.graph.name, opsets)
        self._splice(model.graph, view)

        for key, function in self._functions.items():
            if key in self._forms:
                first, *others = self._forms[key].values()
                function.CopyFrom(first)
                model.functions.extend(others)
            else:
                for node in (node for body in protos.bodies([function]) for node in body.node):
                    if self._target.symptoms(node.op_type, None, exact=self._is_exact):
                        name, reason = node.name or node.output[0], "its function is never called"
                        self.entries.append(guard.Entry(node.op_type, name, function.name, reason))

    def _check_calls(self, body: protos.Body, depth: int, seen: dict[int, int]) -> None:
        """Stop at a function that calls itself, before type inference follows it."""
        protos.check_nesting(depth)
        for node in body.node:
            for inner in protos.subgraphs(node):
                self._check_calls(inner, depth + 1, seen)
            function = self._functions.get((node.domain, node.op_type, node.overload))
            if function is not None and seen.get(id(function), -1) < depth:
                seen[id(function)] = depth
                self._check_calls(function, depth + 1, seen)

    def replace(self, node: ir.Node, nodes: list[ir.Node], outputs: list[ir.Value]) -> None:
        holder = onnx.GraphProto()
        for new in nodes:
            ir.serde.serialize_node_into(holder.node.add(), new)
            new.resize_inputs(0)
        self._replacements[node] = holder.SerializeToString()

    def _splice(self, body: protos.Body, view: ir.Graph) -> None:
        for proto, node in zip(body.node, view, strict=True):
            proto.op_type = node.op_type
            for inner, its_view in zip(protos.subgraphs(proto), subgraphs(node), strict=False):
                self._splice(inner, its_view)
        if any(node in self._replacements for node in view):
            holder = onnx.GraphProto()
            for proto, node in zip(body.node, view, strict=True):
                if node in self._replacements:
                    holder.MergeFromString(self._replacements.pop(node))
                else:
                    holder.node.append(proto)
            del body.node[:]
            body.node.extend(holder.node)

    def _lacks_split(self, node: ir.Node) -> bool:
        is_check = node.op_type == "GatherElements" and size_checks.refused_sizes(node.name or "")
        return bool(is_check) and not size_checks.is_split(node)

    def _add_split(self, check: ir.Node, where: str) -> None:
        nodes = size_checks.with_split(check)
        stem = f"{check.outputs[0].name}{INSIDE_A_GUARD}"
        for number, node in enumerate(nodes):
            node.name = node.name or self.unused(f"{stem}{number}")
            for position, value in enumerate(node.outputs):
                value.name = self.unused(f"{stem}{number}_{position}")
        nodes[-1].outputs[0].name = check.outputs[0].name
        self.note(check, where)
        self.replace(check, nodes, list(nodes[-1].outputs))

    def visit(self, node: ir.Node, where: str, opsets: Mapping[str, int]) -> None:
        if self._lacks_split(node):
            return self._add_split(node, where)
        if (function := self._functions.get(key := node.op_identifier())) is None:
            if node.domain or not onnx.defs.has(node.op_type):
                self.note(node, where, guard.UNKNOWN)
            return super().visit(node, where, opsets)
        given = {each.name: each for each in function.attribute_proto}
        given |= {name: ir.to_proto(each) for name, each in node.attributes.items()}
        kinds = [value and (value.type,) for value in node.inputs]
        signature = (key, *kinds, *(given[name].SerializeToString() for name in sorted(given)))
        if signature not in self._callees:
            self._callees[signature] = self._repair_function(key, node, given, opsets)
        node.op_type, results = self._callees[signature]
        share_dtypes(results[: len(node.outputs)], node.outputs)

    def _repair_function(
        self,
        key: _Key,
        call: ir.Node,
        given: Mapping[str, onnx.AttributeProto],
        opsets: Mapping[str, int],
    ) -> tuple[str, list[ir.Value]]:
        """Repair a function for one kind of call. Gives the name to call, and its results."""
        form, resolved = onnx.FunctionProto(), onnx.FunctionProto()
        form.CopyFrom(self._functions[key])
        _leave_out(form, call)
        bare = copy.deepcopy(form)
        resolved.CopyFrom(form)
        _readable(resolved, given)
        view = ir.serde.deserialize_function(resolved).graph
        share_dtypes(call.inputs, view.inputs[: len(call.inputs)])
        self.guard(view, form.name, {**opsets, **_opsets(form.opset_import)})
        self._splice(form, view)
        if form == bare:
            form.CopyFrom(self._functions[key])

        # Calls whose repairs differ, as in the dtype of a constant, get a function each.
        forms = self._forms.setdefault(key, {})
        name = next((name for name, known in forms.items() if known.node == form.node), None)
        if name is None:
            name = form.name = self.unused(f"{form.name}_repaired") if forms else form.name
            self.taken.add(name)
            forms[name] = form
        return name, list(view.outputs)


def _simplify_attention(model: onnx.ModelProto, settings: Settings) -> list[guard.Entry]:
    """The guards of the simpler nodes are cheaper too."""
    nodes = (node for body in protos.bodies([model.graph]) for node in body.node)
    if not settings.target.takes_any_heads or all(node.op_type != "Attention" for node in nodes):
        return []
    view = _view(model)
    view.opset_imports.update(_opsets(model.opset_import))
    edit, ranges = editing.Edit(model.graph, view), _ranges(model, view, settings)
    passes = [masks.DropMasksPass(lambda _: ranges), *heads.passes_for(settings.target)]
    if not ir.passes.Sequential(*passes)(ir.Model(view, ir_version=model.ir_version)).modified:
        return []
    return [
        guard.Entry(node.op_type, str(node.name or node.outputs[0].name), model.graph.name)
        for node in edit.write()
    ]


def _run(model: onnx.ModelProto, settings: Settings) -> list[guard.Entry]:
    try:
        simplified = _simplify_attention(model, settings)
        run = _Repair(model, settings)
        run.run()
    except ir.serde.SerdeError as error:
        raise ValueError(f"The model is malformed: {first_line(root_cause(error))}") from error
    return list(dict.fromkeys([*simplified, *run.entries]))


def repair_in_place(
    model: onnx.ModelProto, settings: Settings
) -> tuple[list[guard.Entry], list[str]]:
    """Gives what became of each faulty node, and notes on the model as a whole."""
    _sort(model)
    before, notes = protos.without_weights(model), []
    if not settings.target.takes_defaults and (names := state.drop_defaults(model.graph)):
        notes.append(
            f"Made {', '.join(map(repr, names))} required, since the target can't be fed state "
            "that has a default. Feed the first call the values that they had in the original."
        )
    entries = _run(model, settings)
    if settings.assume_finite and ASSUME_FINITE not in {each.key for each in model.metadata_props}:
        model.metadata_props.add(key=ASSUME_FINITE, value="true")
    if any(entry.reason == guard.TOO_OLD for entry in entries):
        old, new = _opsets(model.opset_import)[""], templates.OLDEST_OPSET
        upgrade.upgrade(model, new, str(settings.folder))
        notes.append(f"Converted the model from opset {old} to {new}, which the cures need.")
        entries = _run(model, settings)
    is_changed = notes or any(entry.reason is None for entry in entries)
    if is_changed and (problem := validation.new_problem(before, protos.without_weights(model))):
        raise ValueError(f"The repair would damage the model: {problem}")
    return entries, notes


def repair(
    onnx_model: AnyModel,
    *,
    target: TargetLike = "onnxruntime",
    exact: bool = False,
    assume_finite: bool = False,
) -> Any:
    """Return a copy of a model in which the nodes that `target` gets wrong are replaced.

    The replacements follow the ONNX specification and, where it is silent, NumPy. They can't
    restore a constant that an exporter has already deleted. A node that has to be skipped, such as
    one whose dtype can't be inferred, raises a warning, and so do operators that it doesn't know.

    Args:
        onnx_model: A `ModelProto`, an `ir.Model` or a path. An `ir.Model` gives an `ir.Model`, and
            the others a `ModelProto`, which for a path has its weights inside.
        target: The runtime whose faults are guarded against: "onnxruntime", "cuda",
            "onnxruntime-web", "webgpu", "openvino", "tvm", "tract", "portable" for all of them, a
            `Target` from `measure()`, or the path of a saved one.
        exact: Also mend the last digits and the sign of zero, which slows a real model down.
        assume_finite: Your word that float inputs are finite and that nothing overflows. Only
            what the graph makes itself is then guarded. The file records it.

    Raises:
        ValueError: For an unknown target, a malformed model, an opset below 7, or nesting more
            than 30 deep.
    """
    if isinstance(onnx_model, str | os.PathLike):
        model = loading.load_proto(path := Path(onnx_model))
        protos.take_data_in(model, str(path.parent.absolute()))
        folder = ""
    else:
        model, folder = protos.copy_of(onnx_model), protos.data_folder(onnx_model)
        soundness.check(model)
    settings = Settings(get_target(target), exact, assume_finite, folder)
    entries, notes = repair_in_place(model, settings)
    if unknown := sorted({each.op_type for each in entries if each.reason == guard.UNKNOWN}):
        notes.append(f"repair knows nothing of these operators: {', '.join(unknown)}.")
    for note in notes:
        warnings.warn(note, stacklevel=2)
    guard.warn_of_faults_left(entries, "repair")
    return readable.from_proto(model, folder) if isinstance(onnx_model, ir.Model) else model
