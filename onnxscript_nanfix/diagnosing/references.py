"""What a model is compared with: itself in wider floats, another runtime, or another file."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxscript_nanfix.comparing import feeding, pairing, parts
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.noise import seeded
from onnxscript_nanfix.comparing.pairing import Pairs
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.files import loading
from onnxscript_nanfix.graphs.typing import flattened
from onnxscript_nanfix.runtimes import Feeds, Runtime, misfit
from onnxscript_nanfix.runtimes.registry import RUNTIMES, get_runtime, is_runtime


@dataclasses.dataclass(frozen=True)
class Reference:
    model: ir.Model
    runtime: Runtime
    # What a report calls it.
    title: str
    is_another_file: bool = False
    # Its name for each input of the candidate that it has, if it is another file.
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)

    def feeds(self, feeds: Feeds) -> Feeds:
        if not self.is_another_file:
            return feeds
        known, found = {value.name: value for value in self.model.graph.inputs}, {}
        for ours, theirs in self.inputs.items():
            if ours in feeds:
                found[theirs] = parts.fitting(feeds[ours], known[theirs])
                if problem := misfit(found[theirs], known[theirs]):
                    raise ValueError(f"For the reference, {ours!r} {problem}.")
        return found

    def side(self, feeds: Feeds) -> Side:
        return Side(self.model, self.runtime, self.feeds(feeds))

    def pairs(self, candidate: Side, reference: Side, tolerance: Tolerance) -> Pairs:
        if not self.is_another_file:
            return pairing.by_name(candidate.model, reference.model)
        # A subgraph's inputs go by their order.
        inputs = dict(zip(candidate.feeds, reference.feeds, strict=False))
        inputs |= {name: name for name in candidate.feeds if name in reference.feeds}
        if reference.model is self.model:
            inputs = self.inputs
        return pairing.by_all_means(candidate, reference, inputs, tolerance)


def prepared(model: ir.Model) -> ir.Model:
    return seeded(flattened(model))


def loaded(reference: Any) -> ir.Model | Runtime | None:
    if reference is None:
        return None
    if is_runtime(reference):
        return get_runtime(reference)
    if not isinstance(reference, str | os.PathLike | onnx.ModelProto | ir.Model):
        kind = type(reference).__name__
        raise TypeError(f"The reference must be a model, a path or a runtime, not {kind}.")
    if isinstance(reference, str) and not (Path(reference).suffix or Path(reference).exists()):
        raise ValueError(
            f"The reference {reference!r} is no file, and none of the runtimes "
            f"{', '.join(RUNTIMES)}."
        )
    return loading.as_ir(reference)


def _inputs(model: ir.Model, other: ir.Model) -> dict[str, str]:
    ours, theirs = feeding.required(model), feeding.required(other)
    names = [str(value.name) for value in model.graph.inputs]
    if theirs.keys() <= set(names):
        return {str(v.name): str(v.name) for v in other.graph.inputs if v.name in names}
    if len(ours) != len(theirs):
        raise ValueError(f"The model takes {list(ours)}, but the reference takes {list(theirs)}.")
    return dict(zip(ours, theirs, strict=True))


def of_a_file(
    model: ir.Model, other: ir.Model, runtime: Runtime
) -> tuple[Reference, list[str], list[str]]:
    """Leaves both models with the outputs that correspond, in one order.

    Also gives those that only the model has, and those that it lacks.
    """
    ours, theirs = ({str(v.name): v for v in each.graph.outputs} for each in (model, other))
    shared, added, missing = [name for name in ours if name in theirs], [], []
    if len(shared) == len(ours) or (shared and len(ours) != len(theirs)):
        model.graph.outputs[:] = [ours[name] for name in shared]
        other.graph.outputs[:] = [theirs[name] for name in shared]
        added, missing = ([name for name in each if name not in shared] for each in (ours, theirs))
    elif len(model.graph.outputs) != len(other.graph.outputs):
        raise ValueError(f"The model gives {list(ours)}, but the reference gives {list(theirs)}.")
    return Reference(other, runtime, "the reference", True, _inputs(model, other)), added, missing
