"""Replace the nodes that a target gets wrong by their cures, for `export()` and `repair()`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxscript_nanfix.formulas.marking import INSIDE_A_GUARD
from onnxscript_nanfix.formulas.tracing import variables
from onnxscript_nanfix.graphs.marks import GUARDED_AGAINST, GUARDED_FOR
from onnxscript_nanfix.graphs.typing import infer_types, is_control_flow, share_dtypes, subgraphs
from onnxscript_nanfix.passes import needs, templates, visibility
from onnxscript_nanfix.passes.ranges import Ranges
from onnxscript_nanfix.targets import Target

COSTLY = "it loses only last digits here, and its cure is applied only with exact"
INEXACT = "it can lose digits, and nothing cures that on this target"
UNTESTED = "the target's runtime had no kernel for it in this dtype, so it wasn't examined"
UNKNOWN = "its domain is not ONNX's own"
UNTYPED = "the dtype of its input can't be inferred"
TOO_OLD = f"its cure needs opset {templates.OLDEST_OPSET}"
# The reasons that are worth a note, and no warning.
QUIET = (None, COSTLY, INEXACT, UNTESTED, UNKNOWN)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A node that was replaced, or with a reason, one that keeps a fault."""

    op_type: str
    # The node's name, or else that of its output.
    node: str
    # The graph or function that holds it.
    where: str
    reason: str | None = None


def _harmless(node: ir.Node) -> set[str]:
    return set(node.metadata_props.get(GUARDED_AGAINST, "").split())


