"""Which value of one graph is which of another: by name, by contents, or by structure."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import comparer, parts
from onnxscript_nanfix.comparing.comparer import Tolerance, is_float
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.formulas.marking import is_inside_a_guard
from onnxscript_nanfix.graphs.typing import reads

# By the name of a candidate's value, that of the reference's.
Pairs = dict[str, str]
_SAMPLES = 16


def by_name(candidate: ir.Model, reference: ir.Model) -> Pairs:
    """For two forms of one graph, in which a name means the same."""
    theirs = {*parts.tensors_of(reference), *(value.name for value in reference.graph.inputs)}
    ours = (*(str(value.name) for value in candidate.graph.inputs), *parts.tensors_of(candidate))
    return {name: name for name in ours if name in theirs}


def _form(array: np.ndarray) -> tuple[object, ...]:
    return array.shape, is_float(array), array.dtype == bool


def _sample(array: np.ndarray) -> np.ndarray:
    # The golden ratio spreads them over every axis.
    positions = (np.arange(_SAMPLES) * 0.618034 % 1 * array.size).astype(np.int64)
    return np.nan_to_num(array.flat[positions].astype(np.float64), posinf=1e30, neginf=-1e30)


def _computed(node: ir.Node) -> list[ir.Value]:
    return [each for each in reads(node) if ir.convenience.get_const_tensor(each) is None]


class _Pairing:
    def __init__(
        self, candidate: Side, reference: Side, inputs: Pairs, tolerance: Tolerance
    ) -> None:
        self._candidate, self._reference, self._tolerance = candidate, reference, tolerance
        self._ours = candidate.trace
        # A value inside a guard agrees with an unguarded node's only until the guard is needed.
        self._theirs = {
            name: array
            for name, array in reference.trace.items()
            if name in self._ours or not is_inside_a_guard(name)
        }
        self.pairs: Pairs = dict(inputs)
        self._agreeing: set[str] = set()
        self._holders: dict[str, str] = {}
        forms = collections.defaultdict(list)
        for name, array in self._theirs.items():
            if array.size and array.dtype != object:
                forms[_form(array)].append(name)
        self._samples = {
            form: (names, np.array([_sample(self._theirs[name]) for name in names]))
            for form, names in forms.items()
        }

    def _agrees(self, name: str, other: str) -> bool:
        return self._distance(name, other) <= 1

    def _distance(self, name: str, other: str) -> float:
        return comparer.distance(self._ours[name], self._theirs[other], self._tolerance)

    def _take(self, name: str, other: str) -> None:
        """A value that only came near to the reference's makes way for a nearer one."""
        earlier = self._holders.get(other)
        if earlier and self._distance(earlier, other) > self._distance(name, other):
            self.pairs.pop(earlier, None)
            self._agreeing.discard(earlier)
        self._agreeing.add(name)
        self.pairs[name], self._holders[other] = other, name

    def _in_the_same_place(self, value: ir.Value) -> Iterator[str]:
        """The results of the same operator on what is paired with this one's operands."""
        node = value.producer()
        assert node is not None
        operands = [self.pairs.get(str(each.name)) for each in _computed(node)]
        if not operands or operands[0] is None:
            return
        for other, _ in self._reference.by_name[operands[0]].uses():
            is_alike = other.op_type == node.op_type and len(other.outputs) == len(node.outputs)
            if is_alike and [each.name for each in _computed(other)] == operands:
                yield str(other.outputs[node.outputs.index(value)].name)

    def _nearest(self, array: np.ndarray) -> Iterator[str]:
        """Contents tell only if they vary."""
        if _form(array) in self._samples and (array != array.flat[0]).any():
            names, samples = self._samples[_form(array)]
            yield names[np.abs(samples - _sample(array)).sum(1).argmin()]

    def forwards(self) -> None:
        for name, array in self._ours.items():
            likely = [name, *self._in_the_same_place(self._candidate.by_name[name])]
            likely = [each for each in likely if each in self._theirs]
            alike = [each for each in likely if _form(self._theirs[each]) == _form(array)]
            other = next((each for each in alike if self._agrees(name, each)), None)
            other = other or next((n for n in self._nearest(array) if self._agrees(name, n)), None)
            if other is not None:
                self._take(name, other)
            elif name in alike or len(alike) == 1:
                self.pairs[name] = alike[0]

    def backwards(self) -> None:
        """From the outputs, which finds the result of an operator that was swapped for another."""
        for ours, theirs in zip(
            self._candidate.output_names, self._reference.output_names, strict=True
        ):
            if ours in self._ours and theirs in self._theirs:
                self.pairs[ours] = theirs
        for node in reversed(self._candidate.model.graph):
            paired = self.pairs.get(str(node.outputs[0].name))
            other = self._reference.by_name[paired].producer() if paired else None
            if other is None or other.op_type != node.op_type:
                continue
            for value, counterpart in zip(_computed(node), _computed(other), strict=False):
                mine, its = self._ours.get(str(value.name)), self._theirs.get(str(counterpart.name))
                if mine is not None and its is not None and _form(mine) == _form(its):
                    self.pairs.setdefault(str(value.name), str(counterpart.name))

    def drop_false_friends(self) -> None:
        """A value that differs, while all after it agrees, only shares a name or a place."""
        spoiling = set(self._candidate.output_names)
        for node in reversed(self._candidate.model.graph):
            for name in (str(each.name) for each in node.outputs):
                if name in self._agreeing:
                    continue
                if name in spoiling:
                    spoiling.update(str(each.name) for each in reads(node))
                else:
                    self.pairs.pop(name, None)


def by_all_means(candidate: Side, reference: Side, inputs: Pairs, tolerance: Tolerance) -> Pairs:
    """For two files. Their outputs must correspond in order."""
    pairing = _Pairing(candidate, reference, inputs, Tolerance(precision=tolerance.precision))
    pairing.forwards()
    pairing.backwards()
    pairing.drop_false_friends()
    return pairing.pairs


def segment(value: ir.Value, paired: Collection[str]) -> list[ir.Node]:
    """The nodes between a value and the paired ones before it, in order."""
    found, pending = set[ir.Node](), [value]
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found and node.op_type != "Constant":
            found.add(node)
            pending += [each for each in reads(node) if each.name not in paired]
    return [node for node in value.graph or () if node in found] if len(found) > 1 else [*found]
