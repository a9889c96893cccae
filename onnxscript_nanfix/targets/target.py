"""`Target`."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.guards._declaration import costly
from onnxscript_nanfix.targets import kernels, presumed

DTYPES = {
    "float32": ir.DataType.FLOAT,
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
    "float64": ir.DataType.DOUBLE,
    "bool": ir.DataType.BOOL,
    "int32": ir.DataType.INT32,
    "int64": ir.DataType.INT64,
}
NO_KERNEL = "there is no kernel"
# An operator and a dtype.
Key = tuple[str, ir.DataType]


@dataclasses.dataclass(frozen=True)
class Fault:
    """How a runtime fails on one operator in one dtype."""

    # Some of `guards._declaration.SYMPTOMS`.
    symptoms: frozenset[str] = frozenset()
    # The names of the cures that held, and of those that were tried and didn't.
    cures: frozenset[str] = frozenset()
    failed: frozenset[str] = frozenset()
    # The symptoms that remain after the best cure.
    uncured: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True, repr=False)
class Target:
    """The faults of a runtime on one machine. `measure()` makes it, and `str()` is its table."""

    name: str
    runtime: str = ""
    version: str = ""
    processor: str = ""
    faults: Mapping[Key, Fault] = dataclasses.field(default_factory=dict, hash=False)
    # With the reason for each.
    untested: Mapping[Key, str] = dataclasses.field(default_factory=dict, hash=False)
    # The names of those in `guards/rewrites.py` that its optimizer was seen to get right.
    sound_rewrites: frozenset[str] = frozenset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. `target=` and `--target` take the path."""
        from onnxscript_nanfix.targets import storage

        storage.save(self, Path(path))

    @functools.cached_property
    def assumed(self) -> dict[Key, Fault]:
        """The faults, with those of float32 taken to hold in each dtype that wasn't tested."""
        found = {}
        for op_type, dtype in self.untested:
            if dtype.is_integer():
                continue
            known = self.faults.get((op_type, ir.DataType.FLOAT), Fault())
            symptoms = known.symptoms - {"missing", "digits"} | known.symptoms & costly(
                op_type, dtype
            )
            if symptoms := symptoms - known.uncured:
                found[op_type, dtype] = Fault(symptoms, failed=known.failed)
        found |= self.faults
        # Too few digits are left in float16 for a witness to show what its float32 kernel loses.
        for (op_type, dtype), known in self.faults.items():
            half = op_type, ir.DataType.FLOAT16
            if dtype == ir.DataType.FLOAT and (
                lost := known.symptoms & costly(*half) - known.uncured
            ):
                own = found.get(half, Fault())
                found[half] = dataclasses.replace(own, symptoms=own.symptoms | lost)
        return found

    @functools.cached_property
    def _symptoms(self) -> dict[tuple[str, ir.DataType | None, str], set[str]]:
        """By operator, dtype and what it takes to cure them: "always", "costly" or "seen"."""
        drifting = [
            dtype
            for (op_type, dtype), fault in self.assumed.items()
            if op_type == "ReduceSum" and "digits" in fault.symptoms - fault.uncured
        ]
        measured = [(*key, each) for key, fault in self.assumed.items() for each in fault.symptoms]
        found: dict[tuple[str, ir.DataType | None, str], set[str]] = {}
        for op_type, dtype, symptom in (
            *measured,
            *presumed.faults(self.runtime, measured, drifting),
        ):
            when = "costly" if symptom in costly(op_type, dtype) else "always"
            for each in (dtype, None):
                key = op_type, each, "seen" if symptom == "tail" else when
                found.setdefault(key, set()).add(symptom)
        return found

    def symptoms(
        self, op_type: str, dtype: ir.DataType | None, *, exact: bool = False, seen: bool = False
    ) -> set[str]:
        """Those to cure in one dtype, or for None in any. `seen`: a small error would show."""
        found = set(self._symptoms.get((op_type, dtype, "always"), ()))
        if exact or seen:
            found.update(self._symptoms.get((op_type, dtype, "costly"), ()))
        if seen:
            found.update(self._symptoms.get((op_type, dtype, "seen"), ()))
        return found

    def has_kernel(self, op_type: str, dtype: ir.DataType, opset: int) -> bool:
        """Few integer kernels are measured, so any target lacks those that the default one does."""
        is_missing = dtype.is_floating_point() and self.untested.get((op_type, dtype)) == NO_KERNEL
        return not is_missing and kernels.exists(op_type, dtype, opset)

    @property
    def fuses_norms(self) -> bool:
        """Whether a norm that is written by hand runs as one kernel, which has no Sqrt node."""
        return any(f"ONNX Runtime, {x}ExecutionProvider" in self.runtime for x in ("CPU", "CUDA"))

    @property
    def takes_any_heads(self) -> bool:
        """Whether its Attention is known to take heads that are packed or shared."""
        known = {f"ONNX Runtime, {x}ExecutionProvider" for x in ("CPU", "CUDA")}
        return known.issuperset(self.runtime.split("; "))

    @property
    def is_cuda(self) -> bool:
        """Whether the file is for ONNX Runtime's CUDA provider alone, and may rest on it."""
        return self.runtime == "ONNX Runtime, CUDAExecutionProvider"

    @property
    def computes_with_shapes(self) -> bool:
        """Whether a size can be an operand like any other. Some runtimes keep it symbolic."""
        return {"TVM", "tract"}.isdisjoint(self.runtime.split("; "))

    @property
    def takes_defaults(self) -> bool:
        """Whether an input that has a default can be fed. Some take it for a constant."""
        return {"ONNX Runtime Web", "OpenVINO", "TVM", "tract"}.isdisjoint(self.runtime.split("; "))

    def _fault(self, op_type: str, dtype: ir.DataType | None) -> Fault:
        return Fault() if dtype is None else self.assumed.get((op_type, dtype), Fault())

    def failed(self, op_type: str, dtype: ir.DataType | None) -> frozenset[str]:
        return self._fault(op_type, dtype).failed

    def uncured(self, op_type: str, dtype: ir.DataType | None) -> frozenset[str]:
        return self._fault(op_type, dtype).uncured

    def cell(self, key: Key) -> str:
        if (fault := self.faults.get(key)) is None:
            return "untested" if key in self.untested else ""
        return ", ".join(each + "!" * (each in fault.uncured) for each in sorted(fault.symptoms))

    def __rich__(self) -> Table:
        title = printable(f"{self.runtime} {self.version}".strip() + f", on {self.processor}")
        lines = ["Other operators were right. Every symptom without a ! has a cure that holds."]
        if uncured := sorted({key[0] for key, fault in self.faults.items() if fault.uncured}):
            lines.append(f"Nothing cures: {', '.join(uncured)}.")
        for name, dtype in DTYPES.items():
            reasons = {
                op: why for (op, each), why in sorted(self.untested.items()) if each == dtype
            }
            for why in sorted(set(reasons.values())):
                names = ", ".join(op for op in reasons if reasons[op] == why)
                lines.append(f"Not tested in {name}, since {why}: {names}.")
        caption = Text("\n".join(map(printable, lines)))
        faulty = {dtype for _, dtype in self.faults}
        shown = {name: d for name, d in DTYPES.items() if d in faulty or not d.is_integer()}
        table = Table("Operator", *shown, title=Text(title), caption=caption, box=None)
        table.title_justify = table.caption_justify = "left"
        table.min_width = 80
        for op_type in sorted({op_type for op_type, _ in self.faults}):
            cells = (self.cell((op_type, dtype)) for dtype in shown.values())
            table.add_row(Text(printable(op_type)), *cells)
        return table

    def __str__(self) -> str:
        console = Console(width=100, color_system=None)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    def __repr__(self) -> str:
        return f"<Target {self.name!r} with {len(self.faults)} faults>"


