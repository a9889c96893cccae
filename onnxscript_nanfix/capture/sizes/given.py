"""The conditions of an `ExportedProgram` that comes without its model, and so has one path."""

from __future__ import annotations

import contextlib
import math
import pathlib
import traceback
import types
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram, _unlift
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import programs
from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.inputs import Call, signature_of
from onnxscript_nanfix.capture.sizes import search, tracing
from onnxscript_nanfix.capture.sizes.conditions import Condition, in_variables, variable
from onnxscript_nanfix.capture.sizes.paths import Gap, Leaf, Path, Plan
from onnxscript_nanfix.capture.sizes.space import Space
from onnxscript_nanfix.capture.sizes.trials import Outcome, Trials

_TORCH = pathlib.Path(torch.__file__).parent
_SHAPE_ENVIRONMENT = (_TORCH / "fx" / "experimental", _TORCH / "__init__.py")
_GAP = Gap("an ExportedProgram has only the path that it was captured on")


def _at_frames(expression: Any, frames: Sequence[traceback.FrameSummary]) -> Condition:
    """The innermost frame is the last."""
    paths = [pathlib.Path(each.filename) for each in frames]
    own = [each for each in paths if not any(map(each.is_relative_to, _SHAPE_ENVIRONMENT))]
    is_branch = not own or not own[-1].is_relative_to(_TORCH) or "variables" in own[-1].parts
    source = _upstream.source_line("".join(traceback.format_list(list(frames))))
    is_placed = source and not pathlib.Path(source).is_relative_to(_TORCH)
    return Condition(in_variables(expression), source if is_placed else None, is_branch)


def _at_location(expression: Any, location: Any) -> Condition:
    frame = location.framework_loc
    return _at_frames(expression, [frame] if isinstance(frame, traceback.FrameSummary) else [])


def _bounds(symbol: sympy.Symbol, ends: Any) -> dict[str, Any]:
    """torch's own program takes a size of 0 or 1 whatever its lower bound of 2 says."""
    size, found = variable(symbol.name), {}
    if ends.lower > 2 or ends.lower == ends.upper:
        found["lower"] = size >= int(ends.lower)
    if ends.upper < 2**62:
        found["upper"] = size <= int(ends.upper)
    return found


def _from_environment(environment: Any) -> Iterator[Condition]:
    """A program that has not been saved still knows where each condition arose."""
    for guard in environment.guards:
        yield _at_location(guard.expr, guard.sloc)
    for asserted in environment.deferred_runtime_asserts.get(None, ()):
        yield _at_frames(asserted.expr, asserted.stack.summary())
    if environment.prefer_deferred_runtime_asserts_over_guards:
        for symbol, ends in environment.var_to_range.items():
            if locations := environment.var_to_range_sloc.get(symbol):
                for end, bound in _bounds(symbol, ends).items():
                    yield _at_location(bound, getattr(locations, end))


def _from_code(program: ExportedProgram, example: Call) -> Iterator[Condition]:
    """A saved one has its guards as Python, over the arguments `L`."""
    environment, symbols, names = ShapeEnv(), programs.axis_symbols(program), {}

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
    paths = _unlift._get_input_paths((example.args, example.kwargs), signature_of(program))
    extremes = {"max": torch.sym_max, "min": torch.sym_min}
    scope = {**SYMPY_INTERP, **extremes, "math": math, "torch": torch, "leaves": leaves}
    for code in program._guards_code:
        for position, path in enumerate(paths):
            for name in (f"L{pytree.keystr(path)}", f"L['flat_args'][{position}]"):
                code = code.replace(name, f"leaves[{position}]")
        # One that speaks of strides, or joins comparisons, comes from an operator's own checks.
        with contextlib.suppress(AttributeError, NameError, RuntimeError):
            yield Condition(eval(code, scope).node.expr.xreplace(names))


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


def _ties(program: ExportedProgram, found: Sequence[Condition]) -> Iterator[Condition]:
    """Axes that follow from others though no guard says so, which is the work of a `Dim`."""
    guarded = {name for each in found if each.expression.is_Equality for name in each.names}
    for axis, name in programs.axis_symbols(program).items():
        if name not in guarded:
            tied = programs.dynamic_sizes(program)[axis].node.expr
            yield Condition(sympy.Eq(variable(name), in_variables(tied)))


def plan(path: Path) -> Plan:
    """With no eager to ask, a branch is a gap, and an operator's condition is judged by shapes."""
    program, decomposed = path.session.captured, path.program.exported_program
    assert program is not None and decomposed is not None
    example, environment = _example(program), programs.shape_environment(program)
    is_live = environment.tracked_fakes is not None or bool(environment.guards)
    with _upstream.required():
        if is_live:
            found = list(_from_environment(environment))
        else:
            found = list(_from_code(program, example)) or list(_from_graph(program))
    found += tracing.recorded(path.session)
    space = Space(example, example.names(program), {}, program, found)
    conditions = space.conditions(found, space.symbols, space.start)
    ties = space.conditions(_ties(program, found), space.symbols, space.start)
    trials, region, leaves = Trials(None, decomposed, space, space.start), [], []
    for condition in conditions:
        points = search.beyond(condition, space.start, [*ties, *region], conditions)
        results = [trials.at(point) for point in points if space.fits_in_memory(point)]
        runs = [each for each in results if each.outcome is not Outcome.FAILS]
        is_wrong = any(each.outcome is Outcome.WRONG or each.false_sizes for each in runs)
        # Without a line it may be a branch, which matters unless the program fails by itself.
        may_be_branch = not is_live and (runs or len(results) < len(points))
        if points and (condition.is_branch or may_be_branch or is_wrong):
            leaves.append(Leaf([*region, ~condition], _GAP))
            region.append(condition)
    return Plan(space, path, [Leaf(region, path), *leaves])
