"""Find the operators that made an error in a model's outputs.

An operator is guilty if, on eager's inputs, it errs by more than rounding, and if that error
alone, put into an eager run, spoils the outputs.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.checking import comparison
from onnxscript_nanfix.checking.anchors import CutGraph, segment
from onnxscript_nanfix.checking.comparison import Mismatch, Tolerance, compare, to_array
from onnxscript_nanfix.checking.inputs import Call
from onnxscript_nanfix.checking.program import Run, is_elementwise, is_tensor, jitter, producer
from onnxscript_nanfix.checking.source import source_of
from onnxscript_nanfix.checking.subject import Subject, Unplaceable

# Rounding in one operator, in units of the dtype's epsilon.
_POINTWISE_ROUNDING = 16
_SUM_ROUNDING = {"float16": 16, "float32": 512, "float64": 512}
_GRAVITY = ("dtype", "shape", "special", "value", "zero")
# How far past the effect of jitter an error must be to be more than rounding.
_JITTER_MARGIN = 16
# Runtimes approximate these to an absolute error, which matters only where a model magnifies it.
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
    return str(getattr(producer(node).target, "overloadpacket", "")).rpartition(".")[2]


def own_error(
    nodes: Sequence[Node], actual: np.ndarray, run: Run, rtol: float | None = None
) -> Mismatch | None:
    """How the last node's value is off by more than rounding explains, or than `rtol` allows."""
    expected = to_array(run.values[nodes[-1]])
    if expected.dtype.kind != "f":
        return compare(actual, expected, 0)
    info, size = np.finfo(expected.dtype), np.abs(expected.astype(np.float64))
    if all(map(is_elementwise, nodes)):
        units = _POINTWISE_ROUNDING
    else:
        # A sum errs in proportion to its terms, for which the largest result stands. Mask values
        # near the dtype's limit don't count.
        units = _SUM_ROUNDING[expected.dtype.name]
        size = np.maximum(size, size[size < float(info.max) / 4].max(initial=0))
    relative = min(units * float(info.eps), max(rtol or np.inf, float(info.eps)))
    allowed = np.maximum(relative * size, comparison.resolution(expected))
    return compare(actual, expected, allowed) or comparison.zero_of_other_sign(actual, expected)


