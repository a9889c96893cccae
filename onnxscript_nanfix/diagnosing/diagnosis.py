"""`diagnose()`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import adapting, comparer, feeding, placing, sides, surveying, ties
from onnxscript_nanfix.comparing.adapting import Input
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.feeding import Labelled
from onnxscript_nanfix.comparing.report import Finding, Report, listed, never_filled, shapes_text
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.diagnosing import excluding, findings, references, switching, widening
from onnxscript_nanfix.diagnosing.references import Reference
from onnxscript_nanfix.diagnosing.switching import Switchable
from onnxscript_nanfix.files import loading, readable
from onnxscript_nanfix.files.loading import AnyModel
from onnxscript_nanfix.runtimes import Runner, Runtime, hanging
from onnxscript_nanfix.runtimes.registry import get_runtime
from onnxscript_nanfix.runtimes.strict import Strict

# A distance up to which quantization is not what has spoilt the outputs.
_HARMLESS = 0.7
_WIDER, _UNQUANTIZED = "a wider run of itself", "its own run without quantization"


@dataclasses.dataclass(eq=False)
class _Case:
    label: str
    candidate: Side
    reference: Side
    actual: list[np.ndarray]
    expected: list[np.ndarray]


def _with_other_steps(side: Side) -> list[np.ndarray]:
    """The outputs if the first computed value that is quantized is off in its last digits."""
    quantizing = (node for node in side.model.graph if node.op_type.endswith("QuantizeLinear"))
    names = [str(x.name) for node in quantizing if (x := node.inputs[0]) and x.producer()][:1]
    random, rtol = np.random.default_rng(0), comparer.BOUNDS["float32"].rtol
    values = side.values(names).items()
    return side.outputs(
        {name: x * random.uniform(1 - rtol, 1 + rtol, x.shape) for name, x in values}
    )


class Diagnosis:
    """The model must be `prepared`. `node_names` are those that its file has."""

    def __init__(
        self,
        model: ir.Model,
        runtime: Runtime,
        reference: ir.Model | Runtime | None,
        tolerance: Tolerance,
        progress: Callable[[str], None],
        node_names: Collection[str],
    ) -> None:
        self._model, self._runtime, self._progress = model, runtime, progress
        self.findings: dict[str | None, Finding] = {}
        self.compared: Labelled = {}
        # By a note, the inputs that it holds of.
        self.notes: dict[str, list[str]] = collections.defaultdict(list)
        runtimes = [runtime, reference] if isinstance(reference, Runtime) else [runtime]
        self.not_examined = [text for each in runtimes for text in each.not_examined()]
        self._switchable: Switchable | None = None
        self._missing: list[str] = []
        self._node_names = node_names
        is_quantized = sides.is_quantized(model)
        if isinstance(reference, Runtime):
            self.reference = Reference(model, reference, str(reference))
        elif reference is not None:
            self.reference, added, self._missing = references.of_a_file(model, reference, runtime)
            if added:
                self.not_examined.append(f"Outputs that the reference lacks: {listed(added)}.")
            if is_quantized and not sides.is_quantized(reference):
                self._switchable = Switchable(model, reference)
        elif is_quantized and (switchable := Switchable(model, None)).points:
            self._switchable = switchable
            self.reference = Reference(switchable.model, Strict(), _UNQUANTIZED)
            self.not_examined.append("What the weights have lost: that takes the float original.")
        else:
            self.reference = Reference(widening.widened(model), Strict(), _WIDER)
        self._tolerance = sides.tolerance_by_output(tolerance, self.reference.model, model)
        if kinds := switching.unswitched(model):
            self.not_examined.append(
                f"Which nodes to exclude from quantization: there is no advice for {listed(kinds)}."
            )
        self._pairs = functools.partial(self.reference.pairs, tolerance=self._tolerance)

    @property
    def _is_int8(self) -> bool:
        return self._tolerance.precision == "int8"

    def made_up(self) -> Labelled:
        """The first that leaves no output empty, if there is one."""
        for scale, offset in ((1, 0), *feeding.FILLING):
            feeds = feeding.made_up(self._model, scale, offset)
            with contextlib.suppress(Exception):
                if all(each.size for each in self.reference.side(feeds).outputs()):
                    return {feeding.MADE_UP: feeds}
        return {feeding.MADE_UP: feeding.made_up(self._model)}

    def _differs(self, case: _Case) -> bool:
        return bool(comparer.compare_all(case.actual, case.expected, self._tolerance))

    def _distance(self, actual: list[np.ndarray], case: _Case) -> float:
        return comparer.distance_of_all(actual, case.expected, self._tolerance)

    def _cases(self, inputs: Labelled) -> list[_Case]:
        self._progress("running both sides")
        feeds, reference = list(inputs.values()), self.reference
        with feeding.explaining_failures(self._model, inputs, self._runtime):
            actual = sides.outputs_of(self._model, feeds, self._runtime)
        expected = sides.outputs_of(
            reference.model, list(map(reference.feeds, feeds)), reference.runtime
        )
        return [
            _Case(label, Side(self._model, self._runtime, each), reference.side(each), *outputs)
            for (label, each), *outputs in zip(inputs.items(), actual, expected, strict=True)
        ]

    def _settle_ties(self, cases: list[_Case]) -> None:
        wrong = [case for case in cases if self._distance(case.actual, case) > 1]
        if not (wrong and ties.decisions(self._model)):
            return
        both = [(case.candidate, case.reference) for case in wrong]
        settled = ties.settled(both, self._pairs(*both[0]), self._tolerance, len(cases))
        for case, reference in zip(wrong, settled, strict=True):
            if reference.pinned:
                case.reference, case.expected = reference, reference.outputs()
                self.notes["A tie went the other way, and the reference followed"].append(
                    case.label
                )

    def _is_the_references_rounding(self, case: _Case) -> bool:
        """Whether a float32 or an int8 reference moves about as far under other rounding."""
        if self.reference.title == _WIDER or self._tolerance.precision not in ("float32", "int8"):
            return False

        def roundings() -> list[list[np.ndarray]]:
            if self._is_int8:
                return [case.expected, _with_other_steps(case.reference)]
            wide = widening.widened(case.reference.model)
            side = dataclasses.replace(case.reference, model=wide, runtime=Strict())
            return [case.expected, side.outputs()]

        return comparer.is_rounding(case.actual, case.expected, self._tolerance, roundings)

    def _finding(self, case: _Case) -> Finding | None:
        is_slight = self._distance(case.actual, case) <= 1
        is_own_run = self.reference.title == _WIDER and isinstance(self._runtime, Strict)
        if is_slight and (is_own_run or self._switchable):
            return None  # The sides differ only in how they round.
        self._progress(f"looking for the node, on {case.label}")
        outputs, tolerance = (case.actual, case.expected), self._tolerance
        pairs = self._pairs(case.candidate, case.reference)
        search = placing.Comparison(
            case.candidate, case.reference, pairs, tolerance, self._pairs, *outputs
        )
        if (fault := search.fault()) is None:
            return (
                None
                if is_slight
                else findings.unplaced(case.candidate, *outputs, tolerance, case.label)
            )
        # Quantization can turn the last digits that a sound fusion changes into whole steps.
        may_be_rounding = self._is_int8 if fault.is_fusion else not fault.own
        if may_be_rounding and self._is_the_references_rounding(case):
            return None
        finding = findings.of_a_fault(fault, case.candidate, *outputs, tolerance, case.label)
        return findings.in_both_files(finding, fault) if self.reference.is_another_file else finding

    def _of_quantization(self, cases: list[_Case]) -> list[_Case]:
        """Gives the cases that quantization doesn't explain."""
        wrong = [case for case in cases if self._distance(case.actual, case) > 1]
        if self._switchable is None or not wrong:
            return cases
        trials = [excluding.Trial(case.candidate.feeds, case.expected) for case in wrong]
        search = excluding.Search(self._switchable, trials, self._tolerance, self._progress)
        if search.distance <= _HARMLESS:
            # So it is this runtime's doing, which the file itself on "strict" shows best.
            self._switchable, self.reference = None, Reference(self._model, Strict(), "strict")
            self._pairs = functools.partial(self.reference.pairs, tolerance=self._tolerance)
            return self._cases({case.label: case.candidate.feeds for case in wrong})
        if (advice := search.advice()) is None:
            return cases
        worst = wrong[search.worst]
        outputs = worst.actual, worst.expected
        seen = findings.unplaced(worst.candidate, *outputs, self._tolerance, worst.label)
        self.findings[None] = findings.of_quantization(
            advice, worst.candidate, seen, self._node_names
        )
        return [case for case in cases if case not in wrong]

    def _without_hangs(self, inputs: Labelled) -> Labelled:
        """An input on which either side would hang is a finding, and is not run any further."""
        left, reference = dict(inputs), self.reference
        for model, runtime, fitted in (
            (self._model, self._runtime, dict),
            (reference.model, reference.runtime, reference.feeds),
        ):
            if not (runtime.can_hang and hanging.has_exposed_scatter(model)):
                continue
            for label, feeds in list(left.items()):
                try:
                    sides.outputs_of(model, [fitted(feeds)], runtime)
                except Exception as error:
                    # Any other error is explained when it comes again.
                    if stop := hanging.stop_of(error):
                        self.findings.setdefault(stop.node, findings.of_a_hang(stop, label, feeds))
                        del left[label]
        return left

    def run(self, inputs: Labelled) -> None:
        for name in self._missing:
            self.findings[f"output {name}"] = findings.of_a_missing_output(name, next(iter(inputs)))
        if not (inputs := self._without_hangs(inputs)):
            return
        cases, void = self._cases(inputs), []
        for case in cases:
            if comparer.is_void(case.expected) and not self._differs(case):
                void.append(case.label)
            else:
                self.compared[case.label] = case.candidate.feeds
        filled = {
            n for case in cases for n, x in enumerate(case.expected) if comparer.has_numbers(x)
        }
        if void:
            self.not_examined.append(f"The outputs are empty or all NaN: {listed(void)}.")
        if self.compared and (never := never_filled(cases[0].candidate.output_names, filled)):
            self.not_examined.append(never)
        # Only ONNX Runtime is known to run a subgraph by itself.
        if left := surveying.branches_left_out(self._model, list(inputs.values()), Strict()):
            self.not_examined.append(f"What no input was seen to reach: {listed(left)}.")
        self._settle_ties(cases)
        # One by one, so that each case's values are freed.
        pending = collections.deque(self._of_quantization(cases))
        del cases
        while pending:
            case = pending.popleft()
            differs = self._differs(case)
            finding = self._finding(case) if differs else None
            if finding is None and self.reference.title == _WIDER:
                finding = findings.of_the_model_itself(case.candidate, case.actual, case.label)
            if finding:
                self.findings.setdefault(finding.node, finding)
                self.compared[case.label] = case.candidate.feeds
            elif differs:
                self.notes["The outputs differ, but only by rounding"].append(case.label)


