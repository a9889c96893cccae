"""The paths of a file, and the sizes that each serves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.capture import steps
from onnxscript_nanfix.capture.patching import Session
from onnxscript_nanfix.capture.sizes.conditions import Condition
from onnxscript_nanfix.capture.sizes.space import Space
from onnxscript_nanfix.capture.values.deciding import Script
from onnxscript_nanfix.capture.values.exploring import PAST_THE_LIMIT, Ways

# Translates a program that a session has captured.
Translate = Callable[[Session], tuple[torch.onnx.ONNXProgram, Session]]


@dataclasses.dataclass(eq=False)
class Path:
    """One way through the model, translated."""

    program: torch.onnx.ONNXProgram
    session: Session
    # Declared sizes that are false somewhere on this path, though its values are right there.
    false_sizes: set[str] = dataclasses.field(default_factory=set)
    # The ways that other values take at these sizes, and why some scripts have none.
    others: list[Path] = dataclasses.field(default_factory=list)
    gaps: dict[Script, str] = dataclasses.field(default_factory=dict)

    @property
    def ways(self) -> list[Path]:
        return [self, *self.others]

    @property
    def exported(self) -> torch.export.ExportedProgram:
        assert self.program.exported_program is not None
        return self.program.exported_program

    def add_ways(self, ways: Ways, translate: Translate, room: int) -> None:
        """Translate the captures of other ways than this one, up to `room` of them."""
        self.gaps |= ways.gaps
        for session in ways.sessions[1:]:
            found = translated(session, translate, self) if len(self.others) < room else None
            if isinstance(found, Path):
                found.false_sizes = self.false_sizes
                self.others.append(found)
            else:
                self.gaps[session.decider.answers] = found.reason if found else PAST_THE_LIMIT

    @property
    def signature(self) -> tuple[Any, ...]:
        """What two paths must have in common to be one file."""
        graph = self.program.model.graph
        own = graph.outputs[: len(graph.outputs) - len(self.session.decider.decisions)]
        outputs = [(each.type, None if each.shape is None else len(each.shape)) for each in own]
        return len(graph.inputs), outputs, self.exported.call_spec.out_spec


@dataclasses.dataclass(frozen=True)
class Gap:
    """Sizes that eager may take and that the file must refuse."""

    reason: str


def translated(session: Session, translate: Translate, like: Path) -> Path | Gap:
    try:
        path = Path(*translate(session))
    except (steps.Untranslatable, torch.onnx.OnnxExporterError) as error:
        return Gap(f"the model can't be translated there ({first_line(root_cause(error))})")
    if path.signature != like.signature:
        return Gap("the outputs there have another rank, dtype or number")
    return path


@dataclasses.dataclass(frozen=True)
class Leaf:
    """The regions of all leaves are the ways through one tree of decisions."""

    region: Sequence[Condition]
    # None where eager raises.
    outcome: Path | Gap | None

    @property
    def source(self) -> str:
        """The line of the last decision that has one."""
        return next((c.source for c in reversed(self.region) if c.source), "an unknown line")


@dataclasses.dataclass(frozen=True)
class Plan:
    # None without a dynamic axis.
    space: Space | None
    # The example's own path.
    first: Path
    leaves: Sequence[Leaf]

    @property
    def paths(self) -> list[Path]:
        found = (leaf.outcome for leaf in self.leaves if isinstance(leaf.outcome, Path))
        return list(dict.fromkeys([self.first, *found]))

    @property
    def ways(self) -> list[Path]:
        return [way for path in self.paths for way in path.ways]

    @property
    def gaps(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if isinstance(leaf.outcome, Gap)]
