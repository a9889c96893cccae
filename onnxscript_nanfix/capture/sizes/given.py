"""The conditions of an `ExportedProgram` that comes without its model, and so has one path."""

from __future__ import annotations

import contextlib
import math
import pathlib
import re
import traceback
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import programs
from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.inputs import Axis, Call
from onnxscript_nanfix.capture.sizes import search, tracing
from onnxscript_nanfix.capture.sizes.conditions import Condition, in_variables, variable
from onnxscript_nanfix.capture.sizes.paths import Gap, Leaf, Path, Plan
from onnxscript_nanfix.capture.sizes.space import Space
from onnxscript_nanfix.capture.sizes.trials import Outcome, Trials

_TORCH = pathlib.Path(torch.__file__).parent
_OURS = pathlib.Path(programs.__file__).parent
# Such as L['batch'].ids[0], before a call of size().
_ARGUMENT = re.compile(r"\bL((?:\[[^]]*\]|\.\w+\b(?!\())+)")
_GAP = Gap("an ExportedProgram has only the path that it was captured on")


def _at(expression: Any, location: Any) -> Condition:
    """torch notes the innermost frame outside its shape environment, and Dynamo the user's too."""
    frame, expression = location.framework_loc, in_variables(expression)
    if not isinstance(frame, traceback.FrameSummary):
        return Condition(expression)
    if not any(map(pathlib.Path(frame.filename).is_relative_to, (_TORCH, _OURS))):
        return Condition(expression, f"{frame.filename}:{frame.lineno}", is_branch=True)
    path = pathlib.Path(frame.filename)
    is_branch = "_dynamo" in path.parts and path.name not in ("utils.py", "builder.py")
    line = re.search(r"# (.+:\d+) in ", location.maybe_user_loc or "")
    return Condition(expression, line and line[1], is_branch)


def _bounds(symbol: sympy.Symbol, ends: Any) -> dict[str, Any]:
    """torch's own program takes a size of 0 or 1 whatever its lower bound of 2 says."""
    size, found = variable(symbol.name), {}
    if ends.lower > 2 or ends.lower == ends.upper:
        found["lower"] = size >= int(ends.lower)
    if ends.upper < 2**62:
        found["upper"] = size <= int(ends.upper)
    return found


def _from_environment(environment: Any) -> Iterator[Condition]:
    """A program that has not been saved still knows where most conditions arose."""
    for guard in environment.guards:
        yield _at(guard.expr, guard.sloc)
    for asserted in environment.deferred_runtime_asserts.get(None, ()):
        yield Condition(in_variables(asserted.expr), None, asserted.msg.startswith("evaluate_expr"))
    if environment.prefer_deferred_runtime_asserts_over_guards:
        for symbol, locations in environment.var_to_range_sloc.items():
            for end, bound in _bounds(symbol, environment.var_to_range[symbol]).items():
                yield _at(bound, getattr(locations, end))


def _from_code(
    program: ExportedProgram, example: Call, symbols: Mapping[Axis, str]
) -> Iterator[Condition]:
    """A saved one has its guards as Python, over the arguments `L`."""
    environment, names = ShapeEnv(), {}

    def size(position: int, axis: int, otherwise: Any) -> Any:
        if (position, axis) not in symbols:
            return otherwise
        made = environment.create_unbacked_symint()
        names[made.node.expr] = variable(symbols[position, axis])
        return made

    def stand_in(position: int, leaf: Any) -> Any:
        if not torch.is_tensor(leaf):
            return size(position, 0, leaf)
        sizes = [size(position, axis, n) for axis, n in enumerate(leaf.shape)]
        return types.SimpleNamespace(size=lambda: sizes)

    leaves = [stand_in(position, leaf) for position, leaf in enumerate(example.leaves)]
    positions = {node.name: n for n, node in enumerate(programs.user_inputs(program))}
    positions |= {f"flat_args_{n}": n for n in range(len(leaves))}

    def in_leaves(argument: re.Match[str]) -> str:
        """torch names an input after the words of its path."""
        name = "_".join(re.findall(r"\w+", argument[1])).lower()
        return f"leaves[{positions.get(name, positions.get(name.removeprefix('kwargs_')))}]"

    extremes = {"max": torch.sym_max, "min": torch.sym_min}
    scope = {**SYMPY_INTERP, **extremes, "math": math, "torch": torch, "leaves": leaves}
    for code in program._guards_code:
        # One that speaks of strides, or joins comparisons, comes from an operator's own checks.
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            yield Condition(eval(_ARGUMENT.sub(in_leaves, code), scope).node.expr.xreplace(names))