def run_diagnosis(
    model: ir.Model,
    inputs: Mapping[str, Any],
    runtime: Runtime,
    reference: ir.Model | Runtime | None,
    tolerance: Tolerance,
    progress: Callable[[str], None],
) -> Report:
    """`diagnose()`, with labelled inputs and a report of its progress."""
    names = model.meta.get(readable.NODE_NAMES) or {node.name for node in model.graph.all_nodes()}
    model = references.prepared(model)
    if isinstance(reference, ir.Model):
        reference = references.prepared(reference)
    adapter = adapting.Adapter(model)
    feeds, notes = adapter.fitted(inputs), adapter.notes
    diagnosis = Diagnosis(model, runtime, reference, tolerance, progress, names)
    title = diagnosis.reference.title
    if not inputs:
        notes.append("No inputs were given, so one was made up. Real ones may reach farther.")
    diagnosis.run(feeds or diagnosis.made_up())
    notes += [f"{note}: {listed(labels)}." for note, labels in diagnosis.notes.items()]
    compared, beyond = diagnosis.compared, ["Other inputs."]
    if isinstance(runtime, Strict):
        beyond = ["Other inputs, and a GPU's own kernels and fusions."]
    if diagnosis.findings:
        beyond.append("What follows the first fault on an input.")
    shapes = (
        shapes_text((n, getattr(x, "shape", ())) for n, x in each.items())
        for each in compared.values()
    )
    return Report(
        findings=tuple(diagnosis.findings.values()),
        compared=len(compared),
        notes=tuple(notes),
        runtime=str(runtime),
        inputs=tuple(compared),
        shapes=tuple(dict.fromkeys(shapes)),
        not_examined=(*diagnosis.not_examined, *beyond),
        _kinds={"given" if inputs else "made up": len(compared)},
        _sides=(title, "the model"),
    )


def diagnose(
    onnx_model: AnyModel,
    inputs: Iterable[Input] | Input | None = None,
    *,
    runtime: str | Runner = "strict",
    reference: AnyModel | Runner | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Name the first node whose error spoils an output, against another file or another runtime.

    Without a reference, it also names a node that makes a NaN or an infinity from numbers. For an
    int8 file it gives the nodes to exclude from quantization. It needs no torch.

    Args:
        onnx_model: A `ModelProto`, an `ir.Model` or a path.
        inputs: A dict of arrays or a path for each run. Without any, one is made up.
        runtime: What runs the model. "strict" gives every value its declared dtype, as a GPU does.
        reference: Another model or path, which runs on the same runtime, or another runtime for
            the same model. By default, the model in wider floats, or without its quantization.
        rtol: With `atol`, your own test of the outputs, as for `check()`.
        atol: The absolute tolerance.
    """
    chosen, tolerance = get_runtime(runtime), Tolerance(rtol, atol)
    model, other = loading.as_ir(onnx_model), references.loaded(reference)
    return run_diagnosis(model, adapting.labelled(inputs), chosen, other, tolerance, lambda _: None)
