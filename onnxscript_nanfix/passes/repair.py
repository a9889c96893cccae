"""Replace the nodes of an existing model that a runtime gets wrong.

It works on the protobuf itself, so that whatever it doesn't touch stays exactly as it was.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Mapping
from typing import TypeVar

import onnx
import onnx_ir as ir

from onnxscript_nanfix.formulas.tracing import GUARDED_FOR
from onnxscript_nanfix.passes import protos, templates
from onnxscript_nanfix.targets import TARGETS, Target, get_target

_Model = TypeVar("_Model", onnx.ModelProto, ir.Model)
_Attributes = Mapping[str, onnx.AttributeProto]

OLDEST_OPSET = 11
# Where and the comparisons take bfloat16 from here on.
_BFLOAT16_OPSET = 16
REPAIRABLE = frozenset(
    "ArgMax ArgMin Clip Elu Exp GlobalMaxPool HardSigmoid IsInf IsNaN LogSoftmax Max MaxPool Min "
    "ReduceLogSumExp ReduceMax ReduceMin Relu Sign Softmax ThresholdedRelu".split()
)
_OUTPUT_HAS_ANOTHER_DTYPE = ("ArgMax", "ArgMin", "IsInf", "IsNaN")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A node that was replaced, or with a reason, one that had to be skipped."""

    op_type: str
    # The node's name, or else that of its output.
    node: str
    # The graph or function that holds it.
    where: str
    reason: str | None = None


def _opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    return next((each.version for each in imports if each.domain in ("", "ai.onnx")), None)


