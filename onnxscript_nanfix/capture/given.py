"""The conditions of an `ExportedProgram` that comes without its model, and so has one branch."""

from __future__ import annotations

import contextlib
import dataclasses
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
from onnxscript_nanfix.capture import programs, ranks
from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.capturing import Capture
from onnxscript_nanfix.capture.conditions import (
    Condition,
    Kind,
    in_variables,
    of_an_operator,
    variable,
)
from onnxscript_nanfix.capture.inputs import Axis, Call

_TORCH = pathlib.Path(torch.__file__).parent
_OURS = pathlib.Path(programs.__file__).parent
# Such as L['batch'].ids[0], before a call of size().
_ARGUMENT = re.compile(r"\bL((?:\[[^]]*\]|\.\w+\b(?!\())+)")


def _at(expression: Any, location: Any) -> Condition:
    """torch notes the innermost frame outside its shape environment, and Dynamo the user's too."""
    frame, expression = location.framework_loc, in_variables(expression)
    if not isinstance(frame, traceback.FrameSummary):
        return of_an_operator(expression, None)
    if not any(map(pathlib.Path(frame.filename).is_relative_to, (_TORCH, _OURS))):
        return Condition(expression, f"{frame.filename}:{frame.lineno}", Kind.FIXED)
    path = pathlib.Path(frame.filename)
    is_branch = "_dynamo" in path.parts and path.name not in ("utils.py", "builder.py")
    line = re.search(r"# (.+:\d+) in ", location.maybe_user_loc or "")
    source = line[1] if line else None
    return (
        Condition(expression, source, Kind.FIXED)
        if is_branch
        else of_an_operator(expression, source)
    )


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
        condition = of_an_operator(in_variables(asserted.expr), None)
        may_be_branch = asserted.msg.startswith("evaluate_expr")
        yield dataclasses.replace(condition, kind=Kind.FIXED) if may_be_branch else condition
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


def _with_no_line(condition: Condition) -> Condition:
    """It may be a branch. A least size at which the program fails is a layer's."""
    is_least = isinstance(condition.expression, sympy.Ge | sympy.Gt)
    return Condition(condition.expression, None, Kind.ROUTE if is_least else Kind.FIXED)


def as_capture(program: ExportedProgram) -> tuple[Capture, list[Condition]]:
    """Also what the user has promised of its axes."""
    example, symbols = _example(program), _own_symbols(program)
    found: list[Condition] = []
    promised: list[Condition] = []
    if symbols:
        with _upstream.required():
            environment = programs.shape_environment(program)
            if environment.co_fields:
                found = list(_from_environment(environment))
            else:
                saved = list(_from_code(program, example, symbols)) or _from_graph(program)
                found = list(map(_with_no_line, saved))
            promised = list(_ties(program, symbols, found))
    conditions = (*found, *ranks.of_squeezes(program))
    return Capture(program, example, conditions, symbols, is_given=True), promised
