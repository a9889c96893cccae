"""Inputs on the other side of each condition that a capture of the model assumes."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.capture import eager, steps
from onnxscript_nanfix.capture.inputs import Axis, Call
from onnxscript_nanfix.capture.patching import Session
from onnxscript_nanfix.capture.sizes import caution, search, tracing, trials
from onnxscript_nanfix.capture.sizes.conditions import Condition, Point
from onnxscript_nanfix.capture.sizes.exploring import MOST_PATHS
from onnxscript_nanfix.capture.sizes.space import Space
from onnxscript_nanfix.comparing.report import shapes_text

# A path that has not been seen may take memory by the square of a length.
_LONGEST_AXIS = 20_000


class Sides:
    """It reads the model alone, and so serves for any export.

    Args:
        specs: For each dynamic axis of the ONNX model, its `Dim` or its name.
        labels: What a report calls each input.
    """

    def __init__(
        self, model: Any, example: Call, specs: Mapping[Axis, Any], labels: Sequence[str]
    ) -> None:
        self._labels = labels
        self.not_examined: list[str] = []
        self._conditions: list[Condition] = []
        if not specs or not isinstance(model, torch.nn.Module):
            return
        session, call = Session(True, [torch.ops.aten.squeeze.dims]), example.copy()
        try:
            with eager.preserving(model):
                shapes = call.hinted(model, specs, torch.export.Dim.DYNAMIC)
                steps.capture(model, call, shapes, session)
        except Exception as error:
            self.not_examined.append(
                f"Branches on sizes: torch.export can't capture the model ({first_line(error)})."
            )
            return
        assert session.captured is not None
        self._model, self._program = model, session.captured
        found = tracing.recorded(session)
        self._space = Space(call, call.names(model), specs, session.captured, found)
        self._tracer = tracing.Tracer(model, self._space, session)
        self._conditions = self._tracer.conditions([session], self._space.start)

    def broken(self, call: Call) -> Condition | None:
        """The first condition of the example's path that an input doesn't meet."""
        point = self._space.point_of(call) if self._conditions else {}
        return next((each for each in self._conditions if not each.holds(point)), None)

    def text(self, condition: Condition) -> str:
        return condition.text(self._space.labels)

    def calls(self) -> Iterator[Call]:
        """Beyond each branch the model is captured again, to find the conditions there."""
        if not self._conditions:
            return
        pending: collections.deque[tuple[Sequence[Condition], list[Condition], Point]]
        pending, captures = collections.deque([(self._conditions, [], self._space.start)]), 0
        while pending:
            conditions, region, start = pending.popleft()
            for condition in conditions:
                other = [*region, ~condition]
                points = search.beyond(condition, start, [*self._space.given, *region], conditions)
                small = [each for each in points if self._is_small(each)]
                accepted = list(filter(self._accepts, small))
                yield from (self._call(each) for each in accepted)
                if not (condition.is_branch and self._may_branch_again(condition, points)):
                    continue
                region = [*region, condition]
                if not small:
                    self._leave_out(other[-1], "those sizes are too large to run")
                elif captures >= MOST_PATHS:
                    self._leave_out(other[-1], f"only {MOST_PATHS} paths are followed")
                else:
                    point, captures = (accepted or small)[0], captures + 1
                    pending.append((self._tracer.at(point).conditions, other, point))

    def _accepts(self, point: Point) -> bool:
        call = self._space.call(point)
        with caution.for_program(self._program, call.leaves):
            return eager.accepts(self._model, call)

    def _is_small(self, point: Point) -> bool:
        space = self._space
        is_short = all(n <= max(_LONGEST_AXIS, 4 * space.start[name]) for name, n in point.items())
        sizes = [space.sizes(self._program, each) for each in (point, space.start)]
        work, usual = (trials.work(self._program, each) for each in sizes)
        return is_short and work <= max(10 * trials.MOST_WORK, 4 * usual)

    def _may_branch_again(self, condition: Condition, points: Sequence[Point]) -> bool:
        """A large model is not captured again for a size of 0 or 1, or a mask that doesn't fit."""
        if not self._space.is_large:
            return bool(points)
        is_wide = any(min(point[name] for name in condition.names) > 1 for point in points)
        return is_wide and not self._space.ties_a_mask(condition)

    def _call(self, point: Point) -> Call:
        call = self._space.call(point)
        pairs = zip(self._labels, call.leaves, self._space.example.leaves, strict=True)
        shapes = [
            (n, x.shape) for n, x, old in pairs if torch.is_tensor(x) and x.shape != old.shape
        ]
        label = shapes_text(shapes, "of shape ") or call.label
        return dataclasses.replace(call, label=label, kind="shapes", is_extreme=0 in point.values())

    def marked(self, call: Call) -> Call:
        """As extreme, if it has a mask that doesn't fit. Eager may be lenient about that."""
        point = self._space.point_of(call) if self._conditions else {}
        broken = (each for each in self._conditions if not each.holds(point))
        is_unfit = any(self._space.ties_a_mask(each) for each in broken)
        return dataclasses.replace(call, is_extreme=True) if is_unfit else call

    def _leave_out(self, condition: Condition, reason: str) -> None:
        place = condition.source or "an unknown line"
        self.not_examined.append(f"Sizes where {self.text(condition)}, at {place}: {reason}.")
