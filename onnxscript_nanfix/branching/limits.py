"""When a further capture is not worth its time. A limit only chooses a check in place of an If."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from onnxscript_nanfix.branching.solving import Solver
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.branching.tree import Raise, Region
from onnxscript_nanfix.capture import frames
from onnxscript_nanfix.capture.capturing import Capture, Stopped
from onnxscript_nanfix.capture.conditions import Condition, Kind, Point

# Each capture that stays costs an export, and each replay a run of the model's Python.
MOST_BRANCHES, _MOST_CAPTURES, _MOST_FAILURES, _MOST_REPLAYS = 16, 48, 12, 2000
_MOST_ELEMENTS = 2**28
# A line that has raised so often is an assertion, whose other places get their checks unseen.
_MOST_RAISED = 3
# Past so many nodes in all captures, sizes below a quarter of the example's get a check.
_MOST_NODES = 12_000

TOO_MANY = Raise(f"the model has more than {MOST_BRANCHES} branches")
PLAIN_NUMBER = Raise("Python reads it as a plain number")
BROADCAST = Raise("an operator would broadcast one size to the other")


def is_tie(condition: Condition) -> bool:
    return condition.kind is Kind.SHAPE and bool(condition.expression.is_Equality)


def is_worth_a_branch(tie: Condition, ties: Sequence[Condition]) -> bool:
    """Either of two axes may be broadcast, so each tie makes three branches of one.

    Sizes that are computed broadcast by accident, as where a mask doesn't fit its tokens.
    """
    return 3 ** len(ties) <= MOST_BRANCHES and all(x.is_Symbol for x in tie.expression.args)


class Budget:
    """Of one exploration."""

    def __init__(self, space: Space, solver: Solver) -> None:
        self._space, self._solver = space, solver
        self._captures = self._failures = self._replays = self._nodes = 0
        self._hopeless_lines: set[str | None] = set()
        self._raised: collections.Counter[Any] = collections.Counter()

    def take_a_replay(self) -> bool:
        self._replays += 1
        return self._replays <= _MOST_REPLAYS

    def note_capture(self, capture: Capture) -> None:
        self._captures += 1
        self._nodes += len(capture.program.graph.nodes)

    def note_stop(self, region: Region, point: Point, stop: Stopped) -> None:
        last = region[-1]
        self._captures += 1
        self._failures += stop.is_in_operator and 0 not in point.values()
        if last.decision and stop.conditions[-1:] == (last,) and frames.is_refusal(stop.error):
            self._raised[last.source, last.decision.answer] += 1

    def objection(self, region: Region, point: Point, branches: int) -> Raise | None:
        """To capturing the other side of a region's last condition, beside so many branches."""
        last, space = region[-1], self._space
        if last.decision and self._raised[last.source, last.decision.answer] >= _MOST_RAISED:
            return Raise()
        if last.is_number:
            numbers = [each for each in last.expression.args if each.free_symbols]
            if self._solver.count(region, numbers, MOST_BRANCHES) >= MOST_BRANCHES:
                return PLAIN_NUMBER
        if (
            branches >= MOST_BRANCHES
            or last.source in self._hopeless_lines
            or self._captures >= _MOST_CAPTURES
            or self._failures >= _MOST_FAILURES
            or self._replays >= _MOST_REPLAYS
        ):
            return TOO_MANY
        if self._nodes > _MOST_NODES and space.halvings(point) > 1:
            return Raise("captures of small sizes would take too long")
        if space.elements(point) > max(_MOST_ELEMENTS, 4 * space.elements(space.start)):
            return Raise("those sizes are too large to capture")
        return None

    def gives_up_line(self, region: Region, met: Sequence[Condition]) -> bool:
        """Whether a capture there shows that the line branches in too many layers to finish."""
        line = region[-1].source
        alike = [each for each in met if each.source == line and each.is_of_python]
        # Axis by axis, since two may share their branches, as in `if h % 2 or w % 2`.
        groups = collections.defaultdict(list)
        for each in alike:
            groups[each.names if each.decision is None else None].append(each.expression)
        counts = (self._solver.count(region, each, MOST_BRANCHES) for each in groups.values())
        if line and 2 * max(counts, default=0) > MOST_BRANCHES:
            self._hopeless_lines.add(line)
        return line in self._hopeless_lines
