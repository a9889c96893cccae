"""Put eager and its export to the search for a guilty node, stage by stage.

An operator's own error is what the file makes of eager's inputs to it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from onnxscript_nanfix.capture.calls import packet_name
from onnxscript_nanfix.capture.inputs import to_array, to_tensor
from onnxscript_nanfix.capture.programs import origin
from onnxscript_nanfix.checking import ties
from onnxscript_nanfix.checking.anchors import CutGraph, segment
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.checking.capturing import Programs, Unplaceable
from onnxscript_nanfix.checking.overflow import first_overflow
from onnxscript_nanfix.checking.program import Run, is_elementwise, is_tensor, producer
from onnxscript_nanfix.checking.rounding import Rounding
from onnxscript_nanfix.checking.runs import Runs
from onnxscript_nanfix.checking.source import source_of
from onnxscript_nanfix.checking.unspecified import PlainKernels
from onnxscript_nanfix.comparing.comparer import (
    Mismatch,
    Tolerance,
    compare,
    compare_all,
    distance_of_all,
    own_rounding,
    zero_of_other_sign,
)
from onnxscript_nanfix.comparing.searching import Error, Search

_GRAVITY = ("dtype", "shape", "special", "value", "zero")
_SATURATING = {"sigmoid", "silu", "glu", "gelu", "tanh", "mish", "hardsigmoid", "hardswish"}


@dataclasses.dataclass
class Suspect:
    # The operators that the error lies among, in order. The last one shows it.
    nodes: list[Node]
    actual: np.ndarray
    mismatch: Mismatch
    run: Run
    # Known at once for some faults; found by trial for the rest.
    stage: str | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        """The same for one line of code in every layer."""
        return tuple((str(node.target), source_of(node)) for node in self.nodes)


def _name(node: Node) -> str:
    return packet_name(producer(node).target)


@dataclasses.dataclass(frozen=True)
class Verdict:
    # The guilty operators, less those that an earlier input has convicted.
    guilty: Sequence[Suspect] = ()
    # Why the difference is no fault.
    excuse: str | None = None
    # Why the fault can't be placed.
    unplaced: str | None = None
    # The operator at which eager overflows, if no operator of the export is guilty.
    overflow: Node | None = None
    # What the capture assumed and the input doesn't meet, and the user's line.
    assumption: tuple[str, str | None] | None = None
    # Then every operator errs, and none is to blame.
    is_quantized: bool = False


_ROUNDING = Verdict(excuse="The outputs differ, but by rounding that the model magnifies")
_SIGN = Verdict(
    excuse="No operator errs, but an infinity meets a number near 0, whose sign goes by rounding"
)


def own_error(
    nodes: Sequence[Node], actual: np.ndarray, run: Run, rtol: float | None = None
) -> Mismatch | None:
    """How the last node's value is off by more than rounding explains, or than `rtol` allows."""
    expected = to_array(run.values[nodes[-1]])
    allowed = own_rounding(expected, sums=not all(map(is_elementwise, nodes)), rtol=rtol)
    return compare(actual, expected, allowed) or zero_of_other_sign(actual, expected)


def _planting(values: Mapping[Node, np.ndarray]) -> Callable[[Node, Any], Any]:
    def plant(node: Node, value: Any) -> Any:
        if node not in values:
            return value
        planted = to_tensor(values[node]).to(value.device)
        planted = torch.view_as_complex(planted) if value.is_complex() else planted
        # With eager's strides, which a later view may rely on.
        return torch.empty_like(value).copy_(planted)

    return plant


def _error(group: Sequence[Suspect]) -> Error[Node]:
    values, first = {each.nodes[-1]: each.actual for each in group}, group[0]
    return Error(values, first.mismatch.kind, not _SATURATING.isdisjoint(map(_name, first.nodes)))


def _is_a_tie(node: Node, actual: np.ndarray, run: Run) -> bool:
    source = producer(node)
    args, kwargs = torch.fx.map_arg((source.args, source.kwargs), run.values.__getitem__)
    return ties.differ_only_in_ties(source.target, args, kwargs, actual, to_array(run.values[node]))