def _resolved(node: onnx.NodeProto, given: _Attributes) -> onnx.NodeProto:
    """A copy of a function's node, with the call's attributes in place of references to them."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    inner = (each for body in protos.bodies(protos.subgraphs(copy)) for each in body.node)
    for each in (copy, *inner):
        for attribute in [a for a in each.attribute if a.ref_attr_name]:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                each.attribute.remove(attribute)
    return copy


@dataclasses.dataclass(frozen=True)
class _Scope:
    where: str
    opset: int
    dtypes: Mapping[str, int]
    # The attributes of the call, inside a function.
    attributes: _Attributes | None = None
    depth: int = 0


class _Repair:
    def __init__(self, model: onnx.ModelProto, target: Target) -> None:
        self._model, self._target = model, target
        self.entries: list[Entry] = []
        self._faulty = REPAIRABLE.intersection(fault.op_type for fault in target.faults)
        # A node that is guarded for a target is guarded for any whose faults are among those.
        self._covers = {name for name, t in TARGETS.items() if set(target.faults) <= set(t.faults)}
        self._templates: dict[tuple[object, ...], templates.Template] = {}
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        # The repaired forms of each function by name, and the name that each kind of call goes to.
        self._forms: dict[tuple[str, str, str], dict[str, onnx.FunctionProto]] = {}
        self._callees: dict[tuple[object, ...], str] = {}
        self._taken = {function.name for function in model.functions}
        for body in protos.bodies([model.graph, *model.functions]):
            self._taken.update(name for n in body.node for name in (n.name, *n.input, *n.output))
            if isinstance(body, onnx.GraphProto):
                self._taken.update(each.name for each in (*body.input, *body.initializer))

    def run(self) -> None:
        model, graph = self._model, self._model.graph
        opset = _opset(model.opset_import) or OLDEST_OPSET
        if opset < OLDEST_OPSET:
            raise ValueError(f"The model has opset {opset}; repair needs {OLDEST_OPSET} or later.")
        self._check_calls(graph, 0, {})
        declared = {value.name for value in graph.input}
        weights = [
            onnx.helper.make_tensor_value_info(each.name, each.data_type, None)
            for each in graph.initializer
            if each.name not in declared
        ]
        hints = (*graph.value_info, *graph.output)
        dtypes = protos.infer_dtypes(
            model, graph.node, (*graph.input, *weights), hints, model.opset_import
        )
        self._repair_body(graph, dtypes, _Scope(graph.name, opset, {}))

        for key, function in self._functions.items():
            if key in self._forms:
                first, *others = self._forms[key].values()
                function.CopyFrom(first)
                model.functions.extend(others)
            else:
                for body in protos.bodies([function]):
                    for node in filter(self._is_candidate, body.node):
                        self._note(node, function.name, "its function is never called")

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

    def _is_candidate(self, node: onnx.NodeProto) -> bool:
        return (
            node.op_type in self._faulty
            and node.domain in ("", "ai.onnx")
            and not any(
                p.key == GUARDED_FOR and p.value in self._covers for p in node.metadata_props
            )
        )

    def _note(self, node: onnx.NodeProto, where: str, reason: str | None = None) -> None:
        self.entries.append(
            Entry(node.op_type, node.name or "".join(node.output[:1]), where, reason)
        )

    def _repair_body(self, body: protos.Body, dtypes: protos.Dtypes, outer: _Scope) -> None:
        own, inner_dtypes = dtypes[0], iter(dtypes[1])
        visible = collections.ChainMap(own, outer.dtypes)  # type: ignore[arg-type]
        scope = dataclasses.replace(outer, dtypes=visible, depth=outer.depth + 1)
        nodes: list[onnx.NodeProto] = []
        changed = False
        for node in body.node:
            for inner in protos.subgraphs(node):
                inside = dataclasses.replace(scope, where=f"{scope.where}/{inner.name}")
                self._repair_body(inner, next(inner_dtypes, ({}, [])), inside)
            if (node.domain, node.op_type, node.overload) in self._functions:
                node.op_type = self._repair_call(node, scope)
            replacement = self._replacement(node, scope) if self._is_candidate(node) else None
            changed |= replacement is not None
            nodes += replacement or [node]
        if changed:
            holder = onnx.GraphProto(node=nodes)
            del body.node[:]
            body.node.extend(holder.node)

    def _repair_call(self, node: onnx.NodeProto, scope: _Scope) -> str:
        """Repair a function for this call's dtypes and attributes, and give the name to call."""
        key = (node.domain, node.op_type, node.overload)
        function = self._functions[key]
        call = node if scope.attributes is None else _resolved(node, scope.attributes)
        given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
        kinds = [scope.dtypes.get(name, 0) for name in node.input]
        signature = (key, *kinds, *(given[name].SerializeToString() for name in sorted(given)))
        if signature in self._callees:
            return self._callees[signature]

        form = onnx.FunctionProto()
        form.CopyFrom(function)
        typed = zip(function.input, kinds, strict=False)
        inputs = [
            onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in typed if kind
        ]
        nodes = [_resolved(each, given) for each in function.node]
        dtypes = protos.infer_dtypes(
            self._model, nodes, inputs, function.value_info, function.opset_import
        )
        opset = _opset(function.opset_import) or scope.opset
        self._repair_body(form, dtypes, _Scope(function.name, opset, {}, given, scope.depth))

        # Calls whose repairs differ, as in the dtype of a constant, get a function each.
        forms = self._forms.setdefault(key, {})
        name = next((name for name, known in forms.items() if known.node == form.node), None)
        if name is None:
            name = form.name = self._unused(f"{function.name}_repaired") if forms else function.name
            self._taken.add(name)
            forms[name] = form
        self._callees[signature] = name
        return name

    def _unused(self, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        return next(each for each in candidates if each not in self._taken)

    def _replacement(self, node: onnx.NodeProto, scope: _Scope) -> list[onnx.NodeProto] | None:
        alike = list(node.input[: templates.operand_count(node)])
        if node.op_type not in _OUTPUT_HAS_ANOTHER_DTYPE:
            alike += node.output[:1]
        dtype = next((ir.DataType(scope.dtypes[n]) for n in alike if n in scope.dtypes), None)
        if dtype is not None and not self._target.symptoms(node.op_type, dtype):
            return None
        if dtype is None:
            self._note(node, scope.where, "the dtype of its input can't be inferred")
            return None
        if dtype == ir.DataType.BFLOAT16 and scope.opset < _BFLOAT16_OPSET:
            self._note(node, scope.where, f"a bfloat16 formula needs opset {_BFLOAT16_OPSET}")
            return None

        plain = node if scope.attributes is None else _resolved(node, scope.attributes)
        key = (
            *(node.op_type, dtype, scope.opset),
            *(tuple(map(bool, names)) for names in (node.input, node.output)),
            *(each.SerializeToString() for each in plain.attribute),
        )
        if key not in self._templates:
            try:
                self._templates[key] = templates.trace(plain, dtype, scope.opset, self._target)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"The {node.op_type} node {node.name!r} is malformed: {error}"
                ) from error
        template = self._templates[key]
        if template.is_unchanged:
            return None
        self._note(node, scope.where)
        return self._instantiate(template, node)

    def _instantiate(
        self, template: templates.Template, node: onnx.NodeProto
    ) -> list[onnx.NodeProto]:
        names = {f"in{i}": name for i, name in enumerate(node.input)} | {"": ""}
        names |= {f"out{i}": name for i, name in enumerate(node.output)}
        # Output names are unique where they can be seen, and so are those derived from them.
        stem = f"{next(filter(None, node.output))}__{self._target.name}"
        nodes = []
        for number, original in enumerate(template.nodes):
            new = onnx.NodeProto(op_type=original.op_type, attribute=original.attribute)
            for name in original.output:
                if name not in names:
                    names[name] = self._unused(f"{stem}_{name}")
            new.input.extend(names[name] for name in original.input)
            new.output.extend(names[name] for name in original.output)
            if "out0" in original.output:
                new.name, new.doc_string = node.name, node.doc_string
                new.metadata_props.extend(p for p in node.metadata_props if p.key != GUARDED_FOR)
            else:
                new.name = self._unused(f"{stem}_node{number}")
            if new.op_type in REPAIRABLE:
                new.metadata_props.add(key=GUARDED_FOR, value=self._target.name)
            nodes.append(new)
        return nodes