class Locator:
    def __init__(self, subject: Subject, tolerance: Tolerance) -> None:
        self._subject, self._tolerance = subject, tolerance
        self._convicted: set[tuple[Any, ...]] = set()

    @property
    def _program(self) -> torch.export.ExportedProgram:
        return _raising(self._subject.program)

    @functools.cached_property
    def _cut(self) -> CutGraph:
        return CutGraph(self._subject, self._program)

    def locate(
        self, call: Call, actual: list[np.ndarray], expected: list[np.ndarray]
    ) -> list[Suspect] | None:
        """The guilty operators that are not known yet; None if rounding explains the difference."""
        run = Run(self._program, call)
        guilty: list[Suspect] = []
        known = False
        if comparison.compare_all(run.outputs, expected, self._tolerance):
            known, guilty = self._convict(self._decomposed_wrongly(call, run), call)
        if not (known or guilty):
            own = self._cut.own_values(call, run)
            known, guilty = self._convict(self._suspects(own, run), call)
        if known or guilty:
            return guilty

        def is_right(outputs: list[np.ndarray]) -> bool:
            return self.is_rounding(call, outputs, expected)

        # What the saturating functions lose has been found harmless above.
        lenient = dataclasses.replace(self._tolerance, least_scale=1.0)
        if is_right(actual) or not comparison.compare_all(actual, expected, lenient):
            return None
        if not is_right(run.outputs):
            raise Unplaceable("the program that was exported already differs from this model")
        if is_right(self._subject.unoptimized_session.run(self._subject.feeds(call))):
            return self._fused_wrongly(call, run, is_right, actual, expected)
        # Between float16 operators, ONNX Runtime keeps what eager rounds away or overflows on.
        halves = (
            value.dtype == torch.float16 for value in run.values.values() if torch.is_tensor(value)
        )
        if self._tolerance.is_default and any(halves):
            return None
        raise Unplaceable("no single operator errs by more than rounding")

    def is_rounding(self, call: Call, actual: list[np.ndarray], expected: list[np.ndarray]) -> bool:
        """Whether eager's own outputs move about as far when its values are jittered."""
        wrong = comparison.compare_all(actual, expected, self._tolerance)
        if not wrong:
            return True
        if not self._tolerance.is_default or any(
            m.kind in ("dtype", "shape") for m in wrong.values()
        ):
            return False
        program = self._subject.program
        program = self._subject.captured if isinstance(program, Unplaceable) else program
        if isinstance(program, Unplaceable):
            return False
        plain, *jittered = (
            Run(program, call, *how).outputs for how in ([], [jitter(0)], [jitter(1)])
        )
        return all(
            self._within_jitter(actual[i], expected[i], plain[i], [each[i] for each in jittered])
            for i in wrong
        )

    def _within_jitter(
        self,
        actual: np.ndarray,
        expected: np.ndarray,
        plain: np.ndarray,
        jittered: list[np.ndarray],
    ) -> bool:
        if any(each.shape != expected.shape for each in (plain, *jittered)):
            return False
        allowed: Any = 0
        if expected.dtype.kind == "f":
            with np.errstate(all="ignore"):
                moves = np.abs(np.array(jittered, np.float64) - plain)
            farthest = moves[np.isfinite(moves)].max(initial=0)
            allowed = self._tolerance.allowed(expected) + _JITTER_MARGIN * farthest
        unstable = np.any([comparison.wrong_elements(each, plain, allowed) for each in jittered], 0)
        return not (comparison.wrong_elements(actual, expected, allowed) & ~unstable).any()

    def _suspects(self, own: Mapping[Node, np.ndarray], run: Run) -> list[Suspect]:
        suspects = []
        for end, actual in own.items():
            nodes = segment(end, self._cut.anchors)
            if mismatch := own_error(nodes, actual, run, self._tolerance.rtol):
                suspects.append(Suspect(nodes, actual, mismatch, run))
        return suspects

    def _decomposed_wrongly(self, call: Call, decomposed: Run) -> list[Suspect]:
        """The operators of the captured program whose decomposition is the first to be off."""
        run = Run(_raising(self._subject.captured), call)
        # Of the nodes that an operator became, the last one holds its result.
        results = {_upstream.origin(node)[0]: value for node, value in decomposed.values.items()}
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

    def _convict(self, suspects: list[Suspect], call: Call) -> tuple[bool, list[Suspect]]:
        """Whether an operator that was convicted before errs again, and those newly convicted."""
        groups = collections.defaultdict(list)
        for suspect in suspects:
            groups[suspect.key].append(suspect)
        known = not self._convicted.isdisjoint(groups)
        new = [group for key, group in groups.items() if key not in self._convicted]
        # The gravest of a group speaks for it.
        new = [sorted(group, key=lambda s: _GRAVITY.index(s.mismatch.kind)) for group in new]
        guilty = [group[0] for group in new if self._spoils_outputs(group, call)]
        self._convicted.update(suspect.key for suspect in guilty)
        return known, guilty

    def _spoils_outputs(self, group: list[Suspect], call: Call) -> bool:
        first = group[0]
        if first.mismatch.kind in ("dtype", "shape"):
            return True
        program = _raising(self._subject.captured) if first.stage else self._program
        wrong_values = {suspect.nodes[-1]: torch.from_numpy(suspect.actual) for suspect in group}
        tolerance = self._tolerance
        if first.mismatch.kind == "value" and _SATURATING.intersection(map(_name, first.nodes)):
            tolerance = dataclasses.replace(tolerance, least_scale=1.0)

        def plant(node: Node, value: Any) -> Any:
            if node not in wrong_values:
                return value
            planted = wrong_values[node].to(value.device)
            planted = torch.view_as_complex(planted) if value.is_complex() else planted
            # With eager's strides, which a later view may rely on.
            return torch.empty_like(value).copy_(planted)

        try:
            outputs = Run(program, call, plant).outputs
        except (RuntimeError, IndexError):
            return True  # Such as an index out of range.
        if not comparison.compare_all(outputs, first.run.outputs, tolerance):
            return False
        return first.mismatch.kind == "special" or not self.is_rounding(
            call, outputs, first.run.outputs
        )

    def _fused_wrongly(
        self,
        call: Call,
        run: Run,
        is_right: Callable[[list[np.ndarray]], bool],
        actual: list[np.ndarray],
        expected: list[np.ndarray],
    ) -> list[Suspect]:
        inner = self._cut.first_that_stops_a_fusion(call, is_right)
        if inner is None:
            raise Unplaceable("it appears only with the runtime's graph optimizer on")
        anchors: Collection[Node] = self._cut.anchors - {inner}
        readers = (segment(end, anchors) for end in sorted(anchors) if end > inner)
        nodes = next((nodes for nodes in readers if inner in nodes), segment(inner, anchors))
        position, mismatch = next(
            iter(comparison.compare_all(actual, expected, self._tolerance).items())
        )
        suspect = Suspect(nodes, actual[position], mismatch, run, "runtime optimizer")
        is_new = suspect.key not in self._convicted
        self._convicted.add(suspect.key)
        return [suspect] if is_new else []


def _raising(program: torch.export.ExportedProgram | Unplaceable) -> torch.export.ExportedProgram:
    if isinstance(program, Unplaceable):
        raise program
    return program
