"""What a check has seen so far, and the report that comes of it."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from onnxscript_nanfix.capture.inputs import Axis, Call
from onnxscript_nanfix.checking import findings, ignoring
from onnxscript_nanfix.comparing.comparer import has_numbers, is_void
from onnxscript_nanfix.comparing.report import (
    Finding,
    Report,
    counted,
    listed,
    never_filled,
    shapes_text,
)

_DIGITS = re.compile(r"\d+")


class Tally:
    def __init__(self, ignore: Sequence[str]) -> None:
        self._ignore = ignore
        self._compared: list[tuple[str, str]] = []
        self._shapes: dict[str, None] = {}
        self._labels: dict[str, list[str]] = collections.defaultdict(list)
        self._skipped: dict[str, list[str]] = collections.defaultdict(list)
        self._ignored: collections.Counter[str] = collections.Counter()
        self._has_numbers = False
        # The positions of the outputs that have had numbers.
        self._filled: set[int] = set()
        self.findings: dict[Any, Finding] = {}
        # By axis, those that were compared.
        self.sizes: dict[Axis, set[int]] = collections.defaultdict(set)
        self.notes: list[str] = []
        self.not_examined: list[str] = []

    def ignores(self, call: Call) -> bool:
        self._ignored[call.kind] += call.kind in self._ignore
        return call.kind in self._ignore

    def skip(self, call: Call, reason: str) -> None:
        # Reasons that differ only in their numbers are listed once.
        alike = (each for each in self._skipped if _DIGITS.sub("", each) == _DIGITS.sub("", reason))
        self._skipped[next(alike, reason)].append(call.label)

    def count(
        self,
        call: Call,
        names: Sequence[str],
        outputs: Sequence[np.ndarray],
        notes: Iterable[str | None],
    ) -> None:
        self._compared.append((call.kind, call.label))
        leaves = zip(names, call.leaves, strict=True)
        self._shapes[shapes_text((n, x.shape) for n, x in leaves if torch.is_tensor(x))] = None
        self._has_numbers |= not is_void(outputs)
        self._filled |= {n for n, each in enumerate(outputs) if has_numbers(each)}
        for position, leaf in enumerate(call.leaves):
            for axis, size in enumerate(getattr(leaf, "shape", ())):
                self.sizes[position, axis].add(size)
        for note in filter(None, notes):
            self._labels[note].append(call.label)

    def report(self, runtime: str, outputs: Sequence[str]) -> Report:
        kept, ignored = [], []
        for finding in sorted(self.findings.values(), key=findings.rank):
            if name := next((n for n in self._ignore if ignoring.covers(n, finding)), None):
                ignored.append(f"{name}: {finding.op} at {finding.source}, on {finding.input}")
            else:
                kept.append(finding)
        ignored += [
            f"{kind}: {counted(n, 'input')}, not run" for kind, n in (+self._ignored).items()
        ]
        unused = [n for n in self._ignore if not any(each.startswith(f"{n}: ") for each in ignored)]
        skipped = [f"{reason}: {listed(labels)}." for reason, labels in self._skipped.items()]
        notes = [f"{note}: {listed(labels)}." for note, labels in self._labels.items()]
        if self._compared and (never := never_filled(outputs, self._filled)):
            self.not_examined.append(never)
        if not (self._has_numbers or kept):
            self._compared = []
        return Report(
            findings=tuple(kept),
            compared=len(self._compared),
            notes=(*self.notes, *notes, *skipped),
            runtime=runtime,
            inputs=tuple(label for _, label in self._compared),
            shapes=tuple(self._shapes),
            not_examined=(*skipped, *self.not_examined),
            ignored=(*ignored, *(f"{name}: nothing to ignore" for name in unused)),
            _kinds=collections.Counter(kind for kind, _ in self._compared),
        )
