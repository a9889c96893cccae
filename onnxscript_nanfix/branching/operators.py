"""Whether a capture holds beyond a condition of one of its operators.

An operator is the same function at every size, so only shapes can go wrong: torch has worked them
out under that condition. An operator's rule for them changes where a size is 0, 1, or less or more
than another. So each step is made again, without data, on sizes of each of these kinds.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import sympy
import torch

from onnxscript_nanfix.branching.solving import Solver
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.branching.tree import Region
from onnxscript_nanfix.capture import pieces, state, steps
from onnxscript_nanfix.capture.capturing import Capture
from onnxscript_nanfix.capture.conditions import (
    Condition,
    Kind,
    Point,
    names_in,
    on_sizes,
    variable,
)
from onnxscript_nanfix.capture.eager import storage
from onnxscript_nanfix.capture.steps import Layout, Step
from onnxscript_nanfix.capture.translating import Decomposed

# By its operand's strides, each of these gives a view or a copy, which a write tells apart.
_MAY_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")
_BOUNDS = (sympy.LessThan, sympy.StrictLessThan, sympy.GreaterThan, sympy.StrictGreaterThan)


class Verdict(enum.Enum):
    HOLDS = enum.auto()
    # Eager raises.
    REJECTED = enum.auto()
    BREAKS = enum.auto()
    # No input was found there, nor the proof that there is none.
    UNKNOWN = enum.auto()


@dataclasses.dataclass(frozen=True)
class Finding:
    verdict: Verdict
    source: str | None = None
    # Declared sizes that are false there, as after a broadcast, though nothing reads them.
    false_sizes: frozenset[str] = frozenset()
    point: Point | None = None


def _key(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, *map(_key, leaf.shape)
    if isinstance(leaf, steps.SYMBOLS):
        return steps.expression_of(leaf)
    return (type(leaf), leaf) if isinstance(leaf, Hashable) else id(leaf)


def _is_symbolic(step: Step) -> bool:
    leaves = steps.tokens((step.args, step.kwargs))
    sizes = (size for x in leaves for size in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return any(isinstance(size, steps.SYMBOLS) for size in sizes)


class _Steps:
    """Those of one program.

    Args:
        measured: The ids of the tensors whose sizes Python has read. None if that is not known.
        written: The storages that the program writes to.
        home: The sizes of the capture.
        results: Of the calls that have been made. Other captures make most of them too.
    """

    def __init__(
        self,
        found: Sequence[Step],
        measured: Collection[int] | None,
        written: Collection[int],
        home: Point,
        results: dict[Hashable, Any],
    ) -> None:
        self._measured, self._home = measured, home
        self._all = [each for each in found if _is_symbolic(each) and not self._has_any_rank(each)]
        self._aliasing = {
            step
            for step in self._all
            if steps.name_of(step.function).partition(".")[0] in _MAY_COPY
            and any(storage(x) in written for x in steps.tensors((step.args, step.result)))
        }
        # Layers repeat, and while all shapes are as declared, one of each kind tells.
        kinds: dict[Hashable, Step] = {}
        for step in self._all:
            leaves = steps.tokens((step.args, step.kwargs, pieces.held(step.result)))
            own = step if step in self._aliasing else step.function
            kinds.setdefault((own, *map(_key, leaves)), step)
        self._distinct = list(kinds.values())
        self._bench, self._results = steps.Bench(), results

    def _has_any_rank(self, step: Step) -> bool:
        """`squeeze()` drops what is 1 when the file runs. It has a condition if that matters."""
        is_squeeze = steps.name_of(step.function).partition(".")[0] == "squeeze"
        is_measured = id(step.result) in (self._measured or ())
        return is_squeeze and len(step.args) == 1 and not step.kwargs and not is_measured

    def at(self, sizes: Point) -> Finding:
        first = self._follow(self._distinct, sizes)
        return self._follow(self._all, sizes) if first.false_sizes else first

    def _follow(self, found: Sequence[Step], sizes: Point) -> Finding:
        true: dict[int, Layout] = {}
        false: set[Any] = set()
        touched = set()
        for step in found:
            given = steps.tensors((step.args, step.kwargs))
            declared = steps.tensors(pieces.held(step.result))
            is_affected = any(id(x) in true for x in given)
            try:
                expected = [Layout.of(x, sizes) for x in declared]
                actual, is_view = self._made(step, sizes, true)
                if actual is None and self._made(step, self._home, {})[0] is None:
                    # It needs more than shapes, so its error is not eager's.
                    raise steps.Undecidable
            except steps.Undecidable:
                if is_affected:
                    return Finding(Verdict.BREAKS, step.source)
                continue
            if actual is None:
                return Finding(Verdict.REJECTED, step.source, frozenset(map(str, false)))
            if len(actual) != len(expected) and not isinstance(step.result, pieces.Pieces):
                return Finding(Verdict.BREAKS, step.source)
            if step in self._aliasing and is_view != (storage(given[0]) == storage(declared[0])):
                return Finding(Verdict.BREAKS, step.source)
            for x, stated, layout in zip(declared, expected, actual, strict=False):
                if stated.shape != layout.shape:
                    if (wrong := self._false_sizes(x, stated, layout)) is None:
                        return Finding(Verdict.BREAKS, step.source)
                    true[id(x)], false, is_affected = layout, false | wrong, True
            if is_affected and step.origin is not None:
                touched.add(step.origin)
        # A decomposition that reads a false size gets it from an input that has it.
        names = {name for each in false for name in names_in(each)}
        for step in (each for each in self._all if each.origin in touched):
            numbers = (
                x for x in steps.tokens((step.args, step.kwargs)) if isinstance(x, steps.SYMBOLS)
            )
            if any(names & names_in(each.node.expr) for each in numbers):
                return Finding(Verdict.BREAKS, step.source)
        return Finding(Verdict.HOLDS, None, frozenset(map(str, false)))

    def _false_sizes(self, x: torch.Tensor, stated: Layout, true: Layout) -> set[Any] | None:
        """None if Python or a translation may have relied on one."""
        if self._measured is None or id(x) in self._measured or x.ndim != len(true.shape):
            return None
        wrong = [n for n, a, b in zip(x.shape, stated.shape, true.shape, strict=True) if a != b]
        if any(isinstance(size, int) or size.node.expr.is_number for size in wrong):
            return None
        return {size.node.expr for size in wrong}  # type: ignore[attr-defined]

    def _made(self, step: Step, sizes: Point, true: dict[int, Layout]) -> Any:
        """The layouts of a step's results, or None if it raises, and whether it gives a view."""

        def concrete(leaf: Any) -> Any:
            layout = true.get(id(leaf)) or steps.concrete(leaf, sizes)
            if not (isinstance(leaf, torch.Tensor) and step in self._aliasing):
                return layout
            strides = tuple(steps.at_sizes(each, sizes) for each in leaf.stride())
            return dataclasses.replace(layout, strides=strides)

        call = steps.mapped((step.args, step.kwargs), concrete)
        if (key := (step.function, *map(_key, steps.tokens(call)))) not in self._results:
            try:
                result, given = self._bench.call(step.function, *call)
            except steps.Undecidable:
                raise
            except Exception:
                self._results[key] = None, False
            else:
                made = steps.tensors(result)
                is_view = step in self._aliasing and storage(given[0]) == storage(made[0])
                self._results[key] = [Layout.of(x, {}) for x in made], is_view
        return self._results[key]


