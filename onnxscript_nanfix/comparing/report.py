"""What `check()` and `diagnose()` return."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.comparing.comparer import Mismatch
from onnxscript_nanfix.files import saving

_SCOPE = ("runtime", "inputs", "shapes", "not_examined", "ignored")
_MOST_ALIKE, _LONGEST_LIST = 3, 240


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Finding:
    """One fault, from `check()` or `diagnose()`. What isn't known of it is None or empty.

    Attributes:
        op: torch's operator, such as "aten.add.Tensor", or without torch the type of the ONNX
            node. None if the fault couldn't be placed.
        node: The name of the ONNX node.
        reference_node: The name of that node in the reference, if that is another file.
        ranges: The ranges of the node's inputs.
        source: The innermost "file:line" outside torch.
        module: The path of the submodule, and "" for the model itself.
        input: A description of the input that shows it.
        inputs: That input's tensors, by name.
        expected: The reference's value, or its dtype or shape if those differ. It is that at
            the guilty operator if `check()` has run that in eager, and else that at the output.
        actual: The same from the model.
        stage: The step at fault: "capture", "decomposition", "translation", "export optimizer",
            "runtime optimizer" or "kernel".
        costs: In an int8 file, how far each node alone takes the outputs, the dearest first. 1 is
            as far as they may go.
        fix: What cures it: the name of a fix, a call of `export()`, `repair()` or `to_float16()`,
            or `nodes_to_exclude=[...]`. None if no remedy is known.
        effect: What it does to the model's outputs, and why it couldn't be placed if it couldn't.
    """

    op: str | None = None
    node: str | None = None
    reference_node: str | None = None
    ranges: dict[str, str] = dataclasses.field(default_factory=dict)
    source: str | None = None
    module: str | None = None
    input: str
    inputs: dict[str, Any] = dataclasses.field(repr=False)
    expected: Any
    actual: Any
    stage: str | None = None
    costs: dict[str, float] = dataclasses.field(default_factory=dict)
    fix: str | None = None
    effect: str

    _mismatch: Mismatch | None = dataclasses.field(default=None, repr=False)
    # Otherwise the values are those at the output, which the effect has.
    _is_at_the_operator: bool = dataclasses.field(default=False, repr=False)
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
        values = f"eager gives {self.expected}, ONNX gives {self.actual}"
        rows = {
            "node": self.node,
            "against": self.reference_node and f"{self.reference_node} of the reference",
            "source": self.source,
            "module": "the model itself" if self.module == "" else self.module,
            "input": self.input,
            "ranges": listed([f"{name} is {span}" for name, span in self.ranges.items()], 4),
            "values": values if self._is_at_the_operator else None,
            "effect": self.effect,
            "costs": listed([f"{name} {cost:.2g}" for name, cost in self.costs.items()], 8),
            "stage": self.stage,
            "fix": self._remedy if self.op else None,
        }
        return ((name, value) for name, value in rows.items() if value)


def _json_value(value: Any) -> Any:
    # JSON has no NaN or infinity.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def listed(labels: Sequence[str], most: int = 3, separator: str = ";") -> str:
    """The first few, and no more than fit into some lines."""
    lengths = itertools.accumulate(map(len, labels[:most]))
    shown = list(labels[: max(1, sum(length <= _LONGEST_LIST for length in lengths))])
    if len(shown) < len(labels):
        shown.append(f"and {len(labels) - len(shown)} more")
    return f"{separator} ".join(shown)


def shapes_text(shapes: Iterable[tuple[str, Sequence[int]]], between: str = "") -> str:
    """With the many tensors of one shape that a cache has as one entry."""
    names = collections.defaultdict(list)
    shapes = [(name, tuple(shape)) for name, shape in shapes]
    for name, shape in shapes:
        names[shape].append(name)
    entries = []
    for name, shape in shapes:
        if len(names[shape]) <= _MOST_ALIKE:
            entries.append(f"{name} {between}{list(shape)}")
        elif name == names[shape][0]:
            entries.append(f"{name} and {len(names[shape]) - 1} more {between}{list(shape)}")
    return listed(entries, 8, ",")


def never_filled(outputs: Sequence[str], filled: Collection[int]) -> str | None:
    names = [repr(name) for position, name in enumerate(outputs) if position not in filled]
    return f"Outputs that were always empty or all NaN: {listed(names)}." if names else None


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
    # What the reference and the candidate are called.
    _sides: tuple[str, str] = dataclasses.field(default=("eager", "the export"), repr=False)

    @property
    def ok(self) -> bool:
        """Whether something was compared, and all of it matched."""
        return self.compared > 0 and not self.findings

    def to_json(self) -> str:
        """The same fields, but for each finding's `inputs`."""
        fields = (each.name for each in dataclasses.fields(Finding))
        names = [name for name in fields if name != "inputs" and not name.startswith("_")]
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
        inputs, (reference, candidate) = counted(self.compared, "input"), self._sides
        if self.ok:
            but = ", apart from what was ignored" * bool(self.ignored)
            text = Text(f"{candidate.capitalize()} matches {reference} on {inputs}{but}.", "green")
        elif self.findings:
            count = counted(len(self.findings), "finding")
            text = Text(
                f"{candidate.capitalize()} differs from {reference}: {count} on {inputs}.", "red"
            )
        else:
            text = Text(f"Nothing was compared, so nothing is known about {candidate}.", "red")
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
