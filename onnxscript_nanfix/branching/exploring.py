"""Follow each condition to its other side, until every input has a capture or a refusal.

A side is dropped if it is proved empty, and shares a capture that is proved to serve it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from onnxscript_nanfix.branching import limits, sides, tree
from onnxscript_nanfix.branching.operators import Examiner, Verdict
from onnxscript_nanfix.branching.proving import Proof, Prover
from onnxscript_nanfix.branching.sides import Side
from onnxscript_nanfix.branching.solving import Solver
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.branching.tree import Leaf, Raise, Region, Tree
from onnxscript_nanfix.capture import capturing, state
from onnxscript_nanfix.capture.capturing import Capture, Choices, Stopped
from onnxscript_nanfix.capture.conditions import Condition, Kind, Point, on_sizes, script_of
from onnxscript_nanfix.capture.patching import quietly
from onnxscript_nanfix.capture.translating import Decomposed

_NO_CAPTURE = Raise("torch.export can't capture the model there")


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


class Explorer:
    """Breadth first, and the model's own branches before its operators' conditions.

    Args:
        model: None if there is only the program.
        decompose: None if no file is to be made.
        writable: Gives conditions that a file can compute, and that imply one at a point.
        progress: Is told of each long step, with the number and the region of its branch.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        first: Capture,
        space: Space,
        choices: Choices,
        decompose: Callable[[Capture], Decomposed] | None = None,
        writable: Callable[[Condition, Point], list[Condition]] = lambda each, _: [each],
        progress: Callable[[str, int, Region], None] = lambda *_: None,
    ) -> None:
        self._model, self._first, self._space, self._choices = model, first, space, choices
        self._decompose, self._writable, self._solver = decompose, writable, Solver(space)
        self._progress = progress
        self._ends: dict[Region, Leaf | Raise] = {}
        self._budget = limits.Budget(space, self._solver)
        self._sides: list[Side] = []
        # Those that only other weights lead to, unless some branch turns out to write to them.
        self._settled: list[Side] = []
        self._written: set[str] = set()
        self._known: dict[Capture, _Known] = {}
        self._decomposed: dict[Capture, Decomposed] = {}
        self._results: dict[Hashable, Any] = {}
        self._witnesses: list[tuple[Condition, Point]] = []

    def explore(self) -> Exploration:
        with quietly():
            self._split((), self._enlist(self._first), Leaf(self._first), self._space.start)
            while self._sides or self._examine_one() or self._unsettle():
                while self._sides:
                    self._sides.remove(side := min(self._sides, key=lambda each: each.rank))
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
        others = [each for each in self._known if each not in live]
        return live + others if len(live) < limits.MOST_BRANCHES else live

    def _enlist(self, capture: Capture) -> list[Condition]:
        """Gives its conditions."""
        prover = None
        if self._model is not None and capture.trace is not None:
            prover = Prover(self._model, capture, self._space, self._solver)
        met = self._space.conditions(capture.conditions, capture.symbols)
        fixed = [each for each in met if each.kind is Kind.FIXED]
        measured = set(capture.trace.measured if capture.trace else ())
        self._known[capture] = _Known(prover, fixed, measured)
        self._written |= state.written(capture.program)
        self._budget.note_capture(capture)
        return met

    def _discard(self, capture: Capture, end: Raise) -> Raise:
        self._known[capture].prover = None
        return end

    def _open(
        self, region: Region, met: Sequence[Condition], point: Point
    ) -> tuple[Region, list[Side]]:
        own = [self._writable(each, point) if each.is_of_python else [each] for each in met]
        return sides.split(region, [each for found in own for each in found], self._solver)

    def _split(
        self, region: Region, met: Sequence[Condition], end: Leaf | Raise, point: Point
    ) -> None:
        region, opened = self._open(region, met, point)
        self._ends[region] = end
        self._sides += opened

    def _unsettle(self) -> bool:
        changing = [side for side in self._settled if not self._is_settled(side)]
        self._settled = [side for side in self._settled if side not in changing]
        self._sides += changing
        return bool(changing)

    def _is_settled(self, side: Side) -> bool:
        decision = side.region[-1].decision
        if decision is None or decision.weights is None:
            return False
        return not decision.weights & self._written

    def _witness(self, side: Side) -> tuple[Point | None, bool]:
        """Also whether it is within the bounds that the user gave."""
        for is_bounded in (True, False) if self._space.bounds else (True,):
            point = side.point or self._solver.witness(
                side.region, side.wished, is_bounded=is_bounded, is_nearest=True
            )
            if point is not None:
                return point, is_bounded
        return None, False

    def _enter(self, side: Side) -> Raise | None:
        """None if it has been dealt with."""
        region, last = side.region, side.region[-1]
        if self._is_settled(side):
            self._settled.append(side)
            return None
        if last.decision and last.is_number:
            return limits.PLAIN_NUMBER
        point, is_bounded = self._witness(side)
        if point is None:
            return Raise()
        if is_bounded and not side.rank:
            self._sides.append(side.ranked(point, self._space))
            return None
        if is_bounded and last.decision is None:
            self._witnesses.append((last, point))
        for capture in self._candidates():
            if proof := self._prove(capture, region, point):
                end = Raise() if proof.raises else Leaf(capture)
                self._split(region, proof.conditions, end, point)
                return None
        if not is_bounded:
            return Raise()
        if self._model is None:
            return Raise("an ExportedProgram has only the branch that it was captured on")
        objection = self._budget.objection(region, point, len(self._live()))
        return objection or self._capture(self._model, region, point)

    def _prove(self, capture: Capture, region: Region, point: Point) -> Proof | None:
        known = self._known[capture]
        if known.prover is None or not all(each.holds(point) for each in known.limits):
            return None
        if not self._budget.take_a_replay() or (proof := known.prover.at(region, point)) is None:
            return None
        known.measured |= proof.measured
        fixed = [dataclasses.replace(each, kind=Kind.FIXED) for each in known.limits]
        return dataclasses.replace(proof, conditions=[*proof.conditions, *fixed])

    def _capture(self, model: torch.nn.Module, region: Region, point: Point) -> Raise | None:
        space = self._space
        # torch can't follow an operator's rule for a size of 1, unless that is static.
        ones = {name for c in region if not c.is_of_python for name in c.names if point[name] == 1}
        choices = dataclasses.replace(
            self._choices,
            specs=space.variables,
            static=[axis for axis, name in space.variables.items() if name in ones],
            script=script_of(region),
            example=self._first,
        )
        self._progress("Capturing", len(self._known) + 1, region)
        try:
            capture = capturing.capture(model, space.blank_call(point), choices)
        except Stopped as stop:
            self._budget.note_stop(region, point, stop)
            met = sides.until(stop, region, point, space)
            self._split(region, met, sides.after(stop, point), point)
            return None
        met = self._enlist(capture)
        if not all(each.holds(point) for each in on_sizes(met) if each.is_of_python):
            return self._discard(capture, _NO_CAPTURE)
        superseded = [each for each in self._live() if self._supersede(each, capture)]
        if not superseded and self._budget.gives_up_line(region, met):
            return self._discard(capture, limits.TOO_MANY)
        self._split(region, met, Leaf(capture), point)
        return None

    def _supersede(self, old: Capture, new: Capture) -> bool:
        """Put a capture in the place of another, if it serves all the regions of that."""
        regions = self._regions(old)
        if not all(self._serves(new, Side(each)) for each in regions) or self._unfit(new):
            return False
        self._ends |= dict.fromkeys(regions, Leaf(new))
        return True

    def _serves(self, capture: Capture, side: Side) -> bool:
        point, _ = self._witness(side)
        proof = None if point is None else self._prove(capture, side.region, point)
        if point is None or proof is None or proof.raises:
            return False
        opened = self._open(side.region, proof.conditions, point)[1]
        return all(self._serves(capture, each) for each in opened)

    def _unfit(self, capture: Capture) -> Raise | None:
        """Decomposes it. For the example, the error is raised."""
        if self._decompose is not None and capture not in self._decomposed:
            self._progress("Decomposing", list(self._known).index(capture) + 1, ())
            try:
                self._decomposed[capture] = self._decompose(capture)
            except Exception as error:
                if capture is self._first:
                    raise
                return self._discard(capture, tree.untranslatable(error))
        return None

    def _examine_one(self) -> bool:
        """Settle the operators' conditions of one capture, in the regions that it has gained."""
        for capture in self._live():
            known, regions = self._known[capture], self._regions(capture)
            if known.examined.issuperset(regions):
                continue
            if end := self._unfit(capture):
                self._ends |= dict.fromkeys(regions, end)
            elif self._space.variables:
                self._examine(capture, known)
            known.examined.update(self._regions(capture))
            return True
        return False

    def _examine(self, capture: Capture, known: _Known) -> None:
        if known.examiner is None:
            given = self._decomposed.get(capture), known.measured, self._space, self._solver
            known.examiner = Examiner(capture, *given, self._results)
        whole = self._ends | {side.region: Raise() for side in self._settled}
        regions = [region for region, end in tree.ends(tree.grown(whole)) if end == Leaf(capture)]
        broken: dict[Condition, Point] = {}
        for condition in known.examiner.conditions:
            finding = known.examiner.beyond(condition, regions, list(broken))
            known.false_sizes |= finding.false_sizes
            if finding.verdict is Verdict.HOLDS:
                continue
            condition = dataclasses.replace(condition, source=condition.source or finding.source)
            for each in self._writable(condition, self._space.point_of(capture.call)):
                if finding.point is not None:
                    broken[each] = finding.point
                elif each not in known.unproved:
                    known.unproved.append(each)
        known.limits += broken
        ties = list(filter(limits.is_tie, broken))
        for limit, point in broken.items():
            opened = self._cut(capture, limit, known.examiner.conditions, point)
            if limit in ties and not limits.is_worth_a_branch(limit, ties):
                self._ends |= {side.region: limits.BROADCAST for side in opened}
            else:
                self._sides += opened

    def _cut(
        self, capture: Capture, limit: Condition, wished: Sequence[Condition], point: Point
    ) -> list[Side]:
        """Take from a capture's regions what lies beyond a condition. A point there is known."""
        opened = []
        for region in self._regions(capture):
            other = region if ~limit in region else (*region, ~limit)
            if self._solver.is_empty(other, is_bounded=False):
                continue
            del self._ends[region]
            if not self._solver.is_empty((*region, limit), is_bounded=False):
                self._ends[(*region, limit)] = Leaf(capture)
            if other is region and not limit.holds(self._space.point_of(capture.call)):
                # It was captured for this very side.
                self._ends[other] = _NO_CAPTURE
            else:
                required = (*on_sizes(other), *self._space.bounds)
                is_inside = all(each.holds(point) for each in required)
                opened.append(Side(other, wished, point if is_inside else None))
        return opened
