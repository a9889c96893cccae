"""What `export()` tells the user about sizes, values and state."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnxscript_nanfix import assembling
from onnxscript_nanfix.capture.sizes import search
from onnxscript_nanfix.capture.sizes.conditions import all_hold
from onnxscript_nanfix.capture.sizes.paths import Gap, Leaf, Plan
from onnxscript_nanfix.capture.values.deciding import Decision
from onnxscript_nanfix.passes.state import next_values
from onnxscript_nanfix.ways import ValueChecks

_MOST_LISTED = 3
# The frames from a warning up to the caller of `export()`.
_TO_THE_USER = 5


def _bound(plan: Plan, leaf: Leaf) -> str | None:
    """A `Dim` around the example's size that keeps one axis out of a gap."""
    assert plan.space is not None
    start, given = plan.space.start, plan.space.given
    for name in leaf.region[-1].names:
        own = [each for each in (*given, *leaf.region) if each.names == [name]]
        if leaf.region[-1] not in own:
            continue
        refused = [n for n in search.sizes(name, own, start) if all_hold(own, {name: n})]
        below, above = (
            [n for n in refused if n < start[name]],
            [n for n in refused if n > start[name]],
        )
        ends = {"min": max(below) + 1} if below else {}
        ends |= {"max": min(above) - 1} if above else {}
        if ends and ends.get("max", start[name] + 1) > ends.get("min", 0):
            label = plan.space.labels[name]
            limits = ", ".join(f"{key}={size}" for key, size in ends.items())
            if label.isidentifier():
                return f'Dim("{label}", {limits})'
            return f"Dim.DYNAMIC({limits}) for {label}"
    return None


def _of_gap(plan: Plan, leaf: Leaf) -> str:
    assert isinstance(leaf.outcome, Gap)
    last = leaf.region[-1]
    rewrite = "rewrite that line so that Python decides nothing from the size"
    if not last.is_branch and not last.is_number:
        rewrite = "rewrite that line so that it does the same at every size"
    cure = f"give {bound} in dynamic_shapes, or " if (bound := _bound(plan, leaf)) else ""
    return (
        f"Where {assembling.refused(plan, leaf)}, at {leaf.source}, since "
        f"{leaf.outcome.reason}. To remove the check, {cure}{rewrite}."
    )


def _of_values(source: str, found: tuple[Decision, str]) -> str:
    decision, reason = found
    if decision.is_branch:
        return (
            f"Where the branch at {source} goes the other way, since {reason}. To remove the "
            "check, write it with torch.where or torch.cond."
        )
    return (
        f"Where the value at {source} is not {decision.answer}, since {reason}. To remove the "
        "check, keep it a tensor, or take it with .item() and don't loop over it."
    )


def _listed(sentences: Sequence[str]) -> str:
    left = len(sentences) - _MOST_LISTED
    return " ".join([*sentences[:_MOST_LISTED], *([f"There are {left} more."] if left > 0 else [])])


def warn(plan: Plan, model: ir.Model, state: Sequence[str], checked: ValueChecks) -> None:
    if gaps := plan.gaps:
        listed = _listed([_of_gap(plan, leaf) for leaf in gaps])
        warnings.warn(f"The ONNX model raises at some sizes. {listed}", stacklevel=_TO_THE_USER)
    if reasons := checked.reasons:
        listed = _listed([_of_values(*each) for each in reasons.items()])
        warnings.warn(f"The ONNX model raises on some values. {listed}", stacklevel=_TO_THE_USER)
    if fixed := assembling.fixed_axes(plan, model):
        warnings.warn(
            f"The model takes only the example's size there, so {', '.join(fixed)} came out fixed.",
            stacklevel=_TO_THE_USER,
        )
    if state:
        outputs = model.graph.outputs
        pairs = (f"{outputs[n].name!r} to {name!r}" for name, n in next_values(model).items())
        warnings.warn(
            "The model keeps state between calls, and an ONNX model can't. It has a last output "
            f"for each new value, which the next call takes as an input: feed {', '.join(pairs)}. "
            "A buffer that is not fed has the value that it had at export.",
            stacklevel=_TO_THE_USER,
        )


def warn_of_unknown_names(
    dynamic_axes: Collection[str], model: ir.Model, own: Sequence[str]
) -> None:
    """`own` has the names that the inputs have in `forward`."""
    names = [str(value.name) for value in (*model.graph.inputs, *model.graph.outputs)]
    known = {*own, *names, *(name.partition(".")[0] for name in names)}
    if unknown := [name for name in dynamic_axes if name not in known]:
        warnings.warn(
            f"dynamic_axes names {', '.join(map(repr, unknown))}, which matches no input or "
            f"output, and so has no effect. The model has {', '.join(names)}.",
            stacklevel=_TO_THE_USER,
        )
