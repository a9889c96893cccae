"""One ONNX model from the paths of a plan."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import sympy
import torch

from onnxscript_nanfix import ways
from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.capture import programs, state, steps
from onnxscript_nanfix.capture.inputs import Axis
from onnxscript_nanfix.capture.sizes.conditions import with_names
from onnxscript_nanfix.capture.sizes.paths import Leaf, Path, Plan
from onnxscript_nanfix.capture.sizes.predicates import Predicates
from onnxscript_nanfix.graphs import joining
from onnxscript_nanfix.graphs.typing import declare_size
from onnxscript_nanfix.passes import naming
from onnxscript_nanfix.passes.size_checks import CheckSizesPass, SizeCheck
from onnxscript_nanfix.ways import ValueChecks

_LONGEST_CONDITION = 300


def state_of(plan: Plan) -> list[str]:
    return state.carried([way.exported for way in plan.ways])


def _input_axes(plan: Plan) -> dict[Axis, Axis]:
    """For each variable axis of a call, that of the ONNX model, which takes no constants."""
    taken = list(programs.onnx_inputs(plan.first.exported))
    variables = plan.space.variables if plan.space else ()
    return {axis: (taken.index(axis[0]), axis[1]) for axis in variables}


def _predicate(
    plan: Plan, expression: sympy.Basic, inputs: Sequence[ir.Value]
) -> tuple[list[ir.Node], ir.Value]:
    assert plan.space is not None
    sizes: dict[str, Any] = {}
    for axis, (position, _) in _input_axes(plan).items():
        place = inputs[position], None if plan.space.is_number(axis) else axis[1]
        sizes.setdefault(plan.space.variables[axis], place)
    predicates = Predicates(sizes)
    return predicates.nodes, predicates.write(expression)


def _own_names(plan: Plan) -> dict[Axis, str]:
    """For each variable axis of the ONNX model's inputs, its symbol in the first capture."""
    space = plan.space
    axes = _input_axes(plan).items()
    return {a: space.symbols[axis] for axis, a in axes if space and not space.is_number(axis)}


def _declare_true_sizes(model: ir.Model, path: Path, plan: Plan) -> None:
    """In the symbols of the first capture, and without those that a trial has found false."""
    assert plan.space is not None
    symbols = programs.axis_symbols(path.exported).items()
    names = {name: plan.space.symbols.get(axis, name) for axis, name in reversed(symbols)}
    if not path.false_sizes and all(old == new for old, new in names.items()):
        return

    def size(dim: Any) -> Any:
        if isinstance(dim, int) or dim.value is None:
            return dim
        return None if dim.value in path.false_sizes else with_names(dim.value, names)

    declared = {a: str(size.node) for a, size in programs.dynamic_sizes(path.exported).items()}
    for axis, (position, _) in _input_axes(plan).items():
        # One that torch fixed without need.
        if declared.get(axis) in path.false_sizes and not plan.space.is_number(axis):
            declare_size(model.graph.inputs[position], axis[1], None)
    graphs = [*model.graphs(), *(function.graph for function in model.functions.values())]
    for graph in graphs:
        for value in (*graph.inputs, *(each for node in graph for each in node.outputs)):
            if value.shape is not None:
                value.shape = ir.Shape([size(each) for each in value.shape])
    _name_free_axes(model, plan)


def _name_free_axes(model: ir.Model, plan: Plan) -> None:
    """An input's axis that is tied or fixed on only some paths gets its own symbol back."""
    assert plan.space is not None
    for (position, axis), name in _own_names(plan).items():
        value = model.graph.inputs[position]
        assert value.shape is not None
        dim = value.shape[axis]
        if not isinstance(dim, int) and (dim.value is None or joining.is_joined_size(dim.value)):
            declare_size(value, axis, name)