def _kinds_of_sizes(condition: Condition) -> Iterator[list[Condition]]:
    """Further conditions, one list for each kind."""
    yield []
    for relation in sorted(condition.expression.atoms(sympy.core.relational.Relational), key=str):
        a, b = relation.args
        for side in (each for each in (a, b) if each.free_symbols):
            yield from ([Condition(sympy.Eq(side, size))] for size in (0, 1))
        longer = [Condition(each > 1) for each in (a, b) if each.free_symbols]
        yield from ([*longer, Condition(order)] for order in (a < b, a > b))


def _implied_routes(met: Sequence[Condition], point: Point, solver: Solver) -> Iterator[Condition]:
    """An equality is a route also where it is put as two bounds, as in `n >= 8` and `n <= 8`."""
    told = [each for each in on_sizes(met) if each.kind not in (Kind.BRANCH, Kind.LAYOUT)]
    told += [Condition(variable(name) > 1) for name, size in point.items() if size > 1]
    for each in met:
        bound = each.expression
        if each.kind is Kind.SHAPE and isinstance(bound, _BOUNDS):
            is_strict = isinstance(bound, sympy.StrictLessThan | sympy.StrictGreaterThan)
            tight = Condition(
                sympy.Eq(bound.lts + int(is_strict), bound.gts), each.source, Kind.ROUTE
            )
            if tight.holds(point) and solver.is_empty([*told, ~tight], is_bounded=False):
                yield tight