def _from_graph(program: ExportedProgram) -> Iterator[Condition]:
    """Bounds and assertions are all that a saved program without guards has left."""
    for symbol, ends in program.range_constraints.items():
        if isinstance(symbol, sympy.Symbol):
            yield from map(Condition, _bounds(symbol, ends).values())
    for node in program.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_scalar.default
    ):
        if isinstance(claim := programs.value_of(node.args[0]), torch.SymBool):
            yield Condition(in_variables(claim.node._expr))


def _example(program: ExportedProgram) -> Call:
    if program.example_inputs is not None:
        return Call("the example", tuple(program.example_inputs[0]), program.example_inputs[1])

    def filled(value: Any) -> Any:
        if torch.is_tensor(value):
            shape = [programs.size_in_example(each) or 2 for each in value.shape]
            return torch.ones(shape, dtype=value.dtype)
        return programs.size_in_example(value) if isinstance(value, torch.SymInt) else value

    leaves = [filled(programs.value_of(node)) for node in programs.user_inputs(program)]
    return Call("the example", *pytree.tree_unflatten(leaves, program.call_spec.in_spec))


def _own_symbols(program: ExportedProgram) -> dict[Axis, str]:
    """A saved program has one symbol for all the axes that it ties."""
    found: dict[Axis, str] = {}
    for axis, name in programs.axis_symbols(program).items():
        is_own = name.isidentifier() and name not in found.values()
        found[axis] = name if is_own else f"axis_{axis[0]}_{axis[1]}"
    return found


def _ties(
    program: ExportedProgram, symbols: Mapping[Axis, str], found: Sequence[Condition]
) -> Iterator[Condition]:
    """Axes that follow from others by the user's word, which is the work of a named `Dim`."""
    environment = programs.shape_environment(program)
    guarded = {name for each in found if each.expression.is_Equality for name in each.names}
    for axis, size in programs.dynamic_sizes(program).items():
        sources = environment.var_to_sources.get(size.node._expr, ())
        names = (each.name() if callable(each.name) else each.name for each in sources)
        is_named = bool(environment.co_fields) and any(
            name in environment.source_name_to_debug_name for name in names
        )
        if is_named or symbols[axis] not in guarded:
            yield Condition(sympy.Eq(variable(symbols[axis]), in_variables(size.node.expr)))


def plan(path: Path) -> Plan:
    """With no eager to ask, a branch is a gap, and an operator's condition is judged by shapes."""
    program, decomposed = path.session.captured, path.program.exported_program
    assert program is not None and decomposed is not None
    example, environment = _example(program), programs.shape_environment(program)
    symbols = _own_symbols(program)
    with _upstream.required():
        is_saved = not environment.co_fields
        if is_saved:
            found = list(_from_code(program, example, symbols)) or list(_from_graph(program))
        else:
            found = list(_from_environment(environment))
        promised = list(_ties(program, symbols, found))
    found += tracing.recorded(path.session)
    space = Space(example, example.names(program), {}, program, found, symbols)
    conditions, ties = (space.conditions(each, symbols, space.start) for each in (found, promised))
    trials, leaves = Trials(None, decomposed, space, space.start), []
    region: list[Condition] = []
    for condition in conditions:
        points = search.beyond(condition, space.start, [*ties, *region], conditions)
        results = [trials.at(point) for point in points if space.fits_in_memory(point)]
        runs = [each for each in results if each.outcome is not Outcome.FAILS]
        is_wrong = any(each.outcome is Outcome.WRONG or each.false_sizes for each in runs)
        # With no line it may be a branch. A least size at which the program fails is a layer's.
        is_least = isinstance(condition.expression, sympy.Ge | sympy.Gt) and not runs
        may_be_branch = is_saved and not is_least
        if points and (condition.is_branch or may_be_branch or is_wrong):
            leaves.append(Leaf([*region, ~condition], _GAP))
            region.append(condition)
    return Plan(space, path, [Leaf(region, path), *leaves])
