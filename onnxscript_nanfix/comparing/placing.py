"""Find the node at which a candidate departs from its reference.

A node's own error is what remains when the reference computes it from the candidate's values. An
error matters if the reference, going on from the candidate's values there, ends with wrong outputs.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import comparer, noise, pairing, subgraphs
from onnxscript_nanfix.comparing.comparer import Mismatch, Tolerance
from onnxscript_nanfix.comparing.pairing import Pairs
from onnxscript_nanfix.comparing.sides import SATURATING, Side
from onnxscript_nanfix.graphs.typing import MOVING, float_dtype, is_control_flow

_T = TypeVar("_T")
_POINTWISE = set("Add Sub Mul Div Neg Abs Sqrt Reciprocal Relu Clip Max Min Where".split())
_APPROXIMATED = {*SATURATING, "Tanh", "Erf", "Gelu", "Mish", "HardSwish"}
# How many nodes are tried alone, where the outputs differ only slightly.
_MOST_TRIED_ALONE = 8
_LONGEST_FUSION = 5


def first(items: Sequence[_T], holds: Callable[[Sequence[_T]], bool]) -> int:
    """The position of the first item such that a test holds of all up to it, or else the length."""
    return bisect.bisect_left(range(len(items)), True, key=lambda last: holds(items[: last + 1]))


def first_fused(
    names: Sequence[str], side: Side, is_right: Callable[[list[np.ndarray]], bool]
) -> str | None:
    """The value inside a faulty fusion: a runtime's optimizer leaves alone what is an output."""
    found = first(names, lambda exposed: is_right(side.outputs(exposed=exposed)))
    return names[found] if found < len(names) else None


def _computing(nodes: list[ir.Node]) -> list[ir.Node]:
    own = [node for node in nodes if noise.ADDED not in str(node.name)] or nodes
    return [node for node in own if node.op_type not in MOVING] or own


def _weights(node: ir.Node) -> Iterator[tuple[int, float]]:
    """A mark of each float weight, which outlasts a transposition."""
    for value in filter(float_dtype, node.inputs):
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:  # type: ignore[arg-type]
            yield tensor.size, float(f"{np.abs(tensor.numpy()).sum(dtype=np.float64):.3g}")


@dataclasses.dataclass(frozen=True)
class Fault:
    # The two forms of the graph that holds it, and their pairs.
    candidate: Side
    reference: Side
    pairs: Pairs
    # The first value that shows it.
    value: ir.Value
    # The value's own error. None if it only rounds, overflows or underflows.
    own: Mismatch | None
    # What it should have been, if it has one.
    right: np.ndarray | None = None
    is_fusion: bool = False
    # The nodes whose subgraphs it lies in, the outermost first.
    within: tuple[ir.Node, ...] = ()

    @functools.cached_property
    def nodes(self) -> list[ir.Node]:
        """Those that the error lies among. There are several where the graphs are built apart."""
        return _computing(pairing.segment(self.value, self.pairs))

    @functools.cached_property
    def other_nodes(self) -> list[ir.Node]:
        """The same in the reference."""
        if self.value.name not in self.pairs:
            return []
        value = self.reference.by_name[self.pairs[self.value.name]]
        return _computing(pairing.segment(value, set(self.pairs.values())))

    @functools.cached_property
    def node(self) -> ir.Node:
        if len(self.nodes) > _LONGEST_FUSION:
            return self.nodes[0]  # The fault is what has ended the pairs.
        known = {each for node in self.other_nodes for each in _weights(node)}
        strange = [node for node in self.nodes if not known.issuperset(_weights(node))]
        return strange[0] if len(strange) == 1 else self.nodes[-1]

    @property
    def counterpart(self) -> ir.Node | None:
        """The reference's node for it."""
        alike = [each for each in self.other_nodes if each.op_type == self.node.op_type]
        found = alike or self.other_nodes
        return found[0 if len(self.nodes) > _LONGEST_FUSION else -1] if found else None