class Examiner:
    """Of one capture, and of its decomposition if there is one.

    Args:
        measured: The ids of the tensors whose sizes Python has read, in any run.
    """

    def __init__(
        self,
        capture: Capture,
        decomposed: Decomposed | None,
        measured: Collection[int],
        space: Space,
        solver: Solver,
        results: dict[Hashable, Any],
    ) -> None:
        self._symbols, self._space, self._solver = capture.symbols, space, solver
        home = space.sizes(capture.symbols, space.point_of(capture.call))
        follow = functools.partial(_Steps, home=home, results=results)
        if capture.trace is not None:
            self._captured = follow(capture.trace.steps, measured, capture.trace.written)
        else:
            written = state.written_storages(capture.program)
            self._captured = follow(steps.of_program(capture.program), None, written)
        self._decomposed = decomposed and follow(steps.of_program(decomposed.program), (), ())
        met = [*capture.conditions, *(decomposed.conditions if decomposed else ())]
        met = space.conditions(met, self._symbols)
        found = list(_implied_routes(met, space.point_of(capture.call), solver))
        found += [each for each in met if not each.is_of_python]
        # torch takes every dynamic size for one above 1, and notes no condition.
        for name in space.start:
            found += [Condition(sympy.Ne(variable(name), 1)), Condition(variable(name) >= 1)]
        # Of those that are equal, the one that torch has relied on most.
        kinds = (Kind.LAYOUT, Kind.SHAPE, Kind.ROUTE)
        strongest = {each: each for kind in kinds for each in found if each.kind is kind}
        self.conditions = [strongest[each] for each in dict.fromkeys(found)]
        self.witnesses: list[tuple[Condition, Point]] = []

    def beyond(
        self, condition: Condition, regions: Sequence[Region], kept: Sequence[Condition]
    ) -> Finding:
        """In those parts of some regions where the `kept` conditions hold."""
        required, solver = [*kept, ~condition], self._solver
        if solver.is_empty(required, regions, is_bounded=False):
            return Finding(Verdict.HOLDS)
        wished = [*self._space.bounds, *(each for each in self.conditions if each != condition)]
        points: list[Point] = []
        false_sizes: set[str] = set()
        for kind in _kinds_of_sizes(condition):
            if any(all(each.holds(point) for each in kind) for point in points):
                continue
            if kind and not points:
                break
            if (
                point := solver.witness([*required, *kind], wished, regions, is_bounded=False)
            ) is None:
                continue
            points.append(point)
            if all(each.holds(point) for each in self._space.bounds):
                self.witnesses.append((condition, point))
            finding = self._at(condition, self._space.sizes(self._symbols, point))
            if finding.verdict is Verdict.BREAKS:
                return dataclasses.replace(finding, point=point)
            false_sizes |= finding.false_sizes
        return Finding(Verdict.HOLDS if points else Verdict.UNKNOWN, None, frozenset(false_sizes))

    def _at(self, condition: Condition, sizes: Point) -> Finding:
        captured = self._captured.at(sizes)
        if captured.verdict is not Verdict.HOLDS:
            return dataclasses.replace(captured, false_sizes=frozenset())
        if condition.kind is Kind.ROUTE:
            return Finding(Verdict.BREAKS)
        found = self._decomposed.at(sizes) if self._decomposed else captured
        return found if found.verdict is Verdict.HOLDS else Finding(Verdict.BREAKS, found.source)