def _merged(faults: Sequence[Fault]) -> Fault:
    def of_any(sets: Iterable[frozenset[str]]) -> frozenset[str]:
        return frozenset().union(*sets)

    cured = of_any(each.symptoms - each.uncured for each in faults)
    symptoms = of_any(each.symptoms for each in faults)
    # Where nothing holds on one runtime, the others still get their cure.
    failed = of_any(each.failed for each in faults if each.cures or not cured)
    return Fault(symptoms, of_any(each.cures for each in faults) - failed, failed, symptoms - cured)


def union(name: str, targets: Sequence[Target]) -> Target:
    """A target that guards whatever any of these gets wrong."""

    def listed(field: str) -> str:
        items = (item for each in targets for item in getattr(each, field).split("; "))
        return "; ".join(dict.fromkeys(filter(None, items)))

    runtime, version, processor = map(listed, ("runtime", "version", "processor"))
    first, *others = [each for each in targets if each.runtime]
    untested = {k: why for k, why in first.untested.items() if all(k in t.untested for t in others)}
    keys = {key for each in targets for key in (each.faults if each.runtime else each.assumed)}
    faults = {k: _merged([t.assumed[k] for t in targets if k in t.assumed]) for k in keys}
    sound = first.sound_rewrites.intersection(*(each.sound_rewrites for each in others))
    return Target(name, runtime, version, processor, faults, untested, sound)


def including(target: Target, other: Target) -> Target:
    """A target that also guards another's faults. What its own runtime can't run stays untested."""
    return dataclasses.replace(union(target.name, [target, other]), untested=target.untested)