class GuardPass(ir.passes.InPlacePass):
    """Guards each node that a symptom of the target can reach.

    A costly cure is applied where `visibility.py` finds that the error can be seen.

    Args:
        exact: Says of a node whether all costly cures apply, or with None that it is to stay bare.
        ranges: Makes those of a graph. Without it, every value can be anything.
    """

    def __init__(
        self,
        target: Target,
        exact: Callable[[ir.Node], bool | None],
        ranges: Callable[[ir.Graph], Ranges] | None = None,
    ) -> None:
        self._target, self._exact, self._ranges_of = target, exact, ranges
        self.ranges: Ranges | None = None
        self._templates: dict[tuple[object, ...], templates.Template] = {}
        self.taken: set[str | None] = set()
        self.entries: list[Entry] = []
        # The names of the cures that were applied, the outermost of each node first.
        self.cures: dict[str, None] = {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for graph in model.graphs():
            self.taken.update(each.name for each in (*graph.inputs, *graph.initializers.values()))
            self.taken.update(value.name for node in graph for value in node.outputs)
            self.taken.update(node.name for node in graph)
        self.ranges = self._ranges_of and self._ranges_of(model.graph)
        self.guard(model.graph, model.graph.name or "", model.opset_imports)
        return ir.passes.PassResult(model, any(each.reason is None for each in self.entries))

    def guard(self, graph: ir.Graph, where: str, opsets: Mapping[str, int]) -> None:
        for node in list(graph):
            for inner in subgraphs(node):
                share_dtypes(node.inputs if is_control_flow(node) else (), inner.inputs)
                self.guard(inner, f"{where}/{inner.name or ''}", opsets)
                share_dtypes(inner.outputs if is_control_flow(node) else (), node.outputs)
            self.visit(node, where, opsets)

    def visit(self, node: ir.Node, where: str, opsets: Mapping[str, int]) -> None:
        infer_types(node, opsets)
        if (exact := self._exact(node)) is None:
            return
        template = self.template(node, opsets, exact=exact)
        if template.graph is not None:
            self.note(node, where)
            self.cures |= dict.fromkeys(template.cures)
            self.replace(node, *self._instantiate(template.graph, node))
        if template.reason is not None:
            self.note(node, where, template.reason)
        elif not template.graph and self._is_untested(node):
            self.note(node, where, UNTESTED)
        elif not (template.graph or exact):
            dearer = self.template(node, opsets, exact=True)
            if dearer.graph or dearer.reason:
                self.note(node, where, COSTLY if dearer.reason in (None, TOO_OLD) else INEXACT)

    def _is_untested(self, node: ir.Node) -> bool:
        operand = next(iter(node.inputs[node.op_type == "Where" :]), None)
        return (
            not node.domain and (node.op_type, operand and operand.dtype) in self._target.untested
        )

    def would_replace(self, model: ir.Model, node: ir.Node) -> bool:
        if (exact := self._exact(node)) is None:
            return False
        self.ranges = self.ranges or (self._ranges_of and self._ranges_of(model.graph))
        return self.template(node, model.opset_imports, exact=exact).graph is not None

    def _is_seen(self, node: ir.Node, dtype: ir.DataType, harmless: set[str]) -> bool:
        """Whether the node has a costly cure that holds, and an error that is worth it."""
        symptoms = functools.partial(self._target.symptoms, node.op_type, dtype)
        dearer = symptoms(seen=True) - symptoms() - self._target.uncured(node.op_type, dtype)
        return bool(self.ranges and dearer - harmless and visibility.is_seen(node, self.ranges))

    def note(self, node: ir.Node, where: str, reason: str | None = None) -> None:
        name = node.name or next((each.name for each in node.outputs if each.name), "")
        self.entries.append(Entry(node.op_type, name, where, reason))

    def replace(self, node: ir.Node, nodes: list[ir.Node], outputs: list[ir.Value]) -> None:
        assert node.graph is not None
        named = [value for value in node.outputs if value.name]
        for pair in zip(named, outputs, strict=True) if self.ranges else ():
            self.ranges.carry_over(*pair)  # type: ignore[union-attr]
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, named, outputs)

    def template(
        self, node: ir.Node, opsets: Mapping[str, int], *, exact: bool
    ) -> templates.Template:
        """What stands in for a node."""
        op_type, opset, harmless = node.op_type, opsets.get("", 0), _harmless(node)
        if node.domain or not self._target.symptoms(op_type, None, seen=True) - harmless:
            return templates.Template(None)
        try:
            schema = onnx.defs.get_schema(op_type, opset)
            formals = [*zip(variables(schema, node.inputs), node.inputs, strict=False)]
            kernel = formals[op_type == "Where"][0]
            formals.append((schema.outputs[0].type_str, node.outputs[0]))
            alike = [value for variable, value in formals if value and variable == kernel]
            dtype = next((value.dtype for value in alike if value.dtype), None)
            if dtype is None:
                usual = self._target.symptoms(op_type, None, exact=exact) - harmless - {"race"}
                return templates.Template(None, UNTYPED if usual else None)
            seen = self._is_seen(node, dtype, harmless)
            symptoms = self._target.symptoms(op_type, dtype, exact=exact, seen=seen) - harmless
            if not symptoms:
                return templates.Template(None)
            for value in alike:
                value.dtype = dtype
            ranges = self.ranges if needs.are_provable(op_type, symptoms) else None
            absent = needs.ruled_out(node, ranges, self._target)
            if symptoms <= absent:
                return templates.Template(None)
            operands = [templates.Operand.of(x, ranges) if x else None for x in node.inputs]
            if opset < templates.OLDEST_OPSET:
                is_needed = templates.shown(node, operands, symptoms - absent)
                return templates.Template(None, TOO_OLD if is_needed else None)

            shape = (*operands, *(bool(value.name) for value in node.outputs))
            attributes = [(name, str(each.value)) for name, each in node.attributes.items()]
            key = (
                op_type,
                opset,
                exact,
                seen,
                frozenset(harmless),
                frozenset(absent),
                *shape,
                *attributes,
            )
            if key not in self._templates:
                self._templates[key] = templates.trace(
                    node,
                    operands,
                    harmless,
                    absent,
                    opset=opset,
                    target=self._target,
                    exact=exact,
                    seen=seen,
                )
        except (TypeError, ValueError, IndexError, onnx.defs.SchemaError) as error:
            raise ValueError(f"The {op_type} node {node.name!r} is malformed: {error}") from error
        return self._templates[key]

    def unused(self, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        return next(each for each in candidates if each not in self.taken)

    def _instantiate(self, graph: ir.Graph, node: ir.Node) -> tuple[list[ir.Node], list[ir.Value]]:
        values = dict(zip(graph.inputs, filter(None, node.inputs), strict=True))
        names = dict(zip(graph.outputs, (v.name for v in node.outputs if v.name), strict=True))
        # Output names are unique where they can be seen, and so are those derived from them.
        stem, nodes = f"{names[graph.outputs[0]]}{INSIDE_A_GUARD}", []
        for number, old in enumerate(graph):
            for position, value in enumerate(old.outputs):
                fresh = value.name and self.unused(f"{stem}{number}_{position}")
                values[value] = ir.Value(name=names.get(value, fresh), type=value.type)
            inputs = [value and values[value] for value in old.inputs]
            outputs = [values[value] for value in old.outputs]
            new = ir.Node("", old.op_type, inputs, old.attributes.values(), outputs=outputs)
            new.name = self.unused(f"{stem}{number}")
            if graph.outputs[0] in old.outputs:
                new.name, new.doc_string = node.name, node.doc_string
                marks = (GUARDED_FOR, GUARDED_AGAINST)
                new.metadata_props.update(
                    p for p in node.metadata_props.items() if p[0] not in marks
                )
            new.metadata_props.update(old.metadata_props)
            nodes.append(new)
        return nodes, [values[value] for value in graph.outputs]


def warn_of_faults_left(entries: Sequence[Entry], function: str, stacklevel: int = 3) -> None:
    if left := [entry for entry in entries if entry.reason not in QUIET]:
        listed = "; ".join(f"{each.op_type} {each.node!r}: {each.reason}" for each in left[:5])
        warnings.warn(f"{function} skipped {len(left)} nodes. {listed}.", stacklevel=stacklevel)