def repair_in_place(model: onnx.ModelProto, target: str) -> list[Entry]:
    run = _Repair(model, get_target(target))
    run.run()
    return list(dict.fromkeys(run.entries))


def repair(onnx_model: _Model, *, target: str = "onnxruntime") -> _Model:
    """Return a copy of a model in which the nodes that `target` gets wrong are replaced.

    The replacements follow the ONNX specification and, where it is silent, NumPy. They can't
    restore a constant that an exporter has already deleted. A node that has to be skipped, such as
    one whose dtype can't be inferred, raises a warning.

    Raises:
        ValueError: For an unknown target, an opset below 11, or nesting more than 30 deep.
    """
    if isinstance(onnx_model, ir.Model):
        repaired = ir.from_proto(repair(ir.to_proto(onnx_model), target=target))
        weights = (v.const_value for g in onnx_model.graphs() for v in g.initializers.values())
        if folder := next((w.base_dir for w in weights if isinstance(w, ir.ExternalTensor)), None):
            ir.external_data.set_base_dir(repaired.graph, folder)
        return repaired  # type: ignore[return-value]
    if not isinstance(onnx_model, onnx.ModelProto):
        raise TypeError(
            f"repair takes a ModelProto or an ir.Model, not {type(onnx_model).__name__}."
        )
    copy = onnx.ModelProto()
    copy.CopyFrom(onnx_model)
    if skipped := [entry for entry in repair_in_place(copy, target) if entry.reason]:
        first = skipped[0]
        message = f"repair skipped {len(skipped)} nodes, first {first.node!r}: {first.reason}."
        warnings.warn(message, stacklevel=2)
    return copy
