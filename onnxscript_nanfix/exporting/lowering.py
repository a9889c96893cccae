"""One ONNX model from a tree of captures."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import sympy
import torch

from onnxscript_nanfix.branching import tree
from onnxscript_nanfix.branching.exploring import Exploration
from onnxscript_nanfix.branching.tree import Branch, Leaf, Raise, Region, Tree
from onnxscript_nanfix.capture import programs, state, translating
from onnxscript_nanfix.capture.capturing import Capture
from onnxscript_nanfix.capture.conditions import Condition, decisions, on_sizes, with_names
from onnxscript_nanfix.capture.inputs import Axis
from onnxscript_nanfix.capture.patching import quietly
from onnxscript_nanfix.exporting import wording
from onnxscript_nanfix.exporting.predicates import Predicates
from onnxscript_nanfix.exporting.refusals import Refusal
from onnxscript_nanfix.graphs import joining
from onnxscript_nanfix.graphs.building import Builder
from onnxscript_nanfix.graphs.typing import declare_size, flattened
from onnxscript_nanfix.passes import naming
from onnxscript_nanfix.passes.postponing import PostponePass
from onnxscript_nanfix.passes.size_checks import CheckSizesPass, add_checks

BOOL = ir.DataType.BOOL
_QUIET = {"verbose": False}


@dataclasses.dataclass(frozen=True)
class Lowered:
    """After the model's own outputs come the new values of its state, and then one for each check
    of values, which says whether they fail it."""

    program: torch.onnx.ONNXProgram
    state: list[str]
    # For the finished graph.
    checks: CheckSizesPass
    # Where the file raises, and why.
    refusals: list[tuple[Region, Raise]]
    # What the user calls the axes that were to be dynamic and aren't.
    fixed_axes: list[str]


def _signature(program: torch.onnx.ONNXProgram, markers: int) -> Any:
    """What two captures must have in common to be one file."""
    assert program.exported_program is not None
    graph = program.model.graph
    own = graph.outputs[: len(graph.outputs) - markers]
    outputs = [(each.type, None if each.shape is None else len(each.shape)) for each in own]
    return len(graph.inputs), outputs, program.exported_program.call_spec.out_spec


class Lowering:
    """Translates each capture of a tree, and joins them.

    Args:
        options: The exporter's, for the capture that serves the example.
        trusts_weights: Whether a decision on weights alone needs no check.
    """

    def __init__(
        self,
        found: Exploration,
        translator: translating.Translator,
        options: Mapping[str, Any],
        *,
        trusts_weights: bool,
    ) -> None:
        self._found, self._space, self._first = found, found.space, found.first
        captures = list(dict.fromkeys([found.first, *tree.captures(found.tree)]))
        self._state = state.carried([found.decomposed[each].program for each in captures])
        self._programs: dict[Capture, torch.onnx.ONNXProgram] = {}
        failed = self._translate(captures, translator, options)
        self._tree = tree.with_leaves(found.tree, lambda leaf: failed.get(leaf.capture, leaf))
        if isinstance(self._tree, Raise):
            raise Refusal(
                f"Can't export the model: {self._tree.reason or 'it raises on all inputs'}."
            )
        self._computed = _without_refusals(self._tree) or Leaf(self._first)
        self._refusals = [
            (region, end)
            for region, end in tree.ends(self._tree)
            if isinstance(end, Raise)
            and end.is_checked
            and not (end.is_of_weights and trusts_weights)
        ]
        taken = list(programs.onnx_inputs(found.first.program))
        # For each variable axis of a call, that of the ONNX model, which takes no constants.
        self._axes = {a: (taken.index(a[0]), a[1]) for a in self._space.variables if a[0] in taken}

    def _markers(self, capture: Capture) -> int:
        return len(decisions(capture.conditions)) + len(self._found.decomposed[capture].assertions)

    def _translate(
        self, captures: Sequence[Capture], translator: translating.Translator, options: Any
    ) -> dict[Capture, Raise]:
        """Gives what takes the place of each capture that can't be in the file."""

        def translate(by: translating.Translator, capture: Capture, options: Any = _QUIET) -> Any:
            decomposed = self._found.decomposed[capture]
            return by.translate(decomposed, self._state, options, _add_inner_checks)

        first, failed = translate(translator, self._first, options), {}
        self._programs[self._first], wanted = first, _signature(first, self._markers(self._first))
        with quietly():
            for capture in captures[1:]:
                try:
                    program = translate(translator, capture)
                except (translating.Untranslatable, torch.onnx.OnnxExporterError) as error:
                    failed[capture] = tree.untranslatable(error)
                    continue
                if _signature(program, self._markers(capture)) == wanted:
                    self._programs[capture] = program
                else:
                    failed[capture] = Raise("the outputs there have another rank, dtype or number")
            # Where torch can't convert a capture to an old opset, it leaves it at a newer one.
            opsets = {each: x.model.opset_imports[""] for each, x in self._programs.items()}
            newer = dataclasses.replace(translator, opset=max(opsets.values()))
            for capture in (each for each, opset in opsets.items() if opset != newer.opset):
                self._programs[capture] = translate(newer, capture)
        return failed

    def lower(self) -> Lowered:
        """It uses up the translations."""
        program, texts = self._programs[self._first], self._texts_of_values()
        for capture, own in self._programs.items():
            PostponePass()(own.model)
            self._declare_true_sizes(own.model, capture)
            self._add_checks_of_values(own.model, capture, texts)
        count = len(program.model.graph.outputs) - len(decisions(self._first.conditions))
        names = [str(value.name) for value in program.model.graph.outputs[:count]]
        model = self._model(self._computed, ())
        if model is not program.model:
            self._name_free_axes(model)
            taken = {
                each.name for each in (*model.graph.inputs, *model.graph.initializers.values())
            }
            for value, name in zip(model.graph.outputs, names, strict=True):
                if name not in taken:
                    naming.rename(model, {value: name})
                    taken.add(name)
            program.model = model
        checks, read = self._checks_of_sizes(model, texts)
        return Lowered(program, self._state, checks, self._refusals, self._fixed_axes(model, read))

    def _writer(self, inputs: Sequence[ir.Value]) -> Predicates:
        sizes: dict[str, Any] = {}
        for axis, (position, _) in self._axes.items():
            place = inputs[position], None if self._space.example.is_number(axis) else axis[1]
            sizes.setdefault(self._space.variables[axis], place)
        return Predicates(sizes)

    def _predicates(
        self, unions: Sequence[Sequence[Sequence[Condition]]], inputs: Sequence[ir.Value]
    ) -> tuple[list[ir.Node], list[ir.Value]]:
        """For each list of regions, whether all the conditions of one of them hold."""
        writer, results = self._writer(inputs), []
        for union in unions:
            regions = (sympy.And(*(c.expression for c in each), evaluate=False) for each in union)
            results.append(writer.write(sympy.Or(*regions, evaluate=False)))
        return writer.nodes, results

    def _predicate(
        self, region: Sequence[Condition], inputs: Sequence[ir.Value]
    ) -> tuple[list[ir.Node], ir.Value]:
        nodes, (holds,) = self._predicates([[region]], inputs)
        return nodes, holds

    def _model(self, part: Tree, kept: tuple[int, ...]) -> ir.Model:
        """Its last outputs are the truths of the questions with these numbers."""
        if isinstance(part, Leaf):
            model = self._programs[part.capture].model
            if isinstance(self._computed, Branch):
                model = flattened(model)
            truths = [model.graph.outputs.pop() for _ in decisions(part.capture.conditions)][::-1]
            model.graph.outputs.extend([truths[number] for number in kept])
            return model
        assert isinstance(part, Branch)
        weights, decision = {*self._first.program.state_dict, *self._state}, part.condition.decision
        # The example's side comes first, and gives the names by which `check` places a fault.
        if decision is None:
            is_first = part.condition.holds(self._space.start)
            condition = part.condition if is_first else ~part.condition
            choice: Any = functools.partial(self._predicate, [condition])
        else:
            is_first, kept = self._first in tree.captures(part.then), (*kept, decision.number)
            choice = joining.Question(len(kept), decision.answer == is_first)
        sides = (part.then, part.otherwise)[:: 1 if is_first else -1]
        when, otherwise = (self._model(each, kept) for each in sides)
        return joining.join(when, otherwise, choice, weights)

    def _texts_of_values(self) -> list[str]:
        found = [self._text(region) for region, _ in self._refusals if decisions(region)]
        for capture in self._programs:
            found += map(wording.of_an_assertion, self._found.decomposed[capture].assertions)
        return list(dict.fromkeys(found))

    def _text(self, region: Region) -> str:
        return wording.of_a_check(region, self._space.labels)

    def _add_checks_of_values(
        self, model: ir.Model, capture: Capture, texts: Sequence[str]
    ) -> None:
        """In place of its markers: whether each check fails, and the truth of each question."""
        graph, build, own = model.graph, Builder(), decisions(capture.conditions)
        holds = [graph.outputs.pop() for _ in range(self._markers(capture))][::-1]

        def op(op_type: str, *inputs: ir.Value) -> ir.Value:
            result = build.op(op_type, BOOL, *inputs)
            result.shape = ir.Shape([])
            return result

        truths = [
            op("Not", x) if d.answer is False else x for d, x in zip(own, holds, strict=False)
        ]
        failures: dict[str, list[ir.Value]] = {text: [] for text in texts}
        for region, _ in self._refusals:
            if decisions(region) and capture in tree.captures(_beside(self._tree, region)):
                parts = []
                if sizes := on_sizes(region):
                    nodes, result = self._predicate(sizes, graph.inputs)
                    build.nodes += nodes
                    parts.append(result)
                for condition in (each for each in region if each.decision):
                    assert condition.decision is not None
                    truth = truths[condition.decision.number]
                    parts.append(truth if condition.expression.is_Symbol else op("Not", truth))
                failures[self._text(region)].append(
                    functools.reduce(functools.partial(op, "And"), parts)
                )
        for source, x in zip(
            self._found.decomposed[capture].assertions, holds[len(own) :], strict=True
        ):
            failures[wording.of_an_assertion(source)].append(op("Not", x))
        for position, parts in enumerate(failures.values()):
            fails = functools.reduce(
                functools.partial(op, "Or"), parts or [build.constant(False, BOOL)]
            )
            fails.name, fails.shape = f"fails_check_{position}", ir.Shape([])
            graph.outputs.append(fails)
        graph.extend(build.nodes)
        graph.outputs.extend(truths)

    def _is_enforced(self, model: ir.Model, region: Region, end: Raise) -> bool:
        """Whether the model takes only one size of an axis, so that the file can declare that."""
        last = region[-1].expression
        if end.reason or not (isinstance(last, sympy.Ne) and last.lhs.is_Symbol):
            return False
        places = (self._axes[a] for a in self._axes if self._space.variables[a] == last.lhs.name)
        sizes = (shape[axis] for at, axis in places if (shape := model.graph.inputs[at].shape))
        return last.rhs.is_Integer and any(size == int(last.rhs) for size in sizes)

    def _checks_of_sizes(self, model: ir.Model, texts: Sequence[str]) -> tuple[CheckSizesPass, Any]:
        """Also the axes that they read."""
        regions: dict[str, list[Region]] = {}
        for region, end in self._refusals:
            if not decisions(region) and not self._is_enforced(model, region, end):
                regions.setdefault(self._text(region), []).append(region)
        names = {name for each in regions.values() for r in each for c in r for name in c.names}
        read = {place: name for place, name in self._own_names().items() if name in names}
        refused = functools.partial(self._predicates, list(regions.values()))
        return CheckSizesPass(refused, list(regions), read, texts), read

    def _fixed_axes(self, model: ir.Model, read: Mapping[Axis, str]) -> list[str]:
        found = []
        for axis, place in self._axes.items():
            if axis in self._space.demanded and place in self._own_names() and place not in read:
                shape = model.graph.inputs[place[0]].shape
                if shape is not None and shape.is_static(place[1]):
                    found.append(self._space.labels[self._space.variables[axis]])
        return list(dict.fromkeys(found))

    def _own_names(self) -> dict[Axis, str]:
        """For each variable axis of the ONNX model's inputs, the name of its variable."""
        axes = (axis for axis in self._axes if not self._space.example.is_number(axis))
        return {self._axes[axis]: self._space.variables[axis] for axis in axes}

    def _declare_true_sizes(self, model: ir.Model, capture: Capture) -> None:
        """In the names of the variables, and without those that are false somewhere."""
        symbols = reversed(programs.axis_symbols(capture.program).items())
        names = {name: self._space.variables.get(axis, name) for axis, name in symbols}
        false = self._found.false_sizes.get(capture, ())
        if not false and all(old == new for old, new in names.items()):
            return

        def size(dim: Any) -> Any:
            if isinstance(dim, int) or dim.value is None:
                return dim
            return None if dim.value in false else with_names(dim.value, names)

        for graph in (*model.graphs(), *(function.graph for function in model.functions.values())):
            for value in (*graph.inputs, *(each for node in graph for each in node.outputs)):
                if value.shape is not None:
                    value.shape = ir.Shape([size(each) for each in value.shape])
        self._name_free_axes(model)

    def _name_free_axes(self, model: ir.Model) -> None:
        """An input's axis that is tied or fixed in only some captures gets its own name back."""
        for (position, axis), name in self._own_names().items():
            value = model.graph.inputs[position]
            assert value.shape is not None
            dim = value.shape[axis]
            if not isinstance(dim, int) and (
                dim.value is None or joining.is_joined_size(dim.value)
            ):
                declare_size(value, axis, name)


def _add_inner_checks(graph: ir.Graph, lines: Mapping[ir.Value, str | None]) -> None:
    """An assertion in `cond` or in a loop's body is checked there, whenever that runs."""
    build = Builder()
    failures = [build.op("Not", BOOL, holds) for holds in lines]
    graph.extend(build.nodes)
    add_checks(graph, failures, list(map(wording.of_an_assertion, lines.values())))


def _without_refusals(part: Tree) -> Tree | None:
    """Where the file raises, it may compute anything."""
    if not isinstance(part, Branch):
        return part if isinstance(part, Leaf) else None
    then, otherwise = _without_refusals(part.then), _without_refusals(part.otherwise)
    return tree.branch(part.condition, then, otherwise) if then and otherwise else then or otherwise


def _beside(part: Tree, region: Region) -> Tree:
    """The other side of a region's last condition, which the file computes in its place."""
    for condition in (*region[:-1], ~region[-1]):
        assert isinstance(part, Branch)
        part = part.then if condition.expression == part.condition.expression else part.otherwise
    return part
