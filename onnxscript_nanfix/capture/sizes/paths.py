"""The paths of a file, and the sizes that each serves."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_nanfix.capture.patching import Session
from onnxscript_nanfix.capture.sizes.conditions import Condition
from onnxscript_nanfix.capture.sizes.space import Space


@dataclasses.dataclass(eq=False)
class Path:
    """One way through the model, translated."""

    program: torch.onnx.ONNXProgram
    session: Session
    # Declared sizes that are false somewhere on this path, though its values are right there.
    false_sizes: set[str] = dataclasses.field(default_factory=set)

    @property
    def signature(self) -> tuple[Any, ...]:
        """What two paths must have in common to be one file."""
        model, exported = self.program.model, self.program.exported_program
        outputs = [(v.type, None if v.shape is None else len(v.shape)) for v in model.graph.outputs]
        assert exported is not None
        return len(model.graph.inputs), outputs, exported.call_spec.out_spec


@dataclasses.dataclass(frozen=True)
class Gap:
    """Sizes that eager may take and that the file must refuse."""

    reason: str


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
    def gaps(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if isinstance(leaf.outcome, Gap)]
