"""What `check()` returns."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.comparing.equality import Mismatch
from onnxscript_nanfix.files import saving

_SCOPE = ("runtime", "inputs", "shapes", "not_examined", "ignored")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Finding:
    """One fault. `op`, `source`, `module` and `stage` are None if it couldn't be placed.

    Attributes:
        op: The operator, such as "aten.add.Tensor". From `diagnose()`, the type of the ONNX node.
        node: From `diagnose()`, the name of that node.
        ranges: From `diagnose()`, the ranges of its inputs.
        source: The innermost "file:line" outside torch.
        module: The path of the submodule, and "" for the model itself.
        input: A description of the input that shows it.
        inputs: That input's tensors, by name.
        expected: Eager's value at the operator, or its dtype or shape if those differ.
        actual: The same from ONNX.
        stage: The step at fault: "capture", "decomposition", "translation", "export optimizer",
            "runtime optimizer" or "kernel".
        fix: The name of a fix, or a call of `export()`, that was tried and cures it. None if no
            remedy is known.
        effect: What it does to the model's outputs, and why it couldn't be placed if it couldn't.
    """

    op: str | None = None
    node: str | None = None
    ranges: dict[str, str] = dataclasses.field(default_factory=dict)
    source: str | None = None
    module: str | None = None
    input: str
    inputs: dict[str, Any] = dataclasses.field(repr=False)
    expected: Any
    actual: Any
    stage: str | None = None
    fix: str | None = None
    effect: str

    _mismatch: Mismatch | None = dataclasses.field(default=None, repr=False)
    _remedy: str = dataclasses.field(default="none is known", repr=False)
    _script: str | None = dataclasses.field(default=None, repr=False)

    def save_reproduction(self, path: str | os.PathLike[str]) -> None:
        """Write a script that shows the fault with torch and ONNX Runtime alone.

        It holds the operator's inputs, and so may hold weights.
        """
        script = self._script
        if script is None:
            raise ValueError("This finding has no reproduction: it is tied to no plain operator.")
        saving.check_destination(Path(path))
        saving.save_atomically(Path(path), lambda scratch: scratch.write_text(script, "utf-8"))

    def _rows(self) -> Iterator[tuple[str, str]]:
        if self.node is not None:
            ranges = "; ".join(f"{name} is {span}" for name, span in self.ranges.items())
            rows = {
                "node": self.node,
                "source": self.source,
                "module": self.module,
                "input": self.input,
            }
            rows |= {"ranges": ranges, "effect": self.effect, "cure": self._remedy}
            yield from ((name, value) for name, value in rows.items() if value)
            return
        if self.op is not None:
            yield "source", self.source or "inside torch"
            yield "module", self.module or "the model itself"
        yield "input", self.input
        if self.op is not None and self.expected is not None:
            yield "values", f"eager gives {self.expected}, ONNX gives {self.actual}"
        yield "effect", self.effect
        if self.op is not None:
            yield "stage", self.stage or "unknown"
            yield "fix", self._remedy


def _json_value(value: Any) -> Any:
    # JSON has no NaN or infinity.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def listed(labels: Sequence[str], most: int = 3) -> str:
    return "; ".join(labels[:most]) + f"; and {len(labels) - most} more" * (len(labels) > most)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What `check()` or `diagnose()` found. `str()` is its text.

    Attributes:
        ok: Whether something was compared and nothing was found.
        findings: The gravest first.
        compared: How many inputs were compared.
        notes: Skipped inputs, the model's own NaNs, and what else is no fault of the export.
        runtime: What ran the model.
        inputs: A description of each input that was compared.
        shapes: Each set of shapes that was tried.
        not_examined: What the verdict doesn't cover.
        ignored: What each name in `ignore=` covered.
    """

    findings: tuple[Finding, ...]
    compared: int
    notes: tuple[str, ...]
    runtime: str = ""
    inputs: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
    not_examined: tuple[str, ...] = ()
    # The findings and the inputs that `ignore` named.
    ignored: tuple[str, ...] = ()

    _kinds: Mapping[str, int] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    _verdicts: tuple[str, str] = dataclasses.field(
        default=("The export matches eager", "The export differs from eager"), repr=False
    )

    @property
    def ok(self) -> bool:
        """Whether something was compared, and all of it matched."""
        return self.compared > 0 and not self.findings

    def to_json(self) -> str:
        """The same fields, but for each finding's `inputs`."""
        names = "op node ranges source module input expected actual stage fix effect".split()
        findings = [{name: _json_value(getattr(f, name)) for name in names} for f in self.findings]
        report = {
            "ok": self.ok,
            "compared": self.compared,
            "findings": findings,
            "notes": self.notes,
        }
        report |= {key: getattr(self, key) for key in _SCOPE}
        return json.dumps(report, indent=2, allow_nan=False)

    def __rich__(self) -> Text:
        inputs = counted(self.compared, "input")
        if self.ok:
            but = ", apart from what was ignored" * bool(self.ignored)
            text = Text(f"{self._verdicts[0]} on {inputs}{but}.", "green")
        elif self.findings:
            count = counted(len(self.findings), "finding")
            text = Text(f"{self._verdicts[1]}: {count} on {inputs}.", "red")
        else:
            text = Text("Nothing was compared, so nothing is known about the export.", "red")
        text = Text().append(text)
        for number, finding in enumerate(self.findings, 1):
            text.append(f"\n\n{number}. {printable(finding.op or 'Not placed')}", "bold")
            for name, value in finding._rows():
                text.append(f"\n   {name:8}", "dim").append(printable(value))
        kinds = ", ".join(f"{count} {kind}" for kind, count in self._kinds.items())
        examined = {"runtime": self.runtime, "inputs": kinds, "shapes": listed(self.shapes, 8)}
        text.append("\n\nExamined", "bold")
        for name, value in examined.items():
            text.append(f"\n   {name:8}", "dim").append(printable(value or "none"))
        notes = [note for note in self.notes if note not in self.not_examined]
        sections = {"Not examined": self.not_examined, "Ignored": self.ignored, "Notes": notes}
        for title, lines in sections.items():
            text.append(f"\n\n{title}" * bool(lines), "bold")
            text.append("".join(f"\n - {printable(line)}" for line in lines))
        return text

    def __str__(self) -> str:
        return self.__rich__().plain
