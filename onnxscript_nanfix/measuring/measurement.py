"""Find a runtime's faults, then the cheapest cure of each that holds on it."""

from __future__ import annotations

import contextlib
import dataclasses
import platform
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.comparing.comparer import Tolerance, compare
from onnxscript_nanfix.guards._declaration import WITNESSES
from onnxscript_nanfix.guards.rewrites import REWRITES, Rewrite
from onnxscript_nanfix.measuring.probe import Probe, probes
from onnxscript_nanfix.passes.guard import GuardPass
from onnxscript_nanfix.runtimes import Feeds, Runner, Runtime, hanging, isolation
from onnxscript_nanfix.runtimes.registry import Function, get_runtime
from onnxscript_nanfix.targets.target import DTYPES, NO_KERNEL, Fault, Key, Target

CRASH = "it crashes or hangs the runtime"
CONVERTED = "values change on their way in or out"
# What other cures are built from, and so is settled first.
_BLOCKS = """Reshape Not And Or Xor Less Greater LessOrEqual GreaterOrEqual Equal IsNaN Where Abs
    Neg Add Sub Mul Div Clip Max Min Exp Log Sqrt ReduceSum ReduceMax ReduceMin TopK Tanh
    Softplus""".split()
_LOGIC = ("IsNaN", "IsInf", "Or", "Xor")
_MISSING = frozenset(["missing"])
_OF_A_REWRITE = Tolerance(rtol=1e-3, atol=0, precision="float32")


def processor() -> str:
    """The model, with the widest vector extension, since kernels are chosen by it."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    widest = next(
        (f", {name}" for flag, name in (("avx512f", "AVX-512"), ("avx2", "AVX2")) if flag in text),
        "",
    )
    return (model[1] if model else platform.processor() or platform.machine()) + widest


def guarded(model: onnx.ModelProto, target: Target) -> tuple[onnx.ModelProto, list[str]]:
    """The model with every cure, and the names of those that were used."""
    # Without its runtime's name, a target has only the faults that were measured.
    graph, guards = (
        ir.from_proto(model),
        GuardPass(dataclasses.replace(target, runtime=""), lambda _: True),
    )
    guards(graph)
    return ir.to_proto(graph), list(guards.cures)


class Bench:
    """Runs probes on a runtime."""

    def __init__(self, runtime: Runtime, run_all: Callable[..., isolation.Results]) -> None:
        self._runtime, self._run_all = runtime, run_all
        self.errors: list[str] = []
        self.has_answered = False

    def symptoms(self, probe: Probe, model: onnx.ModelProto) -> set[str]:
        """With the runtime's own optimizer on and off."""
        if self._runtime.can_hang and hanging.has_exposed_scatter(model):
            # It is not run, and so is taken to fail.
            return {probe.witness.symptom or "nan"}
        found: set[str] = set()
        plain = self._runtime.unoptimized()
        for runtime in [self._runtime] + [plain] * (plain != self._runtime):
            try:
                found |= probe.symptoms(self._run_all(runtime, model, probe.feeds))
                self.has_answered = True
            except Exception as error:
                self.errors.append(first_line(error))
                return self._refusals(runtime, probe, model)
        return found

    def _refusals(self, runtime: Runtime, probe: Probe, model: onnx.ModelProto) -> set[str]:
        """A kernel that fails only on a special value is there, and has that symptom."""
        feeds = dict(zip(probe.kinds, probe.feeds, strict=True))
        if len(feeds) == 1 or not self._runs(runtime, model, [feeds["finite"]]):
            return set(_MISSING)
        refused = {k for k in ("nan", "inf") if not self._runs(runtime, model, [feeds[k]])}
        return refused or set(_MISSING)

    def _runs(self, runtime: Runtime, model: onnx.ModelProto, inputs: Sequence[Feeds]) -> bool:
        try:
            self._run_all(runtime, model, inputs)
        except Exception:
            return False
        return True

    def is_sound(self, rewrite: Rewrite) -> bool:
        """Whether the runtime, with its optimizer on, gets every witness of a rewrite right."""
        for model, x in rewrite.models():
            (expected,) = np.asarray(ReferenceEvaluator(model).run(None, {"x": x}))
            try:
                ((actual,),) = self._run_all(self._runtime, model, [{"x": x}])
            except Exception:
                return False
            if compare(actual, expected, _OF_A_REWRITE):
                return False
        return True

    def stays_on_device(self, model: onnx.ModelProto) -> bool:
        strict = self._runtime.on_device()
        return strict == self._runtime or self._runs(strict, model, [])