def _decomposed_wrongly(run: Run, decomposed: Run) -> list[Suspect]:
    """The operators of the captured program whose decomposition is the first to be off."""
    # Of the nodes that an operator became, the last one holds its result.
    results = {origin(node)[0]: value for node, value in decomposed.values.items()}
    suspects: list[Suspect] = []
    tainted: set[Node] = set()
    for node in run.values:
        if not tainted.isdisjoint(node.all_input_nodes):
            tainted.add(node)
        elif is_tensor(node) and torch.is_tensor(value := results.get(node.name)):
            actual = to_array(value)
            nodes = sorted({producer(node), node})
            if node.op == "call_function" and (mismatch := own_error(nodes, actual, run)):
                suspects.append(Suspect(nodes, actual, mismatch, run, "decomposition"))
                # What follows a small error may yet hold an error of its own.
                if mismatch.kind not in ("value", "zero"):
                    tainted.add(node)
    return suspects


class Locator:
    def __init__(self, candidate: Candidate, programs: Programs, tolerance: Tolerance) -> None:
        self._candidate, self._programs, self._tolerance = candidate, programs, tolerance
        self._convicted: set[tuple[Any, ...]] = set()

    @functools.cached_property
    def _cut(self) -> CutGraph:
        return CutGraph(self._candidate, self._programs.decomposed)

    def _plain(self, runs: Runs, run: Run) -> PlainKernels:
        return PlainKernels(self._programs.decomposed, runs.call, run, self._cut.anchors)

    def locate(self, runs: Runs) -> Verdict:
        rounding = Rounding(self._programs, runs.call, self._tolerance)
        try:
            run = Run(self._programs.decomposed, runs.call)
            return (
                self._in_a_decomposition(runs, run, rounding)
                or self._in_an_operator(runs, run, rounding)
                or self._in_eager(runs, run)
                or self._in_no_operator(runs, run, rounding)
            )
        except Unplaceable as reason:
            if rounding.explains(runs.actual, runs.expected):
                return _ROUNDING
            with contextlib.suppress(Unplaceable):
                if verdict := self._in_eager(runs, Run(self._programs.any, runs.call)):
                    return verdict
            return Verdict(unplaced=str(reason))

    def _in_eager(self, runs: Runs, run: Run) -> Verdict | None:
        is_special = any(each.kind == "special" for each in runs.differences.values())
        node = first_overflow(run) if is_special or runs.call.kind == "magnitudes" else None
        return Verdict(overflow=node) if node else None

    def _in_a_decomposition(self, runs: Runs, run: Run, rounding: Rounding) -> Verdict | None:
        if rounding.explains(run.outputs, runs.expected):
            return None
        captured = Run(self._programs.captured, runs.call)
        return self._convict(_decomposed_wrongly(captured, run), rounding)

    def _in_an_operator(self, runs: Runs, run: Run, rounding: Rounding) -> Verdict | None:
        suspects, tied, plain = [], {}, self._plain(runs, run)
        # Between operators another width is no fault, unless it reaches an output.
        widths_count = any(each.kind == "dtype" for each in runs.differences.values())
        for end, actual in self._cut.own_values(runs.call, run).items():
            nodes = segment(end, self._cut.anchors)
            mismatch = own_error(nodes, actual, run, self._tolerance.rtol)
            if mismatch and mismatch.kind == "special":
                actual = plain.as_usual(end, actual)
                mismatch = own_error(nodes, actual, run, self._tolerance.rtol)
            if widths_count and actual.dtype != (expected := to_array(run.values[end])).dtype:
                mismatch = compare(actual, expected, self._tolerance)
            if mismatch:
                if _is_a_tie(end, actual, run):
                    tied[end] = actual
                else:
                    suspects.append(Suspect(nodes, actual, mismatch, run))
        verdict = self._convict(suspects, rounding)
        if tied and not verdict:
            outputs = Run(self._programs.decomposed, runs.call, _planting(tied)).outputs
            if rounding.explains(runs.actual, outputs):
                return Verdict(
                    excuse="Unspecified: the outputs differ by the order of equal elements"
                )
        return verdict

    def _in_no_operator(self, runs: Runs, run: Run, rounding: Rounding) -> Verdict:
        is_right = functools.partial(rounding.explains, expected=runs.expected)
        # What the saturating functions lose has been found harmless by now.
        if is_right(runs.actual) or not compare_all(
            runs.actual, runs.expected, self._tolerance.lenient
        ):
            return _ROUNDING
        if not is_right(run.outputs):
            return Verdict(unplaced="the program that was exported already differs from this model")
        if is_right(self._candidate.run_unoptimized(self._candidate.feeds(runs.call))):
            return self._in_a_fusion(runs, run, self._cut.first_fused(runs.call, is_right))
        if distance_of_all(runs.actual, runs.expected, self._tolerance) <= 1:
            return _ROUNDING
        # Between 16-bit operators, ONNX Runtime keeps what eager rounds away.
        dtypes = {value.dtype for value in run.values.values() if torch.is_tensor(value)}
        if self._tolerance.is_default and dtypes & {torch.float16, torch.bfloat16}:
            if runs.call.kind == "inf" and self._differs_by_specials(runs, run):
                return _SIGN
            return Verdict(unplaced="eager rounds or underflows where this runtime keeps float32")
        return Verdict(unplaced="no single operator errs by more than rounding")

    def _differs_by_specials(self, runs: Runs, run: Run) -> bool:
        if {each.kind for each in runs.differences.values()} == {"special"}:
            return True
        plain = self._plain(runs, run)
        return plain.give_nan_where_wrong(runs.actual, runs.expected, self._tolerance)

    def _in_a_fusion(self, runs: Runs, run: Run, inner: Node | None) -> Verdict:
        if inner is None:
            return Verdict(unplaced="it appears only with the runtime's graph optimizer on")
        anchors: Collection[Node] = self._cut.anchors - {inner}
        readers = (segment(end, anchors) for end in sorted(anchors) if end > inner)
        nodes = next((nodes for nodes in readers if inner in nodes), segment(inner, anchors))
        position, mismatch = next(iter(runs.differences.items()))
        suspect = Suspect(nodes, runs.actual[position], mismatch, run, "runtime optimizer")
        is_new = suspect.key not in self._convicted
        self._convicted.add(suspect.key)
        return Verdict([suspect] if is_new else [])

    def _convict(self, suspects: list[Suspect], rounding: Rounding) -> Verdict | None:
        """None if no suspect is guilty, now or from before."""
        groups = collections.defaultdict(list)
        for suspect in suspects:
            groups[suspect.key].append(suspect)
        new = [group for key, group in groups.items() if key not in self._convicted]
        # The gravest of a group speaks for it.
        new = [sorted(group, key=lambda s: _GRAVITY.index(s.mismatch.kind)) for group in new]
        speakers = {_error(group): group[0] for group in new}
        # Another dtype or shape can't be put into a run.
        errors = [each for each in speakers if each.kind not in ("dtype", "shape")]
        found = speakers.keys() - errors
        if errors:
            search = self._search(speakers[errors[0]], rounding)
            found.update(search.guilty_alone(errors))
            if not found and len(new) == len(groups):
                found.update(search.guilty_together(errors))
        guilty = [suspect for error, suspect in speakers.items() if error in found]
        self._convicted.update(suspect.key for suspect in guilty)
        return None if self._convicted.isdisjoint(groups) else Verdict(guilty)

    def _search(self, suspect: Suspect, rounding: Rounding) -> Search[Node]:
        """In the program that a suspect is from."""
        program = self._programs.captured if suspect.stage else self._programs.decomposed
        expected = suspect.run.outputs
        return Search(
            lambda values: Run(program, rounding.call, _planting(values)).outputs,
            expected,
            self._tolerance,
            functools.partial(rounding.explains, expected=expected),
        )
