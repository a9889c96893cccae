"""Follow each condition that matters to its other side, and capture the model there."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import torch

from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.capture import frames
from onnxscript_nanfix.capture.sizes import padding, paths, search, tracing
from onnxscript_nanfix.capture.sizes.conditions import Condition, Point, merged
from onnxscript_nanfix.capture.sizes.judging import Judge, Side
from onnxscript_nanfix.capture.sizes.paths import Gap, Leaf, Path, Plan, Translate
from onnxscript_nanfix.capture.sizes.space import Space
from onnxscript_nanfix.capture.sizes.tracing import Trace
from onnxscript_nanfix.capture.sizes.trials import Outcome, Trials, TrialsOfWays

# Each path costs an export, so a large model gets fewer.
MOST_PATHS, FEWER_PATHS = 16, 8
_CAPTURES_A_PATH = 4
# Beside one that pads everywhere. torch takes a minute over the remainders in each.
_PADDING_PATHS = 5
# Of the other ways that values take, in all the paths of a small model.
_WAYS_IN_ALL = 24


class Explorer:
    """Breadth first, and the model's own branches before all else."""

    def __init__(
        self, model: torch.nn.Module, space: Space, first: Path, translate: Translate
    ) -> None:
        self._model, self._space, self._translate = model, space, translate
        self._tracer = tracing.Tracer(model, space, first.session)
        self._trials: dict[Path, TrialsOfWays] = {}
        self._is_large = space.is_large
        self._sides: list[Side] = []
        self._leaves: list[Leaf] = []
        self._judge = Judge(space, self._trials)
        self._paths, self._captures, self._other_ways = 1, 0, 0
        self._first = first
        self._padding: padding.General | None = None

    @property
    def _most_captures(self) -> int:
        return _PADDING_PATHS + 1 if self._padding else _CAPTURES_A_PATH * MOST_PATHS

    def _urgency(self, side: Side) -> tuple[bool, ...]:
        """The limit is to take the paths that are least likely to be wanted."""
        condition, point = side.region[-1], side.points[0]
        kinds = condition.is_number, not condition.is_branch, 0 in point.values()
        if self._padding is None:
            return kinds
        # Larger images first, then those that no patch divides, and smaller ones last.
        is_smaller = any(2 * size <= self._space.start[name] for name, size in point.items())
        return (*kinds, is_smaller, padding.has_a_remainder(condition))

    def _enlist(self, path: Path, point: Point, fixed: Sequence[Condition] = ()) -> list[Condition]:
        """Returns its conditions."""
        found = [self._tracer.conditions([way.session], point, fixed) for way in path.ways]
        branches = [{each for each in conditions if each.is_branch} for conditions in found]
        are_alike = self._is_large and all(each <= branches[0] for each in branches)
        trials = [Trials(self._model, way.exported, self._space, point) for way in path.ways]
        self._trials[path] = TrialsOfWays(trials, is_one_enough=are_alike)
        self._other_ways += len(path.others)
        return merged(itertools.chain(*found))

    def _path(self, trace: Trace) -> Path | Gap:
        assert trace.ways is not None
        path = paths.translated(trace.ways.sessions[0], self._translate, self._first)
        if isinstance(path, Path):
            most = FEWER_PATHS if self._is_large else _WAYS_IN_ALL
            path.add_ways(trace.ways, self._translate, most - self._other_ways)
        return path

    def plan(self) -> Plan:
        start: Point = self._space.start
        conditions = self._enlist(self._first, start)
        broken = [each for each in conditions if not each.holds(start)]
        if broken and self._trials[self._first].at(start).outcome in (Outcome.WRONG, Outcome.FAILS):
            # torch assumed what isn't so even in the example, such as that no axis is empty.
            trace = self._tracer.at(start, fixing=broken)
            if trace.ways is not None:
                self._first, self._other_ways = Path(*self._translate(trace.ways.sessions[0])), 0
                self._first.add_ways(trace.ways, self._translate, FEWER_PATHS)
                conditions = self._enlist(self._first, start, trace.fixed)
        elif self._is_large and not self._first.others:
            conditions, start = self._pad_everywhere(conditions)
        self._follow(conditions, self._first, [], start)
        while self._sides:
            self._sides.remove(side := min(self._sides, key=self._urgency))
            if gap := self._enter(side):
                self._leaves.append(Leaf(side.region, gap))
        return Plan(self._space, self._first, self._leaves)

    def _pad_everywhere(self, conditions: list[Condition]) -> tuple[list[Condition], Point]:
        """Put the general path in place of the example's, if it is right on the example too."""
        start, captured = self._space.start, self._first.session.captured
        assert captured is not None

        def trials_of(program: torch.export.ExportedProgram, point: Point) -> Trials:
            return Trials(self._model, program, self._space, point)

        found = padding.general_path(self._tracer, self._space, captured, conditions, trials_of)
        if found is not None and isinstance(path := self._path(found.trace), Path):
            general = self._enlist(path, found.point)
            if self._trials[path].at(start).outcome in (Outcome.RIGHT, Outcome.PLAUSIBLE):
                self._first, self._padding = path, found
                return general, found.point
        return conditions, start

    def _follow(
        self,
        conditions: Sequence[Condition],
        path: Path,
        region: list[Condition],
        point: Point,
        *,
        is_rejected: bool = False,
    ) -> None:
        """Split a region by each condition beyond which the path doesn't hold."""
        lines = self._padding.lines if self._padding else ()
        for condition in conditions:
            if condition.source in lines and padding.has_a_remainder(condition):
                # The model does the same on both sides, so a trial tells, as for an operator.
                condition = dataclasses.replace(condition, is_branch=False)
            if is_rejected and not (condition.is_branch and condition.holds(point)):
                continue
            other = [*region, ~condition]
            points = search.beyond(condition, point, [*self._space.given, *region], conditions)
            if not points:
                continue
            side: Side | None = Side(other, points, path)
            if not is_rejected:
                side = self._judge.to_capture(Side(other, points, path), conditions)
            if side is not None:
                self._sides.append(side)
                region = [*region, condition]
        self._leaves.append(Leaf(region, None if is_rejected else path))

    def _enter(self, side: Side) -> Gap | None:
        points = [each for each in side.points if self._space.fits_in_memory(each)]
        if not points:
            return Gap("those sizes are too large to try")
        if side.region[-1].is_number:
            # Not all sizes can have a path, so those near the example's come first.
            start = self._space.start
            points.sort(key=lambda p: (0 in p.values(), sum(abs(p[n] - start[n]) for n in p)))
        trials, required = self._trials[side.before], [*self._space.given, *side.region]
        others = search.scattered(points[0], required, 2 if self._is_large else 20)
        point = next(filter(trials.eager_accepts, itertools.chain(points, others)), points[0])
        accepts = trials.eager_accepts(point)
        most = FEWER_PATHS if self._is_large or side.region[-1].is_number else MOST_PATHS
        most = _PADDING_PATHS if self._padding else most
        past_the_limit = Gap(f"the model has more than {most} paths")
        is_full = self._paths >= most
        has_no_room = is_full and accepts and not side.is_like_before
        if has_no_room or self._captures >= self._most_captures:
            return past_the_limit
        self._captures += 1

        if self._padding is not None and accepts:
            trace, point = self._padding.capture(self._tracer, required, point)
        else:
            trace = self._tracer.at(point)
        if unmet := self._contradictions(trace, side.region, point):
            if accepts is False:
                self._follow(trace.conditions, side.before, side.region, point, is_rejected=True)
                return None
            trace = self._tracer.at(point, fixing=unmet)
            if self._contradictions(trace, side.region, point):
                return Gap("torch.export can't capture the model there")
        if side.is_like_before and self._judge.can_trust_trials(side, trace):
            self._follow(trace.conditions, side.before, side.region, point)
            return None
        if trace.ways is None and accepts is not False and not unmet:
            # Such as `n > 1 and causal`, which hands on a symbol only where it is false.
            ones = [name for name, size in point.items() if size == 1]
            is_final = trace.error is not None and frames.is_refusal(trace.error)
            unmet = [] if is_final else [tracing.at_least(name, 2) for name in ones]
            trace = self._tracer.at(point, fixing=unmet) if unmet else trace
        if trace.ways is None:
            assert trace.error is not None
            if accepts or (accepts is None and not frames.is_refusal(trace.error)):
                return Gap(f"torch.export stops there ({first_line(root_cause(trace.error))})")
            asked = [each for each in trace.conditions if not (unmet and each in trace.fixed)]
            self._follow(asked, side.before, side.region, point, is_rejected=True)
            return None
        return past_the_limit if is_full else self._add(trace, side.region, point)

    def _contradictions(
        self, trace: Trace, region: list[Condition], point: Point
    ) -> list[Condition]:
        """The conditions of a capture that hold nowhere in the region that it was made for."""
        required = [*self._space.given, *region]
        unmet = (each for each in trace.conditions if not each.holds(point))
        return [each for each in unmet if not search.beyond(~each, point, required, ())]

    def _add(self, trace: Trace, region: list[Condition], point: Point) -> Gap | None:
        if isinstance(path := self._path(trace), Gap):
            return path
        self._paths += 1
        self._follow(self._enlist(path, point, trace.fixed), path, region, point)
        return None