@contextlib.contextmanager
def bench(runtime: Runtime) -> Iterator[Bench]:
    with contextlib.closing(isolation.Worker()) as worker:
        yield Bench(runtime, isolation.run_all if isinstance(runtime, Function) else worker.run_all)


@dataclasses.dataclass
class _Case:
    """One operator in one dtype, with the symptoms of each of its probes."""

    key: Key
    probes: list[Probe]
    shown: list[set[str]]
    crashes: bool

    @property
    def symptoms(self) -> frozenset[str]:
        return frozenset().union(*self.shown)


def _is_beside_the_point(on: Bench, probe: Probe, shown: set[str]) -> bool:
    """A probe with a control counts only for a fault that a cure could get around."""
    if (control := probe.witness.control) is None:
        return False
    twin = Probe(probe.op_type, control, probe.dtype, probe.opset)
    return not shown or on.symptoms(twin, twin.model()) == _MISSING


def _examine(on: Bench, key: Key, tried: list[Probe]) -> _Case:
    before = len(on.errors)
    results = [(each, on.symptoms(each, each.model())) for each in tried]
    results = [each for each in results if not _is_beside_the_point(on, *each)]
    tried, shown = [probe for probe, _ in results], [found for _, found in results]
    is_lacking = any(found == _MISSING and not probe.witness.symptom for probe, found in results)
    if any(each != _MISSING for each in shown) and not is_lacking:
        # The kernel is there, and refuses the very value that a witness is about.
        shown = [
            {probe.witness.symptom} if found and probe.witness.symptom else found
            for probe, found in results
        ]
    is_logic = key[0] in _LOGIC and key[1] != ir.DataType.DOUBLE
    if is_logic and not shown[0] and not on.stays_on_device(tried[0].model()):
        # Every cure that is built from it would send its tensors to the CPU and back.
        shown[0] = set(_MISSING)
    return _Case(key, tried, shown, any("crashed" in each for each in on.errors[before:]))


def _try_fused_is_nan(on: Bench, cases: list[_Case]) -> None:
    """Blame IsNaN where it is right alone and spoils a cure: a compiler may fuse it badly."""
    by_key, nan = {case.key: case for case in cases}, Fault(frozenset(["nan"]))

    def spoils(dtype: ir.DataType, *cured: str) -> bool:
        target = Target("", faults={(op_type, dtype): nan for op_type in cured})
        models = ((each, guarded(each.model(), target)[0]) for each in by_key["Max", dtype].probes)
        return any("finite" in on.symptoms(*each) for each in models)

    for (op_type, dtype), case in by_key.items():
        if op_type == "IsNaN" and spoils(dtype, "Max") and not spoils(dtype, "Max", "IsNaN"):
            case.shown[0].add("nan")


def _cure(on: Bench, case: _Case, known: Target) -> Fault:
    """Try the cures from the cheapest on. Among equals, one that stays on the device wins."""
    failed: frozenset[str] = frozenset()
    best, least = Fault(case.symptoms, uncured=case.symptoms), (len(case.symptoms), False)
    while True:
        fault = Fault(case.symptoms, failed=failed)
        target = dataclasses.replace(known, faults={**known.faults, case.key: fault})
        left: set[str] = set()
        cures: dict[str, None] = {}
        leaves_device = False
        for probe, shown in zip(case.probes, case.shown, strict=True):
            model, used = guarded(probe.model(), target)
            after = on.symptoms(probe, model) if used else shown
            if after == _MISSING and probe.witness.symptom in shown:
                # It still refuses the value that the witness is about.
                after = shown
            # A cure that can't run is worse than the fault.
            left |= after | (case.symptoms if "missing" in after - shown else set())
            cures |= dict.fromkeys(used)
            if used and not after and not on.stays_on_device(model):
                leaves_device |= on.stays_on_device(probe.model())
        if not cures:
            return best if best.cures else dataclasses.replace(best, failed=failed)
        if left <= case.symptoms and (len(left), leaves_device) < least:
            best = Fault(case.symptoms, frozenset(cures), failed, frozenset(left))
            least = len(left), leaves_device
        if least == (0, False):
            return best
        failed |= {next(iter(cures))}


