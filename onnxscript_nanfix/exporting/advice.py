"""What `export()` tells the user about sizes, values and state."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnxscript_nanfix.branching.exploring import Exploration
from onnxscript_nanfix.branching.limits import PLAIN_NUMBER
from onnxscript_nanfix.branching.solving import Solver
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.branching.tree import Region
from onnxscript_nanfix.capture.conditions import Condition, variable
from onnxscript_nanfix.exporting import wording
from onnxscript_nanfix.exporting.lowering import Lowered
from onnxscript_nanfix.passes.state import next_values

_MOST_LISTED = 3
# The frames from a warning up to the caller of `export()`.
_TO_THE_USER = 5
_LOOP = (
    "write the loop with scan or while_loop from torch._higher_order_ops, as in "
    "`last, ys = scan(step, first, xs)` for `for x in xs: state, y = step(state, x)`"
)


def _bound(space: Space, region: Region) -> str | None:
    """A `Dim` around the example's size that keeps one axis out of a region."""
    if len(region[-1].names) != 1:
        return None
    (name,), solver = region[-1].names, Solver(space)
    size, start, ends = variable(name), space.start[name], {}
    own = [each for each in region if each.names == {name}]
    for end, side, step in (("min", size < start, 1), ("max", size > start, -1)):
        if point := solver.witness([*own, Condition(side)], is_nearest=True, is_ordinary=False):
            ends[end] = point[name] + step
    if not ends or ends.get("max", start + 1) <= ends.get("min", 0):
        return None
    label, limits = space.labels[name], ", ".join(f"{key}={n}" for key, n in ends.items())
    if label.isidentifier():
        return f'Dim("{label}", {limits})'
    return f"Dim.DYNAMIC({limits}) for {label}"


def _of_sizes(space: Space, region: Region, reason: str) -> str:
    if reason == PLAIN_NUMBER.reason:
        cure = f"{_LOOP}, or give a Dim that allows only a few sizes"
    elif region[-1].is_of_python:
        cure = "rewrite that line so that Python decides nothing from the size"
    else:
        cure = "rewrite that line so that it does the same at every size"
    bound = _bound(space, region)
    promise = f" If you need no such size, say so with {bound} in dynamic_shapes." if bound else ""
    place = f", at {source}" if (source := wording.source_of(region)) else ""
    sizes = wording.of_sizes(region, space.labels)
    return f"Where {sizes}{place}, since {reason}. To remove the check, {cure}.{promise}"


def _of_values(condition: Condition, reason: str) -> str:
    assert condition.decision is not None
    place = f" at {condition.source}" if condition.source else ""
    if condition.is_number:
        return (
            f"Where the value{place} is not {condition.decision.answer}, since {reason}. To remove "
            f"the check, keep it a tensor, take it with .item(), or {_LOOP}."
        )
    return (
        f"Where the branch{place} goes the other way, since {reason}. To remove the check, write "
        "it with torch.where or torch.cond."
    )


def _listed(sentences: Sequence[str], count: int) -> str:
    left = count - _MOST_LISTED
    return " ".join([*sentences[:_MOST_LISTED], *([f"There are {left} more."] if left > 0 else [])])


def warn(found: Exploration, lowered: Lowered) -> None:
    model, refused = lowered.program.model, [(r, x.reason) for r, x in lowered.refusals if x.reason]
    if sizes := [(region, reason) for region, reason in refused if not region[-1].decision]:
        listed = _listed([_of_sizes(found.space, *x) for x in sizes[:_MOST_LISTED]], len(sizes))
        warnings.warn(f"The ONNX model raises at some sizes. {listed}", stacklevel=_TO_THE_USER)
    if values := {
        r[-1].source: _of_values(r[-1], reason) for r, reason in refused if r[-1].decision
    }:
        listed = _listed(list(values.values()), len(values))
        warnings.warn(f"The ONNX model raises on some values. {listed}", stacklevel=_TO_THE_USER)
    if fixed := lowered.fixed_axes:
        warnings.warn(
            f"The model takes only the example's size there, so {', '.join(fixed)} came out fixed.",
            stacklevel=_TO_THE_USER,
        )
    if lowered.state:
        outputs = model.graph.outputs
        pairs = (f"{outputs[n].name!r} to {name!r}" for name, n in next_values(model).items())
        warnings.warn(
            "The model keeps state between calls, and an ONNX model can't. It has a last output "
            f"for each new value, which the next call takes as an input: feed {', '.join(pairs)}. "
            + (
                "A buffer that is not fed has the value that it had at export."
                if any(each.is_initializer() for each in model.graph.inputs)
                else "The first call takes the values that they have in the model."
            ),
            stacklevel=_TO_THE_USER,
        )
    if names := sorted(found.uncarried):
        warnings.warn(
            f"The model changes {', '.join(names)} when it is called, which a file can't "
            "carry: each of its calls starts from the state at export. If a later call needs it, "
            "keep it in a buffer of a fixed shape, or make it an argument and an output.",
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


def warn_of_wide_scores() -> None:
    warnings.warn(
        "The 16-bit attention of this model computes its scores in float32, since they might "
        'overflow. On an NVIDIA GPU, target="cuda" gives the same answers several times faster.',
        stacklevel=_TO_THE_USER,
    )
