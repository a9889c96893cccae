"""What each node of an int8 model costs its outputs, and the fewest that must stay in floats."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from onnxscript_nanfix.comparing import comparer, searching
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.sides import as_array
from onnxscript_nanfix.diagnosing.switching import Point, Switchable
from onnxscript_nanfix.runtimes import Feeds

# The distance to get to. Quantizing anew rounds a little otherwise than the trial does.
_AIM = 0.9
# Points that together cost less than this are not told apart.
_NEGLIGIBLE = 0.1
_DEAREST = 1e6


@dataclasses.dataclass(frozen=True)
class Trial:
    feeds: Feeds
    expected: list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Advice:
    # By node, the dearest first.
    costs: dict[str, float]
    excluded: list[str]


class Search:
    def __init__(
        self,
        model: Switchable,
        trials: Sequence[Trial],
        tolerance: Tolerance,
        progress: Callable[[str], None],
    ) -> None:
        self._model, self._trials = model, trials
        self._tolerance, self._progress = tolerance, progress
        distances = [self._distance(model.points, each) for each in trials]
        # The position of the input that quantization spoils most, and how much.
        self.worst, self.distance = int(np.argmax(distances)), max(distances)
        self._order = [trials[n] for n in np.argsort(distances)[::-1]]

    def _distance(self, active: Collection[Point], trial: Trial) -> float:
        outputs = list(map(as_array, self._model.run(trial.feeds, set(active))))
        return min(comparer.distance_of_all(outputs, trial.expected, self._tolerance), _DEAREST)

    def _restores(self, excluded: Collection[str], aim: float) -> bool:
        self._progress(f"trying without {len(excluded)} of the nodes")
        active = self._model.active(set(excluded))
        return all(self._distance(active, trial) <= aim for trial in self._order)

    def _costs(self, points: Sequence[Point], floor: float) -> dict[Point, float]:
        """The square of how far each point alone takes the outputs, since errors add as squares."""
        self._progress(f"weighing {points[0].node}")
        cost = max(self._distance(points, self._order[0]) ** 2 - floor**2, 0)
        if len(points) == 1 or cost < _NEGLIGIBLE**2:
            return dict.fromkeys(points, cost / len(points))
        middle = len(points) // 2
        return self._costs(points[:middle], floor) | self._costs(points[middle:], floor)

    def _by_gain(self, costs: dict[Point, float]) -> list[str]:
        """All nodes, in steps that each take away the most cost for a node."""
        order: dict[str, None] = {}
        while active := self._model.active(order):
            steps: dict[frozenset[str], None] = {}
            for point in active:
                owners = point.owners | ({point.node} if point.follows in active else set())
                steps[owners.difference(order)] = None
            gains = collections.Counter[frozenset[str]]()
            for step in steps:
                left = set(self._model.active({*order, *step}))
                gains[step] = sum(costs[p] for p in active if p not in left) / len(step)  # type: ignore[assignment]
            order |= dict.fromkeys(sorted(gains.most_common(1)[0][0]))
        return list(order)

    def advice(self) -> Advice | None:
        """None if the outputs are wrong even with nothing quantized."""
        floor = max(self._distance((), trial) for trial in self._trials)
        if floor > 1 or not self._model.points:
            return None
        aim = max(_AIM, floor)
        costs = self._costs(self._model.points, self._distance((), self._order[0]))
        order = self._by_gain(costs)
        excluded = order[: searching.first(order, lambda nodes: self._restores(nodes, aim)) + 1]
        for name in reversed(excluded[:-1]):
            rest = [each for each in excluded if each != name]
            excluded = rest if self._restores(rest, aim) else excluded
        by_node: dict[str, float] = collections.defaultdict(float)
        for point, cost in costs.items():
            by_node[point.node] += cost
        ranked = sorted(by_node.items(), key=lambda item: -item[1])
        return Advice({name: math.sqrt(cost) for name, cost in ranked}, excluded)