def _keys(only: Collection[str]) -> list[Key]:
    op_types = dict.fromkeys([*_BLOCKS, *sorted(WITNESSES.keys() & only)])
    order = sorted(DTYPES.values(), key=lambda dtype: dtype != ir.DataType.BOOL)
    return [(op_type, dtype) for dtype in order for op_type in op_types]


def _examine_all(
    on: Bench, only: Collection[str], progress: Callable[[str], None]
) -> tuple[list[_Case], dict[Key, str]]:
    cases, untested, converted = [], {}, set()
    for key in _keys(only):
        if not (tried := probes(*key)):
            continue
        if key[1] not in converted:
            progress(f"trying {key[0]} in {key[1].numpy()}")
            case = _examine(on, key, tried)
            # No kernel can be judged through a conversion that spoils what Reshape only moves.
            if key[0] != "Reshape" or not case.symptoms - _MISSING or key[1] == ir.DataType.FLOAT:
                cases.append(case)
                continue
            converted.add(key[1])
        untested[key] = CONVERTED
    _try_fused_is_nan(on, cases)
    return cases, untested


def _settle(
    on: Bench, target: Target, cases: Sequence[_Case], progress: Callable[[str], None]
) -> Target:
    faults, untested = dict(target.faults), dict(target.untested)
    for case in cases:
        progress(f"curing {case.key[0]} in {case.key[1].numpy()}")
        fault = _cure(on, case, dataclasses.replace(target, faults=faults, untested=untested))
        if "missing" in fault.uncured:
            # No answer is no wrong answer.
            untested[case.key] = CRASH if case.crashes else NO_KERNEL
            fault = dataclasses.replace(
                fault, symptoms=fault.symptoms - _MISSING, uncured=fault.uncured - _MISSING
            )
        faults[case.key] = fault
        faults = {key: each for key, each in faults.items() if each.symptoms}
    return dataclasses.replace(target, faults=faults, untested=untested)


def shows_symptoms(runtime: Runtime, op_types: Collection[str]) -> bool:
    """Whether a measurement would find a fault in these operators. It is far quicker than one."""
    with bench(runtime) as on:
        tried = (p for op in op_types for dtype in DTYPES.values() for p in probes(op, dtype))
        return any(on.symptoms(each, each.model()) - {"missing", "digits"} for each in tried)


def run_measurement(
    runtime: Runtime,
    progress: Callable[[str], None] = lambda _: None,
    only: Collection[str] = WITNESSES,
) -> Target:
    """Of the operators in `only`, and of those that cures are built from."""
    target = Target(str(runtime), runtime.name, runtime.version, processor())
    with bench(runtime) as on:
        cases, untested = _examine_all(on, only, progress)
        ran = {case.key for case in cases if any(each != _MISSING for each in case.shown)}
        if not on.has_answered:
            raise ValueError(f"{runtime} ran no model at all: {on.errors[0]}")

        def is_curable(case: _Case) -> bool:
            # A gap in bfloat16 is left, since the model may be meant for another device.
            dtype = case.key[1]
            has_dtype = not dtype.is_floating_point() or any(
                (op, dtype) in ran for op in ("Add", "Mul", "Neg")
            )
            return "missing" not in case.symptoms or (has_dtype and dtype != ir.DataType.BFLOAT16)

        faulty = [case for case in cases if case.symptoms]
        untested |= {c.key: CRASH if c.crashes else NO_KERNEL for c in faulty if not is_curable(c)}
        faulty = list(filter(is_curable, faulty))
        faults = {case.key: Fault(case.symptoms) for case in faulty}
        sound = frozenset(each.name for each in REWRITES if on.is_sound(each))
        target = dataclasses.replace(target, faults=faults, untested=untested, sound_rewrites=sound)
        return _settle(on, target, faulty, progress)


def measure(runtime: str | Runner) -> Target:
    """Find what a runtime gets wrong on this machine, and which guards hold on it.

    Give the result, or the path that you `.save()` it to, as `target=`. Printing it shows a table.

    Args:
        runtime: A name, as for `check()`, or a function `(model, feeds) -> outputs` that takes an
            `onnx.ModelProto` and a dict of arrays. If it raises, the operator has no kernel.

    Raises:
        ValueError: For an unknown runtime, or one that runs no model at all.
    """
    return run_measurement(get_runtime(runtime))
