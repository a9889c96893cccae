"""Follow each condition to its other side, until every input has a capture or a refusal.

A side is dropped if it is proved empty, and shares a capture that is proved to serve it. The limits
here only choose between a further capture and a refusal.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.branching import tree
from onnxscript_nanfix.branching.operators import Examiner, Verdict
from onnxscript_nanfix.branching.proving import Proof, Prover
from onnxscript_nanfix.branching.solving import Solver
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.branching.tree import Leaf, Raise, Region, Tree
from onnxscript_nanfix.capture import capturing, failures, frames, state
from onnxscript_nanfix.capture.capturing import Capture, Choices, Stopped
from onnxscript_nanfix.capture.conditions import (
    Condition,
    Kind,
    Point,
    on_sizes,
    remainders_in,
    script_of,
    value_at,
)
from onnxscript_nanfix.capture.patching import quietly
from onnxscript_nanfix.capture.translating import Decomposed

# Each capture that stays costs an export, and each replay a run of the model's Python.
MOST_BRANCHES, _MOST_CAPTURES, _MOST_REPLAYS = 16, 48, 2000
_MOST_FAILURES, _MOST_ELEMENTS = 12, 2**28
# After so many, a line is taken for an assertion, and its other places get checks unseen.
_ENOUGH = 3
# torch's time goes by the terms in a capture's conditions. Past so many, small sizes get a check.
_MOST_TERMS = 10_000
TOO_MANY = f"the model has more than {MOST_BRANCHES} branches"
PLAIN_NUMBER = "Python reads it as a plain number"
_NO_CAPTURE = "torch.export can't capture the model there"


@dataclasses.dataclass(frozen=True)
class Exploration:
    tree: Tree
    space: Space
    # The capture that serves the example.
    first: Capture
    decomposed: Mapping[Capture, Decomposed]
    # The declared sizes of each capture that are false somewhere in its regions.
    false_sizes: Mapping[Capture, frozenset[str]]
    # The state that some branch changes and no program carries.
    uncarried: tuple[str, ...]
    # Sizes on the other side of each condition.
    witnesses: tuple[tuple[Condition, Point], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class _Side:
    """The other side of the last condition of its region."""

    region: Region
    # What to keep if that can be done, so that only one thing changes.
    wished: Sequence[Condition]
    point: Point | None = None
    # The lowest goes first, once all have a point.
    rank: tuple[int, ...] = ()


@dataclasses.dataclass
class _Known:
    """What has been found out about one capture."""

    prover: Prover | None
    # The conditions outside which it serves nothing.
    limits: list[Condition]
    measured: set[int]
    examiner: Examiner | None = None
    examined: set[Region] = dataclasses.field(default_factory=set)
    false_sizes: frozenset[str] = frozenset()
    # Its operators' conditions that were neither proved nor seen to fail.
    unproved: list[Condition] = dataclasses.field(default_factory=list)


def _remainders(conditions: Sequence[Condition]) -> list[Condition]:
    """A model that pads where a size needs it does the most where no size is round."""
    found = (each for c in conditions if c.is_of_python for each in remainders_in(c.expression))
    return [Condition(sympy.Ne(each, 0)) for each in sorted(set(found), key=str)]


def _by_factors(condition: Condition) -> list[Condition]:
    """That a tensor has elements is a condition on each axis, whose other sides are unalike."""
    expression = condition.expression
    if not (isinstance(expression, sympy.Ne | sympy.Gt) and expression.rhs == 0):
        return [condition]
    factors = sympy.Mul.make_args(expression.lhs)
    if not all(each.is_nonnegative for each in factors):
        return [condition]
    parts = (sympy.Ne(each, 0) for each in factors if each.free_symbols)
    return [dataclasses.replace(condition, expression=each) for each in parts]


def _may_broadcast(clash: Condition, region: Region, point: Point) -> bool:
    """Whether to look where one of two sizes that clash is 1. It is not worth it for all."""
    if not isinstance(clash.expression, sympy.Ne):
        return False
    are_axes = all(each.is_Symbol for each in clash.expression.args) and 0 not in point.values()
    return are_axes or clash in region or len(clash.names) == 1


def _broadcasts(clash: Condition, point: Point) -> list[Condition]:
    longer = (dataclasses.replace(clash, expression=sympy.Ne(n, 1)) for n in clash.expression.args)
    return [each for each in longer if each.names and each.holds(point)]


class Explorer:
    """Breadth first, and the model's own branches before its operators' conditions.

    Args:
        model: None if there is only the program.
        decompose: None if no file is to be made.
        writable: Gives conditions that a file can compute, and that imply one at a point.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        first: Capture,
        space: Space,
        choices: Choices,
        decompose: Callable[[Capture], Decomposed] | None = None,
        writable: Callable[[Condition, Point], list[Condition]] = lambda each, _: [each],
    ) -> None:
        self._model, self._first, self._space, self._choices = model, first, space, choices
        self._decompose, self._writable, self._solver = decompose, writable, Solver(space)
        self._ends: dict[Region, Leaf | Raise] = {}
        self._sides: list[_Side] = []
        # Those that only other weights lead to, unless some branch turns out to write to them.
        self._settled: list[_Side] = []
        self._known: dict[Capture, _Known] = {}
        self._decomposed: dict[Capture, Decomposed] = {}
        self._witnesses: list[tuple[Condition, Point]] = []
        self._discarded: set[Capture] = set()
        self._hopeless_lines: set[str | None] = set()
        # How often the model has raised its own error right behind each line's branch on values.
        self._assertions: collections.Counter[Any] = collections.Counter()
        self._written: set[str] = set()
        self._captures = self._replays = self._failures = self._terms = 0

    def explore(self) -> Exploration:
        with quietly():
            self._enlist(self._first)
            met = self._space.conditions(self._first.conditions, self._first.symbols)
            self._split((), met, Leaf(self._first), self._space.start)
            while self._sides or self._examine_one() or self._unsettle():
                while self._sides:
                    side = self._sides.pop(
                        self._sides.index(min(self._sides, key=lambda s: s.rank))
                    )
                    if end := self._enter(side):
                        self._ends[side.region] = end
        self._ends |= {side.region: Raise(is_of_weights=True) for side in self._settled}
        grown = tree.with_leaves(tree.grown(self._ends), self._with_checks)
        found = {each: self._known[each] for each in tree.captures(grown)}
        for known in self._known.values():
            self._witnesses += known.examiner.witnesses if known.examiner else ()
        return Exploration(
            grown,
            self._space,
            self._serving_the_example() or self._first,
            self._decomposed,
            {capture: known.false_sizes for capture, known in found.items()},
            tuple(dict.fromkeys(name for each in self._known for name in each.uncarried)),
            tuple(self._witnesses),
        )

    def _with_checks(self, leaf: Leaf) -> Tree:
        found: Tree = leaf
        for condition in self._known[leaf.capture].unproved:
            found = tree.branch(condition, found, Raise())
        return found

    def _serving_the_example(self) -> Capture | None:
        for region, end in self._ends.items():
            is_decided_alike = all(c in self._first.conditions for c in region if c.decision)
            if is_decided_alike and all(c.holds(self._space.start) for c in on_sizes(region)):
                return end.capture if isinstance(end, Leaf) else None
        return None

    def _regions(self, capture: Capture) -> list[Region]:
        return [region for region, end in self._ends.items() if end == Leaf(capture)]

    def _live(self) -> list[Capture]:
        found = (end.capture for end in self._ends.values() if isinstance(end, Leaf))
        return list(dict.fromkeys(found))

    def _candidates(self) -> list[Capture]:
        """Those in the tree first, and the latest of them first. Others need room."""
        live = self._live()[::-1]
        others = [each for each in self._known if each not in live and each not in self._discarded]
        return live + others if len(live) < MOST_BRANCHES else live

    def _enlist(self, capture: Capture) -> None:
        prover = None
        if self._model is not None and capture.trace is not None:
            prover = Prover(self._model, capture, self._space, self._solver)
        met = self._space.conditions(capture.conditions, capture.symbols)
        self._terms += sum(len(list(sympy.preorder_traversal(each.expression))) for each in met)
        limits = [each for each in met if each.kind is Kind.FIXED]
        measured = set(capture.trace.measured if capture.trace else ())
        self._known[capture] = _Known(prover, limits, measured)
        if any(each.decision for each in met) or capture is not self._first:
            self._written |= state.written(capture.program)

    def _open(
        self, region: Region, met: Sequence[Condition], point: Point
    ) -> tuple[Region, list[_Side]]:
        """What is left of a region where a run's conditions hold, and the sides beyond them."""
        wished, sides = [*_remainders(met), *on_sizes(met)], []
        own = (part for each in met if each.is_of_python for part in _by_factors(each))
        for condition in (each for given in own for each in self._writable(given, point)):
            other = (*region, ~condition)
            if condition not in region and not self._solver.is_empty(other, is_bounded=False):
                sides.append(_Side(other, wished))
                region = (*region, condition)
        return region, sides

    def _split(
        self, region: Region, met: Sequence[Condition], end: Leaf | Raise, point: Point
    ) -> None:
        region, sides = self._open(region, met, point)
        self._ends[region] = end
        self._sides += sides

    def _unsettle(self) -> bool:
        changing = [side for side in self._settled if not self._is_settled(side)]
        self._settled = [side for side in self._settled if side not in changing]
        self._sides += changing
        return bool(changing)

    def _is_settled(self, side: _Side) -> bool:
        decision = side.region[-1].decision
        return bool(
            decision and decision.weights is not None and not decision.weights & self._written
        )

    def _witness(self, side: _Side) -> tuple[Point | None, bool]:
        """Also whether it is within the bounds that the user gave."""
        for is_bounded in (True, False) if self._space.bounds else (True,):
            point = side.point or self._solver.witness(
                side.region, side.wished, is_bounded=is_bounded, is_nearest=True
            )
            if point is not None:
                return point, is_bounded
        return None, False

    def _enter(self, side: _Side) -> Raise | None:
        """None if it has been dealt with."""
        region, last = side.region, side.region[-1]
        if self._is_settled(side):
            self._settled.append(side)
            return None
        if last.decision and last.is_number:
            return Raise(PLAIN_NUMBER)
        point, is_bounded = self._witness(side)
        if point is None:
            return Raise()
        if is_bounded and not side.rank:
            self._sides.append(dataclasses.replace(side, point=point, rank=self._rank(side, point)))
            return None
        if is_bounded and last.decision is None:
            self._witnesses.append((last, point))
        for capture in self._candidates():
            if proof := self._prove(capture, region, point):
                self._split(
                    region, proof.conditions, Raise() if proof.raises else Leaf(capture), point
                )
                return None
        if not is_bounded:
            return Raise()
        return self._objection(region, point) or self._capture(region, point)

    def _is_small(self, point: Point) -> bool:
        return any(2 * size < self._space.start[name] for name, size in point.items())

    def _rank(self, side: _Side, point: Point) -> tuple[int, ...]:
        """Small sizes and round ones come last. A capture of others may serve them too."""
        remainders = {x for each in side.wished for x in remainders_in(each.expression)}
        return self._is_small(point), sum(not value_at(each, point) for each in remainders)

    def _prove(self, capture: Capture, region: Region, point: Point) -> Proof | None:
        known = self._known[capture]
        if known.prover is None or self._replays >= _MOST_REPLAYS:
            return None
        if not all(each.holds(point) for each in known.limits):
            return None
        self._replays += 1
        if (proof := known.prover.at(region, point)) is None:
            return None
        known.measured |= proof.measured
        limits = [dataclasses.replace(each, kind=Kind.FIXED) for each in known.limits]
        return dataclasses.replace(proof, conditions=[*proof.conditions, *limits])

    def _objection(self, region: Region, point: Point) -> Raise | None:
        """Why a capture is not worth a try."""
        last, space = region[-1], self._space
        if self._model is None:
            return Raise("an ExportedProgram has only the branch that it was captured on")
        if last.decision and self._assertions[last.source, last.decision.answer] >= _ENOUGH:
            return Raise()
        if last.is_number:
            numbers = [each for each in last.expression.args if each.free_symbols]
            if self._solver.count(region, numbers, MOST_BRANCHES - 1) >= MOST_BRANCHES:
                return Raise(PLAIN_NUMBER)
        is_spent = self._captures >= _MOST_CAPTURES or self._replays >= _MOST_REPLAYS
        is_spent = is_spent or self._failures >= _MOST_FAILURES
        if is_spent or len(self._live()) >= MOST_BRANCHES or last.source in self._hopeless_lines:
            return Raise(TOO_MANY)
        if self._terms > _MOST_TERMS and self._is_small(point):
            return Raise("captures of small sizes would take too long")
        if space.elements(point) > max(_MOST_ELEMENTS, 4 * space.elements(space.start)):
            return Raise("those sizes are too large to capture")
        return None

    def _capture(self, region: Region, point: Point) -> Raise | None:
        assert self._model is not None
        last, space = region[-1], self._space
        # torch can't follow an operator's rule for a size of 1, unless that is static.
        ones = {name for c in region if not c.is_of_python for name in c.names if point[name] == 1}
        choices = dataclasses.replace(
            self._choices,
            specs=space.variables,
            static=[axis for axis, name in space.variables.items() if name in ones],
            script=script_of(region),
            example=self._first,
        )
        self._captures += 1
        try:
            capture = capturing.capture(self._model, space.blank_call(point), choices)
        except Stopped as stop:
            self._stop(region, stop, point)
            return None
        self._enlist(capture)
        met = space.conditions(capture.conditions, capture.symbols)
        if not all(each.holds(point) for each in on_sizes(met) if each.is_of_python):
            self._discarded.add(capture)
            return Raise(_NO_CAPTURE)
        is_general = [self._supersede(each, capture) for each in self._live()]
        alike = [
            each.expression for each in met if each.source == last.source and each.is_of_python
        ]
        count = self._solver.count(region, alike, MOST_BRANCHES) if last.source else 1
        if 2 * count > MOST_BRANCHES and not any(is_general):
            # A line that branches in every layer makes more branches than a file can have.
            self._hopeless_lines.add(last.source)
            self._discarded.add(capture)
            return Raise(TOO_MANY)
        self._split(region, met, Leaf(capture), point)
        return None

    def _stop(self, region: Region, stop: Stopped, point: Point) -> None:
        """The other side of the last condition of an operator may be sound."""
        met = self._space.conditions(stop.conditions, stop.symbols)
        met = [each for each in met if each.decision or each.holds(point)]
        if met and not met[-1].is_of_python:
            last = dataclasses.replace(met.pop(), kind=Kind.FIXED)
            met.append(last)
            met += _broadcasts(last, point) if _may_broadcast(last, region, point) else []
        self._failures += stop.is_in_operator and 0 not in point.values()
        if met and met[-1] == region[-1] and met[-1].decision and frames.is_refusal(stop.error):
            self._assertions[met[-1].source, met[-1].decision.answer] += 1
        if failures.is_eagers(stop.error):
            is_certain = stop.is_in_operator and all(each.is_of_python for each in stop.conditions)
            end = Raise(is_checked=not (is_certain and 0 in point.values()))
        else:
            end = Raise(f"torch.export stops there ({first_line(root_cause(stop.error))})")
        self._split(region, met, end, point)

    def _supersede(self, old: Capture, new: Capture) -> bool:
        """Put a capture in the place of another, if it serves all the regions of that."""
        regions = self._regions(old)
        if not all(self._serves(new, _Side(each, ())) for each in regions) or self._unfit(new):
            return False
        self._ends |= dict.fromkeys(regions, Leaf(new))
        return True

    def _serves(self, capture: Capture, side: _Side) -> bool:
        point, _ = self._witness(side)
        proof = None if point is None else self._prove(capture, side.region, point)
        if point is None or proof is None or proof.raises:
            return False
        sides = self._open(side.region, proof.conditions, point)[1]
        return all(self._serves(capture, each) for each in sides)

    def _unfit(self, capture: Capture) -> Raise | None:
        """Decomposes it. For the example, the error is raised."""
        if self._decompose is not None and capture not in self._decomposed:
            try:
                self._decomposed[capture] = self._decompose(capture)
            except Exception as error:
                if capture is self._first:
                    raise
                return Raise(
                    f"the model can't be translated there ({first_line(root_cause(error))})"
                )
        return None

    def _examine_one(self) -> bool:
        """Settle the operators' conditions of one capture, in the regions that it has gained."""
        for capture in self._live():
            known, regions = self._known[capture], self._regions(capture)
            if known.examined.issuperset(regions):
                continue
            if end := self._unfit(capture):
                self._ends |= dict.fromkeys(regions, end)
                self._discarded.add(capture)
            elif self._space.variables:
                self._examine(capture, known)
            known.examined.update(self._regions(capture))
            return True
        return False

    def _examine(self, capture: Capture, known: _Known) -> None:
        if known.examiner is None:
            given = self._decomposed.get(capture), known.measured, self._space, self._solver
            known.examiner = Examiner(capture, *given)
        whole = self._ends | {side.region: Raise() for side in self._settled}
        regions = [region for region, end in tree.ends(tree.grown(whole)) if end == Leaf(capture)]
        kept, ties = list[Condition](), list[_Side]()
        for condition in known.examiner.conditions:
            finding = known.examiner.beyond(condition, regions, kept)
            known.false_sizes |= finding.false_sizes
            if finding.verdict is Verdict.HOLDS:
                continue
            condition = dataclasses.replace(condition, source=condition.source or finding.source)
            limits = self._writable(condition, self._space.point_of(capture.call))
            if finding.point is None:
                known.unproved += [each for each in limits if each not in known.unproved]
                continue
            for limit in limits:
                kept.append(limit)
                sides = self._cut(capture, limit, known.examiner.conditions, finding.point)
                is_tie = limit.kind is Kind.SHAPE and limit.expression.is_Equality
                (ties if is_tie else self._sides).extend(sides)
        known.limits += kept
        # Either of two axes may be broadcast, so each tie makes three branches of one. Sizes that
        # are computed broadcast by accident, as where a mask doesn't fit, which is worth no If.
        are_many = 3 ** len({side.region[-1] for side in ties}) > MOST_BRANCHES
        for side in ties:
            if are_many or not all(each.is_Symbol for each in side.region[-1].expression.args):
                self._ends[side.region] = Raise("an operator would broadcast one size to the other")
            else:
                self._sides.append(side)

    def _cut(
        self, capture: Capture, limit: Condition, wished: Sequence[Condition], point: Point
    ) -> list[_Side]:
        """Take from a capture's regions what lies beyond a condition. A point there is known."""
        sides = []
        for region in self._regions(capture):
            other = region if ~limit in region else (*region, ~limit)
            if self._solver.is_empty(other, is_bounded=False):
                continue
            del self._ends[region]
            if not self._solver.is_empty((*region, limit), is_bounded=False):
                self._ends[(*region, limit)] = Leaf(capture)
            if other is region and not limit.holds(self._space.point_of(capture.call)):
                # It was captured for this very side.
                self._ends[other] = Raise(_NO_CAPTURE)
            else:
                is_inside = all(
                    each.holds(point) for each in (*on_sizes(other), *self._space.bounds)
                )
                sides.append(_Side(other, wished, point if is_inside else None))
        return sides
