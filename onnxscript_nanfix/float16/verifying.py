"""How far a conversion is from float32 on the calibration inputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import comparer, feeding, pairing, sides, ties
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.noise import seeded
from onnxscript_nanfix.comparing.report import counted
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.float16.narrowing import narrowed
from onnxscript_nanfix.float16.planning import FLOAT, STATE, Plan
from onnxscript_nanfix.float16.simulating import Simulation, can_simulate
from onnxscript_nanfix.float16.streams import Streams
from onnxscript_nanfix.graphs.typing import float_dtype
from onnxscript_nanfix.runtimes import Feeds
from onnxscript_nanfix.runtimes.strict import Strict


@dataclasses.dataclass(frozen=True)
class Result:
    distance: float
    # The lowest of a row, for the report.
    cosine: float
    # Whether a label, a shape, a NaN or an infinity is wrong, which no small step mends a little.
    is_dire: bool


# Of a model that stops with an error, as where a rounded index is out of range.
_FAILED = Result(math.inf, 0, True)


@np.errstate(all="ignore")
def _lowest_cosine(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Among the rows that aren't negligible beside the others."""
    found = [1.0]
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape == wanted.shape and wanted.size and comparer.is_float(wanted):
            is_plain = np.abs(wanted.astype(np.float64)) < comparer.MASK
            a, b = (np.atleast_1d(np.where(is_plain, x.astype(float), 0)) for x in (got, wanted))
            lengths = np.linalg.norm(b, axis=-1)
            cosines = np.nan_to_num((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / lengths)
            found.append(np.where(lengths > lengths.mean() / 10, cosines, 1).min())
    return float(min(found))


def _worst(results: Iterable[Result]) -> Result:
    return max(results, key=lambda each: each.distance)


class Verifier:
    """`reference` is the model with its random nodes seeded."""

    def __init__(
        self,
        model: ir.Model,
        reference: ir.Model,
        plan: Plan,
        feeds: list[Feeds],
        tolerance: Tolerance,
        progress: Callable[[str], None],
    ) -> None:
        self._model, self._plan, self._feeds, self._progress = model, plan, feeds, progress
        self._reference = reference
        self._tolerance = dataclasses.replace(
            sides.tolerance_for(tolerance, model), precision="float16"
        )
        self._expected = sides.outputs_of(self._reference, feeds, Strict())
        if all(map(comparer.is_void, self._expected)):
            raise ValueError(
                "Nothing can be verified: on these inputs the outputs are empty or all NaN."
            )
        # The inputs and outputs that become float16.
        self._ends: set[str] = set()
        self._last_narrowed: tuple[object, ir.Model] | None = None
        # The input on which steps are tried, which is the one that fared worst, and how it fared.
        self._worst, self._seen = 0, Result(0, 1, False)
        # The last simulation, after the input whose decisions it is pinned to, and whether the
        # trials since the last verification use it.
        self._simulation: tuple[int | None, Simulation] | None = None
        self._is_chosen = False
        self.streams = Streams(reference, model, plan, feeds, self._expected)
        for value, result in self.streams.carried:
            plan.keep_state(value, result)

    def _float32_ends(self) -> list[ir.Value]:
        ends = (*feeding.required(self._model).values(), *self._model.graph.outputs)
        return [value for value in ends if float_dtype(value) == FLOAT]

    def narrow_the_ends(self) -> list[str]:
        """Gives those that stay: what float16 can't hold, and state that must stay exact."""
        wide = {value for value in self._float32_ends() if not self._plan.fits(value)}
        for value, result in self.streams.carried:
            between = self._plan.flows.between(value, result, lambda _: True)
            is_exact = any(self._plan.reasons.get(node) == STATE for node in between)
            if is_exact or not wide.isdisjoint((value, result)) or value.is_initializer():
                wide |= {value, result}
        self._ends = {str(value.name) for value in self._float32_ends() if value not in wide}
        if self._ends and _worst(self._results((), range(len(self._feeds)))).distance > 1:
            raise ValueError(
                "The inputs and outputs can't be float16: rounding them alone spoils the outputs."
            )
        return [str(value.name) for value in self._float32_ends() if value in wide]

    def narrowed(self, nodes: Iterable[ir.Node]) -> ir.Model:
        key = self._plan.names(nodes), set(self._ends)
        if self._last_narrowed is None or self._last_narrowed[0] != key:
            self._last_narrowed = key, narrowed(self._model, *key)
        return self._last_narrowed[1]

    def _result(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> Result:
        distance = comparer.distance_of_all(actual, expected, self._tolerance)
        pairs = zip(actual, expected, strict=True)
        is_dire = math.isinf(distance) or any(
            not comparer.is_float(wanted) and not np.array_equal(got, wanted)
            for got, wanted in pairs
        )
        return Result(distance, _lowest_cosine(actual, expected), is_dire)

    def _of_a_stream(self, stream: list[list[np.ndarray]]) -> list[Result]:
        return [self._result(*pair) for pair in self.streams.judged(stream)]

    def _results(self, nodes: Collection[ir.Node], runs: Sequence[int]) -> list[Result]:
        """Of the converted model itself. The first is also that of the stream."""
        self._progress(f"verifying with {counted(len(nodes), 'node')} in float16")
        model = seeded(self.narrowed(nodes))
        feeds = [feeding.in_the_types_of(model, self._feeds[run]) for run in runs]
        try:
            actual, stream = (
                sides.outputs_of(model, feeds, Strict()),
                self.streams.of_a_model(model),
            )
        except Exception:
            if not nodes:
                raise
            return [_FAILED] * len(runs)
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
        return [_worst([results[0], *self._of_a_stream(stream)]), *results[1:]]

    def verify(self) -> Result:
        found = self._results(self._plan.narrow_nodes(), range(len(self._feeds)))
        self._worst = max(range(len(found)), key=lambda run: found[run].distance)
        self._seen, self._is_chosen = found[self._worst], False
        return dataclasses.replace(self._seen, cosine=min(each.cosine for each in found))

    def _simulated(self, simulation: Simulation, nodes: Iterable[ir.Node]) -> Result:
        run = simulation.with_narrow({node.name for node in nodes})
        try:
            actual = list(map(sides.as_array, run(self._feeds[self._worst])))
            stream = self.streams.of(run)
        except Exception:
            return _FAILED
        result = self._result(actual, self._expected[self._worst])
        return _worst([result, *self._of_a_stream(stream)])

    def _simulation_on(self, pinned_run: int | None) -> Simulation:
        """With the reference's decisions on an input, or with its own."""
        if self._simulation is None or self._simulation[0] != pinned_run:
            pinned = {}
            if pinned_run is not None:
                side = Side(self._reference, Strict(), self._feeds[pinned_run])
                pinned = side.values(ties.decisions(self._reference), in_one_piece=True)
            names = {node.name for node in self._plan.narrow_nodes()}
            self._simulation = pinned_run, Simulation(self._reference, names, self._ends, pinned)
        return self._simulation[1]

    def _chosen_simulation(self) -> Simulation:
        """Ties would blur the trials, unless it is a decision that went wrong."""
        if self._is_chosen and self._simulation:
            return self._simulation[1]
        self._is_chosen = True
        if ties.decisions(self._reference) and not (self._seen.is_dire or self.streams.carried):
            pinned = self._simulation_on(self._worst)
            seen = self._simulated(pinned, self._plan.narrow_nodes())
            if seen.distance >= self._seen.distance / 2:
                return pinned
        return self._simulation_on(None)

    def trial(self, nodes: Collection[ir.Node]) -> Result:
        """With only these in float16, on the input that fared worst in the last verification."""
        if self._seen is _FAILED or not can_simulate(self._reference):
            return self._results(nodes, [self._worst])[0]
        self._progress(f"trying {counted(len(nodes), 'node')} in float16")
        return self._simulated(self._chosen_simulation(), nodes)
