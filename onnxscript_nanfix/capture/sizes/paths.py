"""Follow each condition that matters to its other side, and capture the model there."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.capture import programs, steps
from onnxscript_nanfix.capture.patching import Session
from onnxscript_nanfix.capture.sizes import search, tracing
from onnxscript_nanfix.capture.sizes.conditions import Condition, Point
from onnxscript_nanfix.capture.sizes.space import EXTREME, FURTHER, ORDINARY, Space, Values
from onnxscript_nanfix.capture.sizes.tracing import Trace
from onnxscript_nanfix.capture.sizes.trials import Outcome, Result, Trials

# Each path costs an export, so a large model gets fewer.
MOST_PATHS, FEWER_PATHS = 16, 8
_CAPTURES_A_PATH, _FEW_ELEMENTS = 4, 16


def _is_large(program: torch.export.ExportedProgram) -> bool:
    """From about one layer of a Transformer up, where a second capture shows in the time."""
    return len(programs.operators(program)) + 4 * len(program.graph_signature.parameters) > 100


@dataclasses.dataclass(eq=False)
class Path:
    """One way through the model, translated."""

    program: torch.onnx.ONNXProgram
    session: Session
    # Declared sizes that are false somewhere on this path, though its values are right there.
    false_sizes: set[str] = dataclasses.field(default_factory=set)

    @property
    def signature(self) -> tuple[Any, ...]:
        """What two paths must have in common to be one file."""
        model, exported = self.program.model, self.program.exported_program
        outputs = [(v.type, None if v.shape is None else len(v.shape)) for v in model.graph.outputs]
        assert exported is not None
        return len(model.graph.inputs), outputs, exported.call_spec.out_spec


@dataclasses.dataclass(frozen=True)
class Gap:
    """Sizes that eager may take and that the file must refuse."""

    reason: str


@dataclasses.dataclass(frozen=True)
class Leaf:
    """The regions of all leaves are the ways through one tree of decisions."""

    region: Sequence[Condition]
    # None where eager raises.
    outcome: Path | Gap | None

    @property
    def source(self) -> str:
        """The line of the last decision that has one."""
        return next((c.source for c in reversed(self.region) if c.source), "an unknown line")


@dataclasses.dataclass(frozen=True)
class Plan:
    # None without a dynamic axis.
    space: Space | None
    # The example's own path.
    first: Path
    leaves: Sequence[Leaf]

    @property
    def paths(self) -> list[Path]:
        found = (leaf.outcome for leaf in self.leaves if isinstance(leaf.outcome, Path))
        return list(dict.fromkeys([self.first, *found]))

    @property
    def gaps(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if isinstance(leaf.outcome, Gap)]


@dataclasses.dataclass(frozen=True)
class _Side:
    """The other side of the last condition of its region."""

    region: list[Condition]
    points: list[Point]
    # The path that it was reached from, and whether that has proved right on the points.
    before: Path
    is_like_before: bool = False


class Explorer:
    """Breadth first, so that the limit takes the farthest paths.

    Args:
        translate: Translates a program that a session has captured.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        space: Space,
        first: tuple[torch.onnx.ONNXProgram, Session],
        translate: Callable[[Session], tuple[torch.onnx.ONNXProgram, Session]],
    ) -> None:
        self._model, self._space, self._translate = model, space, translate
        self._tracer = tracing.Tracer(model, space, first[1])
        self._trials: dict[Path, Trials] = {}
        self._first = self._path(*first, space.start)
        assert first[1].captured is not None
        self._is_large = _is_large(first[1].captured)
        self._sides: collections.deque[_Side] = collections.deque()
        self._leaves: list[Leaf] = []
        self._paths, self._captures = 1, 0

    def _path(self, program: torch.onnx.ONNXProgram, session: Session, point: Point) -> Path:
        assert program.exported_program is not None
        trials = Trials(self._model, program.exported_program, self._space, point)
        path = Path(program, session)
        self._trials[path] = trials
        return path

    def plan(self) -> Plan:
        start = self._space.start
        conditions = self._tracer.conditions(self._first.session, start)
        broken = [each for each in conditions if not each.holds(start)]
        if broken and self._trials[self._first].at(start).outcome in (Outcome.WRONG, Outcome.FAILS):
            # torch assumed what isn't so even in the example, such as that no axis is empty.
            trace = self._tracer.at(start, fixing=broken)
            if trace.session is not None:
                self._first = self._path(*self._translate(trace.session), start)
                conditions = self._tracer.conditions(self._first.session, start, trace.fixed)
        self._follow(conditions, self._first, [], start)
        while self._sides:
            side = self._sides.popleft()
            if gap := self._enter(side):
                self._leaves.append(Leaf(side.region, gap))
        return Plan(self._space, self._first, self._leaves)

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
        for condition in conditions:
            if is_rejected and not (condition.is_branch and condition.holds(point)):
                continue
            other = [*region, ~condition]
            points = search.beyond(condition, point, [*self._space.given, *region], conditions)
            if not points:
                continue
            if is_rejected:
                side: _Side | None = _Side(other, points, path)
            elif condition.is_branch:
                side = self._beyond_a_branch(_Side(other, points, path), conditions)
            else:
                side = self._beyond_an_operator(_Side(other, points, path))
            if side is not None:
                self._sides.append(side)
                region = [*region, condition]
        self._leaves.append(Leaf(region, None if is_rejected else path))

    def _beyond_an_operator(self, side: _Side) -> _Side | None:
        """The model's Python takes the same way there, so a trial tells."""
        condition, trials = side.region[-1], self._trials[side.before]
        is_mask = self._is_large and self._space.ties_a_mask(condition)
        false_sizes: set[str] = set()
        faulty = []
        # Empty axes have a condition of their own.
        for point in [each for each in side.points if 0 not in each.values()] or side.points:
            result = trials.at(point)
            if result.outcome is Outcome.FAILS:
                # The file fails by itself. That is enough where eager may well fail too, and
                # for a mask that doesn't fit or an empty axis.
                is_faulty = trials.can_run(point) and not is_mask and 0 not in point.values()
            elif result.outcome is Outcome.PLAUSIBLE:
                is_faulty = condition.is_number or condition.is_branch
            else:
                is_faulty = result.outcome is Outcome.WRONG
            if is_faulty or self._may_mislead(result, side):
                faulty.append(point)
            false_sizes |= result.false_sizes
        if faulty:
            return dataclasses.replace(side, points=faulty)
        side.before.false_sizes |= false_sizes
        return None

    @staticmethod
    def _may_mislead(result: Result, side: _Side) -> bool:
        """After torch has taken two axes for one, a branch on either reads the same one."""
        *before, last = side.region
        tied = set(last.names) if len(last.names) > 1 else set()
        is_read = any(each.is_branch and tied.intersection(each.names) for each in before)
        return bool(result.false_sizes) and (is_read or result.outcome is not Outcome.RIGHT)

    def _beyond_a_branch(self, side: _Side, conditions: Sequence[Condition]) -> _Side | None:
        """Only a capture shows what lies there, unless that is just a size of 0 or 1."""
        condition = side.region[-1]
        if self._is_large and self._space.ties_a_mask(condition):
            return self._beyond_an_operator(side)
        if not self._is_narrow(side):
            return side
        points = self._varied(side, conditions)
        draws: Sequence[Values] = ORDINARY if self._is_large else (*ORDINARY, *EXTREME)
        if not self._is_large and 0 < max(map(self._space.elements, points)) < _FEW_ELEMENTS:
            draws = (*draws, *FURTHER)
        has_filled = any(0 not in each.values() for each in side.points)
        outcomes = set()
        for point, values in itertools.product(points, draws):
            result = self._trials[side.before].at(point, values)
            if result.outcome is Outcome.FAILS and has_filled and 0 in point.values():
                continue
            if result.false_sizes or result.outcome not in (Outcome.RIGHT, Outcome.REJECTED):
                return side
            outcomes.add(result.outcome)
        # A small model is captured there all the same, to see whether it branches again.
        is_right = Outcome.RIGHT in outcomes
        return None if self._is_large else dataclasses.replace(side, is_like_before=is_right)

    def _is_narrow(self, side: _Side) -> bool:
        """Whether the condition is broken only where a size is 0 or 1."""
        if side.region[-1].is_about_one:
            return True
        names, region = side.region[-1].names, [*self._space.given, *side.region[:-1]]
        longer = [tracing.at_least(name, 2) for name in names]
        is_small = all(min(point[name] for name in names) < 2 for point in side.points)
        return is_small and not search.beyond(~side.region[-1], side.points[0], region + longer, ())

    def _varied(self, side: _Side, conditions: Sequence[Condition]) -> list[Point]:
        """The points, and the first with its other axes longer, and of length 1."""
        first, own = side.points[0], side.region[-1].names
        required = [*self._space.given, *side.region]
        others = [name for name in first if name not in own]
        longer = {**first, **{name: 2 * first[name] + 1 for name in others}}
        shortest = {**first, **dict.fromkeys(others, 1)}
        more = (search.mended(each, own, required, conditions) for each in (longer, shortest))
        return [*side.points, *(p for p in more if p and self._trials[side.before].can_run(p))]

    def _enter(self, side: _Side) -> Gap | None:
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
        past_the_limit = Gap(f"the model has more than {most} paths")
        is_full = self._paths >= most and not side.is_like_before
        if (is_full and accepts) or self._captures >= _CAPTURES_A_PATH * MOST_PATHS:
            return past_the_limit
        self._captures += 1

        trace = self._tracer.at(point)
        if unmet := self._contradictions(trace, side.region, point):
            if accepts is False:
                self._follow(trace.conditions, side.before, side.region, point, is_rejected=True)
                return None
            trace = self._tracer.at(point, fixing=unmet)
            if self._contradictions(trace, side.region, point):
                return Gap("torch.export can't capture the model there")
        if side.is_like_before:
            self._follow(trace.conditions, side.before, side.region, point)
            return None
        if trace.session is None and accepts is not False and not unmet:
            # Such as `n > 1 and causal`, which hands on a symbol only where it is false.
            unmet = [c for c in side.region[-1:] if min(point[name] for name in c.names) == 1]
            trace = self._tracer.at(point, fixing=unmet) if unmet else trace
        if trace.session is None:
            assert trace.error is not None
            if accepts or (accepts is None and not tracing.is_refusal(trace.error)):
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
        assert trace.session is not None
        try:
            path = self._path(*self._translate(trace.session), point)
        except (steps.Untranslatable, torch.onnx.OnnxExporterError) as error:
            return Gap(f"the model can't be translated there ({first_line(root_cause(error))})")
        if path.signature != self._first.signature:
            return Gap("the outputs there have another rank, dtype or number")
        self._paths += 1
        self._follow(self._tracer.conditions(path.session, point, trace.fixed), path, region, point)
        return None
