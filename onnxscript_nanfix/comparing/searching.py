"""The search for the nodes that made an error in the outputs, against eager or against a file.

A node's own error is how its result differs from the reference's on the same operands. The node is
guilty if the reference, going on from that result, ends with wrong outputs.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from onnxscript_nanfix.comparing.comparer import Tolerance, compare_all, distance_of_all
from onnxscript_nanfix.comparing.sides import Side

_T = TypeVar("_T")
# How the reference names one of its values.
_Place = TypeVar("_Place")
Outputs = list[np.ndarray]


def first(items: Sequence[_T], holds: Callable[[Sequence[_T]], bool]) -> int:
    """The position of the first item such that a test holds of all up to it, or else the length."""
    return bisect.bisect_left(range(len(items)), True, key=lambda last: holds(items[: last + 1]))


def first_fused(
    names: Sequence[str], side: Side, is_right: Callable[[Outputs], bool]
) -> str | None:
    """The value inside a faulty fusion: a runtime's optimizer leaves alone what is an output."""
    found = first(names, lambda exposed: is_right(side.outputs(exposed=exposed)))
    return names[found] if found < len(names) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Error(Generic[_Place]):
    """The own error of one node, or of one line in every layer."""

    # The reference's values as the error leaves them.
    values: Mapping[_Place, np.ndarray]
    # That of the gravest mismatch.
    kind: str
    # Whether runtimes approximate the node's function to an absolute error.
    is_approximated: bool


@dataclasses.dataclass
class Search(Generic[_Place]):
    # Runs the reference with these values in place of its own.
    outputs_with: Callable[[Mapping[_Place, np.ndarray]], Outputs]
    expected: Outputs
    tolerance: Tolerance
    # Whether other rounding moves the reference's outputs as far.
    is_rounding: Callable[[Outputs], bool] = lambda _: False

    def _outputs(self, values: Mapping[_Place, np.ndarray]) -> Outputs | None:
        try:
            return self.outputs_with(values)
        except Exception:  # Such as an index out of range. Each runtime has exceptions of its own.
            return None

    def _spoil(self, errors: Sequence[Error[_Place]]) -> bool:
        outputs = self._outputs({place: x for each in errors for place, x in each.values.items()})
        if outputs is None:
            return True
        is_lenient = any(each.is_approximated and each.kind == "value" for each in errors)
        tolerance = self.tolerance.lenient if is_lenient else self.tolerance
        if not compare_all(outputs, self.expected, tolerance):
            return False
        return all(each.kind == "special" for each in errors) or not self.is_rounding(outputs)

    def guilty_alone(self, errors: Iterable[Error[_Place]]) -> Iterator[Error[_Place]]:
        return (each for each in errors if self._spoil([each]))

    def guilty_together(self, errors: Sequence[Error[_Place]]) -> list[Error[_Place]]:
        """Those that it takes, of errors that do no harm alone, as when two nodes drop one NaN."""
        needed: list[Error[_Place]] = []
        if len(errors) < 2 or not self._spoil(errors):
            return needed
        while errors and not (needed and self._spoil(needed)):
            last = first(errors[:-1], lambda some: self._spoil([*some, *needed]))
            needed.insert(0, errors[last])
            errors = errors[:last]
        return needed

    def onset(
        self, trace: Mapping[_Place, np.ndarray], suspects: Collection[_Place], distance: float
    ) -> _Place | None:
        """Where the outputs are lost, if the reference takes over from the candidate's `trace`.

        That is the first suspect that loses them, or else where half of their `distance` is made.
        """
        places = list(trace)

        @functools.cache
        def distance_after(count: int) -> float:
            if count == 0:
                return 0.0
            outputs = self._outputs({place: trace[place] for place in places[:count]})
            if outputs is None:
                return math.inf
            return distance_of_all(outputs, self.expected, self.tolerance)

        def spoils(position: int, bound: float) -> bool:
            found = distance_after(position + 1)
            return math.isinf(found) if math.isinf(distance) else found > bound

        positions = [n for n, place in enumerate(places) if place in suspects]
        if (found := first(positions, lambda some: spoils(some[-1], 1))) < len(positions):
            position = positions[found]
            # Unless rounding before it has done most of that.
            if not spoils(position - 1, max(1, distance_after(position + 1) / 2)):
                return places[position]
        bound = max(1, distance / 2)
        position = first(range(len(places)), lambda some: spoils(some[-1], bound))
        return places[position] if position < len(places) else None
