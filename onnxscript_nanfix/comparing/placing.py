"""Put two ONNX graphs to the search for a guilty node, and follow it into subgraphs.

A node's own error is what remains when the reference computes it from the candidate's values.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import comparer, noise, pairing, subgraphs
from onnxscript_nanfix.comparing.comparer import Mismatch, Tolerance
from onnxscript_nanfix.comparing.pairing import Pairs
from onnxscript_nanfix.comparing.searching import Error, Search, first_fused
from onnxscript_nanfix.comparing.sides import SATURATING, Side
from onnxscript_nanfix.graphs.typing import MOVING, float_dtype, is_control_flow

_POINTWISE = set("Add Sub Mul Div Neg Abs Sqrt Reciprocal Relu Clip Max Min Where".split())
_APPROXIMATED = {*SATURATING, "Tanh", "Erf", "Gelu", "Mish", "HardSwish"}
# How many nodes are tried alone, where the outputs differ only slightly.
_MOST_TRIED_ALONE = 8
_LONGEST_FUSION = 5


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
class Comparison:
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
        self._trace = {name: x for name, x in ours.items() if self.pairs.get(name) in theirs}
        self._search = Search(self._outputs_with, self.expected, self.tolerance)

    def _distance_of(self, outputs: list[np.ndarray]) -> float:
        return comparer.distance_of_all(outputs, self.expected, self.tolerance)

    def _paired(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {self.pairs[name]: value for name, value in values.items()}

    def _outputs_with(self, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return self.reference.outputs(self._paired(values))

    @functools.cached_property
    def _replayed(self) -> dict[str, np.ndarray]:
        """What the reference makes of the candidate's operands, for each value."""
        planted = self._paired(self._trace)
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
        own = None if is_fusion or name not in self._trace else self._own_error(name)
        value = self.candidate.by_name[name]
        right = self._replayed[self.pairs[name]] if own else None
        return Fault(self.candidate, self.reference, self.pairs, value, own, right, is_fusion)

    def _in_a_fusion(self) -> Fault | None:
        def is_right(outputs: list[np.ndarray]) -> bool:
            return self._distance_of(outputs) < min(self._distance / 4, 1)

        if not is_right(self.candidate.outputs(self.candidate.trace)):
            return None
        name = first_fused(list(self.candidate.trace), self.candidate, is_right)
        return self._fault(name, is_fusion=True) if name else None

    def _gross_errors(self) -> Iterator[Error[str]]:
        """Of the nodes that err by more than the outputs may."""
        tolerance = Tolerance(precision=self.tolerance.precision)
        for name, actual in self._trace.items():
            if not (own := self._own_error(name)):
                continue
            other, node = self.pairs[name], self.candidate.by_name[name].producer()
            replayed, usual = self._replayed[other], self.reference.trace[other]
            if comparer.distance(actual, replayed, tolerance) <= 1:
                continue
            if actual.shape == usual.shape and comparer.is_float(usual):
                # Without what the value has inherited.
                with np.errstate(all="ignore"):
                    error = actual.astype(usual.dtype) - replayed
                    actual = np.where(np.isfinite(error), usual + error, actual)
            assert node is not None
            yield Error({name: actual}, own.kind, node.op_type in _APPROXIMATED)

    def _of_a_slight_difference(self) -> Fault | None:
        """It is rounding, unless one node is guilty."""
        errors = itertools.islice(self._gross_errors(), _MOST_TRIED_ALONE)
        guilty = next(self._search.guilty_alone(errors), None)
        return self._fault(*guilty.values) if guilty else None

    def _of_a_clear_difference(self) -> Fault | None:
        suspects = set(filter(self._own_error, self._trace))
        if (name := self._search.onset(self._trace, suspects, self._distance)) is not None:
            return self._fault(name)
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
        worst, planted = (0.0, None), self._paired(self._trace)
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
        inner = Comparison(
            *sides, self.pair(*sides), tolerance, self.pair, actual, expected
        ).fault()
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