def _tree(
    plan: Plan, leaves: Sequence[Leaf], depth: int, models: Mapping[Path, ir.Model], weights: Any
) -> ir.Model | None:
    """The model for leaves whose regions agree in their first conditions."""
    paths = {leaf.outcome for leaf in leaves if isinstance(leaf.outcome, Path)}
    if len(paths) < 2:
        return models[paths.pop()] if paths else None
    # The example's own path gives the names.
    condition = max(leaves, key=lambda leaf: leaf.outcome is plan.first).region[depth]
    when, otherwise = (
        _tree(plan, [x for x in leaves if x.region[depth] == side], depth + 1, models, weights)
        for side in (condition, ~condition)
    )
    if when is None or otherwise is None:
        return when or otherwise
    predicate = functools.partial(_predicate, plan, condition.expression)
    return joining.join(when, otherwise, predicate, weights)


def _translated(
    plan: Plan, carried: Sequence[str], translator: steps.Translator, anew: bool
) -> dict[Path, torch.onnx.ONNXProgram]:
    found = {
        path: translator.again(path.session, carried)[0] if anew or carried else path.program
        for path in plan.ways
    }
    # Where torch can't convert a path to an old opset, it leaves it at a newer one.
    opset = max(each.model.opset_imports[""] for each in found.values())
    for path, program in found.items():
        if program.model.opset_imports[""] != opset:
            newer = dataclasses.replace(path.session, opset=opset)
            found[path], _ = translator.again(newer, carried)
    return found


def joined(
    plan: Plan,
    carried: Sequence[str],
    checked: ValueChecks,
    translator: steps.Translator,
    *,
    anew: bool = False,
) -> torch.onnx.ONNXProgram:
    """All paths as one program. It uses up their translations.

    After the model's own outputs come the new values of its state, and then whether the values
    fail each of their checks.
    """
    translated = _translated(plan, carried, translator, anew)
    program = translated[plan.first]
    models = {way: each.model for way, each in translated.items()}
    for way, model in models.items():
        checked.add_outputs(way, model)
        if plan.space is not None:
            _declare_true_sizes(model, way, plan)
    names = [str(value.name) for value in program.model.graph.outputs]
    weights = {*plan.first.exported.state_dict, *carried}
    models = {path: ways.joined(path.ways, models, weights) for path in plan.paths}
    model = _tree(plan, plan.leaves, 0, models, weights) or models[plan.first]
    if model is not program.model:
        if plan.space is not None:
            _name_free_axes(model, plan)
        taken = {value.name for value in (*model.graph.inputs, *model.graph.initializers.values())}
        for value, name in zip(model.graph.outputs, names, strict=False):
            if name not in taken:
                naming.rename(model, {value: name})
                taken.add(name)
        program.model = model
    return program


def refused(plan: Plan, leaf: Leaf) -> str:
    """The sizes of a gap in the user's names: its last condition, and those on the same axes."""
    assert plan.space is not None
    last = leaf.region[-1]
    related = [each for each in leaf.region if set(each.names) & set(last.names)]
    text = " and ".join(each.text(plan.space.labels) for each in related)
    return printable(text if len(text) < _LONGEST_CONDITION else last.text(plan.space.labels))


def fixed_axes(plan: Plan, model: ir.Model) -> list[str]:
    """What the user calls the axes that were to be dynamic and aren't."""
    space, found = plan.space, []
    for axis, (position, _) in _input_axes(plan).items():
        shape = model.graph.inputs[position].shape
        if space and shape is not None and axis in space.demanded and not space.is_number(axis):
            found += [space.labels[space.variables[axis]]] if shape.is_static(axis[1]) else []
    return list(dict.fromkeys(found))


def checks(plan: Plan, checked: ValueChecks) -> CheckSizesPass:
    found, names = [], set[str]()
    for leaf in plan.gaps:
        is_refused = sympy.And(*(each.expression for each in leaf.region))
        line = printable(os.path.basename(leaf.source))
        text = f"{refused(plan, leaf)}, at {line}"
        found.append(SizeCheck(functools.partial(_predicate, plan, is_refused), text))
        names.update(name for each in leaf.region for name in each.names)
    variables = plan.space.variables if plan.space else {}
    read = {own for axis, own in _input_axes(plan).items() if variables[axis] in names}
    return CheckSizesPass(
        found, {a: name for a, name in _own_names(plan).items() if a in read}, checked.texts
    )