@dataclasses.dataclass
class Search:
    candidate: Side
    reference: Side
    pairs: Pairs
    tolerance: Tolerance
    # How to pair the values of two subgraphs.
    pair: Callable[[Side, Side], Pairs]
    actual: list[np.ndarray]
    expected: list[np.ndarray]

    def __post_init__(self) -> None:
        self._distance = self._distance_of(self.actual)
        ours, theirs = self.candidate.trace, self.reference.trace
        self._names = [name for name in ours if self.pairs.get(name) in theirs]
        self._distances = {0: 0.0}

    def _distance_of(self, outputs: list[np.ndarray]) -> float:
        return comparer.distance_of_all(outputs, self.expected, self.tolerance)

    def _planted(self, count: int) -> dict[str, np.ndarray]:
        return {self.pairs[name]: self.candidate.trace[name] for name in self._names[:count]}

    def _distance_after(self, count: int) -> float:
        """That of the outputs, if the reference takes over after so many values."""
        if count not in self._distances:
            try:
                outputs = self.reference.outputs(self._planted(count))
                self._distances[count] = self._distance_of(outputs)
            except Exception:  # Such as an index out of range.
                self._distances[count] = math.inf
        return self._distances[count]

    @functools.cached_property
    def _replayed(self) -> dict[str, np.ndarray]:
        """What the reference makes of the candidate's operands, for each value."""
        planted = self._planted(len(self._names))
        try:
            return self.reference.values(planted, planted)
        except Exception:
            return {}  # After some fault, the values no longer fit together.

    def _own_error(self, name: str) -> Mismatch | None:
        if (expected := self._replayed.get(self.pairs[name])) is None:
            return None
        actual, node = self.candidate.trace[name], self.candidate.by_name[name].producer()
        assert node is not None
        if actual.shape != expected.shape:
            return comparer.compare(actual, expected, 0)
        if actual.itemsize == 1 and actual.dtype.kind in "iu":
            # Quantized numbers may be one step apart.
            return comparer.compare(actual.astype(np.float32), expected.astype(np.float32), 1)
        if comparer.is_float(actual) and actual.itemsize < expected.itemsize:
            # That a result doesn't fit its float is no error of the node.
            with np.errstate(over="ignore"):
                expected = expected.astype(actual.dtype)
        is_alone = all(v is None or v.name in self.pairs or not v.producer() for v in node.inputs)
        allowed = comparer.own_rounding(
            expected, sums=not (is_alone and node.op_type in _POINTWISE), rtol=self.tolerance.rtol
        )
        return comparer.compare(actual, expected, allowed)

    def _fault(self, name: str, *, is_fusion: bool = False) -> Fault:
        own = None if is_fusion or name not in self._names else self._own_error(name)
        value = self.candidate.by_name[name]
        right = self._replayed[self.pairs[name]] if own else None
        return Fault(self.candidate, self.reference, self.pairs, value, own, right, is_fusion)

    def _suspects(self) -> Iterator[int]:
        return (n for n, name in enumerate(self._names) if self._own_error(name))

    def _in_a_fusion(self) -> Fault | None:
        def is_right(outputs: list[np.ndarray]) -> bool:
            return self._distance_of(outputs) < min(self._distance / 4, 1)

        if not is_right(self.candidate.outputs(self.candidate.trace)):
            return None
        name = first_fused(list(self.candidate.trace), self.candidate, is_right)
        return self._fault(name, is_fusion=True) if name else None

    def _matters_alone(self, name: str) -> bool:
        actual, other = self.candidate.trace[name], self.pairs[name]
        replayed, usual = self._replayed[other], self.reference.trace[other]
        tolerance = self.tolerance
        if self.candidate.by_name[name].producer().op_type in _APPROXIMATED:  # type: ignore[union-attr]
            tolerance = tolerance.lenient
        if actual.shape == usual.shape and comparer.is_float(usual):
            with np.errstate(all="ignore"):
                error = actual.astype(usual.dtype) - replayed
                actual = np.where(np.isfinite(error), usual + error, actual)
        outputs = self.reference.outputs({other: actual})
        return bool(comparer.compare_all(outputs, self.expected, tolerance))

    def _of_a_slight_difference(self) -> Fault | None:
        """It is rounding, unless one node errs by more than the outputs may."""
        tolerance, tried = Tolerance(precision=self.tolerance.precision), 0
        for name in (self._names[position] for position in self._suspects()):
            actual, replayed = self.candidate.trace[name], self._replayed[self.pairs[name]]
            if comparer.distance(actual, replayed, tolerance) > 1:
                if self._matters_alone(name):
                    return self._fault(name)
                if (tried := tried + 1) == _MOST_TRIED_ALONE:
                    break
        return None

    def _of_a_clear_difference(self) -> Fault | None:
        is_special = math.isinf(self._distance)

        def spoils(position: int, bound: float) -> bool:
            found = self._distance_after(position + 1)
            return math.isinf(found) if is_special else found > bound

        suspects = list(self._suspects())
        found = first(suspects, lambda positions: spoils(positions[-1], 1))
        if found < len(suspects):
            position = suspects[found]
            # Unless rounding before it has done most of that.
            if not spoils(position - 1, max(1, self._distance_after(position + 1) / 2)):
                return self._fault(self._names[position])
        bound = max(1, self._distance / 2)
        position = first(range(len(self._names)), lambda positions: spoils(positions[-1], bound))
        if position < len(self._names):
            return self._fault(self._names[position])
        wrong = next(iter(comparer.compare_all(self.actual, self.expected, self.tolerance)))
        output = self.candidate.model.graph.outputs[wrong]
        return self._fault(str(output.name)) if output.producer() else None

    def _inside(self, fault: Fault) -> Fault:
        node, other = fault.node, fault.counterpart
        is_alike = other is not None and (other.op_type, len(other.inputs)) == (
            node.op_type,
            len(node.inputs),
        )
        if fault.is_fusion or not (other and is_alike and is_control_flow(node)):
            return fault
        tolerance = dataclasses.replace(self.tolerance, probabilities=frozenset(), precisions=())
        worst, planted = (0.0, None), self._planted(len(self._names))
        for sides in subgraphs.runs(self.candidate, self.reference, node, other, planted):
            actual, expected = (side.outputs() for side in sides)
            if len(actual) != len(expected):
                return fault
            if (distance := comparer.distance_of_all(actual, expected, tolerance)) > worst[0]:
                worst = distance, (sides, actual, expected)  # type: ignore[assignment]
            if distance > 1:
                break
        if worst[1] is None:
            return fault
        sides, actual, expected = worst[1]
        inner = Search(*sides, self.pair(*sides), tolerance, self.pair, actual, expected).fault()
        return dataclasses.replace(inner, within=(node, *inner.within)) if inner else fault

    def fault(self) -> Fault | None:
        """None if the outputs differ only by rounding, or no node computes them."""
        if self._distance <= 1:
            found = self._of_a_slight_difference()
        else:
            found = self._in_a_fusion() or self._of_a_clear_difference()
        # Some subgraphs run only in their place, and then the node itself is the answer.
        with contextlib.suppress(Exception):
            return found and self._inside(found)
        return found
