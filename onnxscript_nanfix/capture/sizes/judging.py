"""Whether a condition matters: whether the path that assumed it is wrong beyond it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from onnxscript_nanfix.capture.sizes import likeness, search, tracing
from onnxscript_nanfix.capture.sizes.conditions import Condition, Point
from onnxscript_nanfix.capture.sizes.paths import Path
from onnxscript_nanfix.capture.sizes.space import EXTREME, FURTHER, ORDINARY, Space, Values
from onnxscript_nanfix.capture.sizes.trials import Outcome, Result, TrialsOfWays

_FEW_ELEMENTS = 16


@dataclasses.dataclass(frozen=True)
class Side:
    """The other side of the last condition of its region."""

    region: list[Condition]
    points: list[Point]
    # The path that it was reached from, and whether that has proved right on the points.
    before: Path
    is_like_before: bool = False


class Judge:
    def __init__(self, space: Space, trials: Mapping[Path, TrialsOfWays]) -> None:
        self._space, self._trials, self._is_large = space, trials, space.is_large
        self._lines_on_masks: set[str | None] = set()

    def to_capture(self, side: Side, conditions: Sequence[Condition]) -> Side | None:
        """None if the path before serves the side too. `conditions` are all of that path."""
        if side.region[-1].is_branch:
            return self._beyond_a_branch(side, conditions)
        return self._beyond_an_operator(side, conditions)

    def can_trust_trials(self, side: Side, trace: tracing.Trace) -> bool:
        """Whether the path before, which was right on the draws, is so on all values there."""
        if not any(map(self._space.elements, side.points)):
            return True
        if trace.ways is None:
            return False
        before, there = [way.session for way in side.before.ways], trace.ways.sessions
        return len(before) == len(there) and all(
            a.captured and b.captured and likeness.trials_can_tell(a.captured, b.captured)
            for a, b in zip(before, there, strict=True)
        )

    def _beyond_an_operator(self, side: Side, conditions: Sequence[Condition]) -> Side | None:
        """The model's Python takes the same way there, so a trial tells."""
        condition, trials = side.region[-1], self._trials[side.before]
        is_mask = self._is_about_a_mask(condition)
        false_sizes: set[str] = set()
        faulty = []
        # Empty axes have a condition of their own.
        for point in [each for each in side.points if 0 not in each.values()] or side.points:
            tried = self._affordable(point, side, conditions)
            result = trials.at(tried)
            if result.outcome is Outcome.FAILS:
                # The file fails by itself. That is enough where eager may well fail too, and in a
                # large model for a mask that doesn't fit or an empty axis.
                is_empty = self._is_large and 0 in point.values()
                is_faulty = trials.can_run(tried) and not is_mask and not is_empty
            elif result.outcome is Outcome.PLAUSIBLE:
                is_faulty = condition.is_number
            else:
                is_faulty = result.outcome is Outcome.WRONG
            if is_faulty or self._may_mislead(result, side):
                faulty.append(point)
            false_sizes |= result.false_sizes
        if faulty:
            return dataclasses.replace(side, points=faulty)
        side.before.false_sizes |= false_sizes
        return None

    def _is_about_a_mask(self, condition: Condition) -> bool:
        """Language models pad or cut a mask that doesn't fit, which is worth no path."""
        if self._is_large and self._space.ties_a_mask(condition):
            self._lines_on_masks.add(condition.source if condition.is_branch else None)
            return True
        # Where the other axes are static, only the mask's is left in the condition.
        return condition.is_branch and condition.source in self._lines_on_masks - {None}

    def _affordable(self, point: Point, side: Side, conditions: Sequence[Condition]) -> Point:
        """If the work is too much, a smaller point on the same side of every condition."""
        if self._trials[side.before].can_run(point):
            return point
        alike = [each if each.holds(point) else ~each for each in conditions]
        return search.shrunk(point, [*self._space.given, *side.region, *alike])

    @staticmethod
    def _may_mislead(result: Result, side: Side) -> bool:
        """After torch has taken two axes for one, a branch on either reads the same one."""
        *before, last = side.region
        tied = set(last.names) if len(last.names) > 1 else set()
        is_read = any(each.is_branch and tied.intersection(each.names) for each in before)
        return bool(result.false_sizes) and (is_read or result.outcome is not Outcome.RIGHT)

    def _beyond_a_branch(self, side: Side, conditions: Sequence[Condition]) -> Side | None:
        """Only a capture shows what lies there, unless that is just a size of 0 or 1."""
        condition = side.region[-1]
        if self._is_about_a_mask(condition):
            return self._beyond_an_operator(side, conditions)
        if not self._is_narrow(side):
            return side
        points = self._varied(side, conditions)
        may_fail_empty = self._is_large and any(0 not in each.values() for each in side.points)
        outcomes = set()
        for point, values in ((p, each) for p in points for each in self._draws(p)):
            result = self._trials[side.before].at(point, values)
            if result.outcome is Outcome.FAILS and may_fail_empty and 0 in point.values():
                continue
            if result.false_sizes or result.outcome not in (Outcome.RIGHT, Outcome.REJECTED):
                return side
            outcomes.add(result.outcome)
        # A small model is captured there all the same: it may branch again, or differ rarely.
        is_right = Outcome.RIGHT in outcomes
        return None if self._is_large else dataclasses.replace(side, is_like_before=is_right)

    def _draws(self, point: Point) -> Sequence[Values]:
        if self._is_large:
            return ORDINARY
        # Two ways may differ at the smallest point alone.
        is_small = 0 < self._space.elements(point) < _FEW_ELEMENTS
        return (*ORDINARY, *EXTREME, *(FURTHER if is_small else ()))

    def _is_narrow(self, side: Side) -> bool:
        """Whether the condition is broken only where a size is 0 or 1."""
        if side.region[-1].is_about_one:
            return True
        names, region = side.region[-1].names, [*self._space.given, *side.region[:-1]]
        longer = [tracing.at_least(name, 2) for name in names]
        is_small = all(min(point[name] for name in names) < 2 for point in side.points)
        return is_small and not search.beyond(~side.region[-1], side.points[0], region + longer, ())

    def _varied(self, side: Side, conditions: Sequence[Condition]) -> list[Point]:
        """The points, and the first with its other axes longer, and of length 1."""
        points = [self._affordable(each, side, conditions) for each in side.points]
        first, own = points[0], side.region[-1].names
        required = [*self._space.given, *side.region]
        others = [name for name in first if name not in own]
        longer = {**first, **{name: 2 * first[name] + 1 for name in others}}
        shortest = {**first, **dict.fromkeys(others, 1)}
        more = (search.mended(each, own, required, conditions) for each in (longer, shortest))
        return [*points, *(p for p in more if p and self._trials[side.before].can_run(p))]
