"""Widen a plan until the model is as good as float32 on the calibration inputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.comparing import comparer, feeding, pairing, placing, sides, ties
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.noise import seeded
from onnxscript_nanfix.comparing.report import counted, listed
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.comparing.summaries import Summary
from onnxscript_nanfix.float16 import feedback
from onnxscript_nanfix.float16.narrowing import narrowed
from onnxscript_nanfix.float16.planning import FLOAT, NO_FORM, PRODUCTS, STATE, Plan
from onnxscript_nanfix.graphs.typing import MOVING, float_dtype
from onnxscript_nanfix.runtimes import Feeds
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime
from onnxscript_nanfix.runtimes.strict import Strict

# The distance that a conversion aims at, which leaves room for other inputs than those it saw.
_AIM = 2 / 3
# A distance at which the outputs are garbage.
_RUINED = 16
_ROUNDS = 12
_ROUNDING = "in float16 its rounding moved the outputs too far"
# How many runs of products are told apart, when no single step is to blame.
_GROUPS = 36
# The share of the matrix work that may go to float32 for the sake of a margin.
_SPARE = 0.2
# A stream has as many steps as this much work allows, with each node counted as some of it.
_STREAM_WORK, _WORK_OF_A_NODE, _FEWEST_STEPS, _MOST_STEPS = 2e9, 2e4, 16, 1024
_STEPS_JUDGED = 128
# With more nodes of an operator that fails, it is not worth finding out which of them do.
_FEW = 4
_LOADED_WHOLE = 1 << 29


def work(node: ir.Node, seen: Mapping[str, Summary]) -> float:
    """The multiplications of a product."""
    values = (*node.inputs[:2], node.outputs[0])
    if node.op_type not in PRODUCTS or not all(v is not None and v.name in seen for v in values):
        return 0
    a, b, result = (seen[str(each.name)].shape for each in values if each is not None)
    if "Conv" in node.op_type:
        return math.prod(a if node.op_type == "ConvTranspose" else result) * math.prod(b[1:])
    if node.op_type in feedback.RECURRENT:
        return math.prod(a[:2]) * math.prod(b)
    is_transposed = node.attributes.get_int("transA", 0) and len(a) > 1
    return math.prod(result) * (a[-1 - is_transposed] if a else 1)


def failure(model: ir.Model, feeds: Feeds) -> str | None:
    """Why ONNX Runtime as users start it can't run a model, if it can't."""
    weights = (x.const_value for graph in model.graphs() for x in graph.initializers.values())
    try:
        if sum(each.nbytes for each in weights if each is not None) < _LOADED_WHOLE:
            OnnxRuntime().load(model)(feeds)
        else:
            sides.results_of(model, [feeds], OnnxRuntime())
    except Exception as error:
        return first_line(error)
    return None


@dataclasses.dataclass(frozen=True)
class Result:
    distance: float
    # The lowest of a row, for the report.
    cosine: float
    # Whether a label, a shape, a NaN or an infinity is wrong, which no small step mends a little.
    is_dire: bool


@np.errstate(all="ignore")
def _lowest_cosine(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Among the rows that aren't negligible beside the others."""
    found = [1.0]
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape == wanted.shape and wanted.size and comparer.is_float(wanted):
            is_plain = np.abs(wanted.astype(np.float64)) < comparer.MASK
            a, b = (np.atleast_1d(np.where(is_plain, x, 0).astype(float)) for x in (got, wanted))
            lengths = np.linalg.norm(b, axis=-1)
            cosines = np.nan_to_num((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / lengths)
            found.append(np.where(lengths > lengths.mean() / 10, cosines, 1).min())
    return float(min(found))


class Search:
    def __init__(
        self,
        model: ir.Model,
        plan: Plan,
        seen: Mapping[str, Summary],
        feeds: list[Feeds],
        tolerance: Tolerance,
        progress: Callable[[str], None],
    ) -> None:
        self._model, self._plan, self._feeds, self._progress = model, plan, feeds, progress
        self._reference = seeded(model)
        self._tolerance = dataclasses.replace(
            sides.tolerance_for(tolerance, model), precision="float16"
        )
        self._expected = sides.outputs_of(self._reference, feeds, Strict())
        if all(map(comparer.is_void, self._expected)):
            raise ValueError(
                "Nothing can be verified: on these inputs the outputs are empty or all NaN."
            )
        self.work = {node: work(node, seen) for node in plan.nodes}
        # The input on which steps are tried: the one that fared worst.
        self._worst = 0
        # The inputs and outputs that become float16.
        self.ends: set[str] = set()
        self._states = feedback.states(model, plan.flows, feeds, self._expected)
        for value, result in self._carried():
            plan.keep_state(value, result)
        cost = sum(self.work.values()) + _WORK_OF_A_NODE * (len(plan.nodes) + 1)
        self._steps = int(np.clip(_STREAM_WORK / cost, _FEWEST_STEPS, _MOST_STEPS))
        self._expected_stream = self._stream(self._reference)

    def _carried(self) -> list[tuple[ir.Value, ir.Value]]:
        inputs, outputs = self._model.graph.inputs, self._model.graph.outputs
        return [(x, outputs[self._states[x.name]]) for x in inputs if x.name in self._states]

    def _stream(self, model: ir.Model) -> list[list[np.ndarray]]:
        """The float outputs of each step, with the state fed back."""
        if not self._states:
            return []
        feeds = [feeding.in_the_types_of(model, each) for each in self._feeds]
        steps = feedback.stream(Strict().load(model), feeds, self._states, self._steps)
        arrays = (map(sides.as_array, each) for each in steps)
        return [[x if comparer.is_float(x) else np.empty(0) for x in each] for each in arrays]

    def notes(self) -> list[str]:
        if not self._states:
            return []
        pairs = listed([f"{result.name!r} into {x.name!r}" for x, result in self._carried()])
        steps = len(self._expected_stream)
        return [f"The state was fed back, and verified over {steps} steps: {pairs}."]

    def _float32_ends(self) -> list[ir.Value]:
        ends = (*feeding.required(self._model).values(), *self._model.graph.outputs)
        return [value for value in ends if float_dtype(value) == FLOAT]

    def narrow_the_ends(self) -> None:
        """But for those that float16 can't hold, and for state that must stay exact."""
        wide = {
            value
            for pair in self._carried()
            if any(self._plan.reasons.get(use.node) == STATE for use in pair[0].uses())
            or self._plan.reasons.get(pair[1].producer()) == STATE  # type: ignore[arg-type]
            for value in pair
        }
        self.ends = {
            str(value.name)
            for value in self._float32_ends()
            if self._plan.fits(value) and value not in wide
        }
        if self.ends and any(x.distance > 1 for x in self._results((), range(len(self._feeds)))):
            raise ValueError(
                "The inputs and outputs can't be float16: rounding them alone spoils the outputs."
            )

    def wide_ends(self) -> list[str]:
        return [repr(value.name) for value in self._float32_ends() if value.name not in self.ends]

    def _narrowed(self, nodes: Iterable[ir.Node]) -> ir.Model:
        return narrowed(self._model, self._plan.names(nodes), self.ends)

    def narrow_nodes(self) -> list[ir.Node]:
        kept = self._plan.settled()
        return [node for node in self._plan.nodes if node not in kept]

    def share(self, nodes: Iterable[ir.Node]) -> float:
        return sum(map(self.work.__getitem__, nodes)) / (sum(self.work.values()) or 1)

    def _result(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> Result:
        distance = comparer.distance_of_all(actual, expected, self._tolerance)
        pairs = zip(actual, expected, strict=True)
        is_dire = math.isinf(distance) or any(
            not comparer.is_float(wanted) and not np.array_equal(got, wanted)
            for got, wanted in pairs
        )
        return Result(distance, _lowest_cosine(actual, expected), is_dire)

    def _results(self, nodes: Collection[ir.Node], runs: Sequence[int]) -> list[Result]:
        self._progress(f"verifying with {counted(len(nodes), 'node')} in float16")
        model = seeded(self._narrowed(nodes))
        feeds = [feeding.in_the_types_of(model, self._feeds[run]) for run in runs]
        actual = sides.outputs_of(model, feeds, Strict())
        results = [
            self._result(x, self._expected[run]) for x, run in zip(actual, runs, strict=True)
        ]
        wrong = [position for position, each in enumerate(results) if each.distance > 1]
        both = [
            (Side(model, Strict(), feeds[n]), Side(self._reference, Strict(), self._feeds[runs[n]]))
            for n in wrong
        ]
        pairs = pairing.by_name(model, self._reference)
        settled = ties.settled(both, pairs, self._tolerance, len(runs))
        for position, reference in zip(wrong, settled, strict=True):
            if reference.pinned:
                results[position] = self._result(actual[position], reference.outputs())
        steps = list(zip(self._stream(model), self._expected_stream, strict=True))
        for pair in steps[:: -max(len(steps) // _STEPS_JUDGED, 1)]:
            results[0] = max(results[0], self._result(*pair), key=lambda each: each.distance)
        return results

    def _try(self, nodes: Collection[ir.Node]) -> Result:
        return self._results(nodes, [self._worst])[0]

    def _verify(self) -> Result:
        found = self._results(self.narrow_nodes(), range(len(self._feeds)))
        self._worst = max(range(len(found)), key=lambda run: found[run].distance)
        return dataclasses.replace(found[self._worst], cosine=min(each.cosine for each in found))

    def _widen_one_step(self, seen: Result) -> bool:
        """Widen the step at which the damage appears, if that mends most of it or it is dire."""
        nodes, is_dire = self.narrow_nodes(), seen.is_dire or seen.distance > _RUINED

        def is_as_bad(narrow: Sequence[ir.Node]) -> bool:
            found = self._try(narrow)
            return found.is_dire if seen.is_dire else found.distance >= seen.distance / 2

        last = placing.first(nodes[:-1], is_as_bad)
        values = list(filter(float_dtype, nodes[last].outputs))
        step = {nodes[last], *(use.node for value in values for use in value.uses())}
        rest = [node for node in nodes if node not in step]
        if not is_dire and self._try(rest).distance > seen.distance / 4:
            return False
        self._plan.keep(step, _ROUNDING)
        return True

    def _widen_broadly(self) -> Result:
        """For rounding that the model magnifies, wherever it arises.

        Other inputs may magnify it more, so all that is cheap goes to float32, not just enough.
        """
        cheap = (node for node in self.narrow_nodes() if node.op_type not in PRODUCTS | MOVING)
        self._plan.keep(cheap, _ROUNDING)
        products = [node for node in self.narrow_nodes() if node.op_type in PRODUCTS]
        size = math.ceil(len(products) / _GROUPS)
        groups = [products[start : start + size] for start in range(0, len(products), size or 1)]
        # Independent errors add as squares.
        groups.sort(key=lambda g: -(self._try(g).distance ** 2) / (self.share(g) + 1e-3))
        for group in list(groups):
            if self.share(self.narrow_nodes()) - self.share(group) >= 1 - _SPARE:
                self._plan.keep(group, _ROUNDING)
                groups.remove(group)
        while (seen := self._verify()).distance > 1 and groups:
            self._plan.keep(groups.pop(0), _ROUNDING)
        return seen

    def make_loadable(self) -> bool:
        """Widen the nodes that the plain runtime can't run in float16. False if that is no help."""

        def fails(nodes: Sequence[ir.Node]) -> bool:
            self._progress("loading it on ONNX Runtime")
            model = self._narrowed(nodes)
            return failure(model, feeding.in_the_types_of(model, self._feeds[0])) is not None

        while fails(nodes := self.narrow_nodes()):
            if fails([]):
                return False
            guilty = nodes[placing.first(nodes[:-1], fails)]
            alike = [node for node in nodes if node.op_type == guilty.op_type]
            self._plan.keep(alike if len(alike) > _FEW else [guilty], NO_FORM)
        return True

    def run(self) -> Result:
        seen = self._verify()
        aim = _AIM if self._tolerance.is_default else 1
        for _ in range(_ROUNDS):
            if seen.distance <= aim or not self.narrow_nodes():
                break
            if not self._widen_one_step(seen):
                seen = self._widen_broadly()
                break
            seen = self._verify()
        if seen.distance > 1:
            raise ValueError(
                "The model can't be converted: even with its worst steps in float32, it fails on "
                f"the calibration inputs, with a lowest cosine of {seen.cosine:.5f}."
            )
        return seen
