"""Models that pad only where a size needs it, at each of their stages, as Swin does.

That makes more paths than a file can have. But padding by 0 changes nothing, so the path that pads
everywhere serves for all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._sympy.functions import Mod, PythonMod

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import programs
from onnxscript_nanfix.capture.calls import packet_name, pytree
from onnxscript_nanfix.capture.sizes import search
from onnxscript_nanfix.capture.sizes.conditions import Condition, Point, all_hold
from onnxscript_nanfix.capture.sizes.space import Space
from onnxscript_nanfix.capture.sizes.tracing import Trace, Tracer

# A size that every usual stride and window divides.
_ROUND = 2**12 * 3**3 * 5**2 * 7**2
_FEWEST_BRANCHES, _MOST_CAPTURES = 3, 3
_FITTING = ("pad", "constant_pad_nd", "slice", "narrow", "contiguous", "clone", "alias")


def is_on_a_remainder(condition: Condition) -> bool:
    return (
        condition.is_branch
        and len(condition.names) == 1
        and condition.expression.has(Mod, PythonMod)
    )


def _unpadded(conditions: Sequence[Condition]) -> list[Condition]:
    """The branches that have gone as they would for a round size."""
    return [c for c in conditions if is_on_a_remainder(c) and c.holds({c.names[0]: _ROUND})]


def _awkward(space: Space, conditions: Sequence[Condition], point: Point) -> Point:
    """A point nearby at which as many as can be go the other way, and all other branches as now."""
    kept = [*space.given, *(c for c in conditions if c.is_branch and not is_on_a_remainder(c))]
    unpadded = _unpadded(conditions)
    wished = [~c if c in unpadded else c for c in conditions if is_on_a_remainder(c)]
    for name in {each.names[0] for each in unpadded}:
        sizes = (n for n in search.sizes(name, (), point) if n >= space.start[name])
        allowed = [p for p in ({**point, name: n} for n in sizes) if all_hold(kept, p)]
        point = max(allowed, key=lambda p: sum(each.holds(p) for each in wished), default=point)
    return point


def _outline(program: ExportedProgram) -> list[Any]:
    """Each operator with its line and its constants, but for those that only fit a size."""

    def described(node: Node) -> Any:
        leaves = pytree.tree_leaves((node.args, node.kwargs))
        constants = [None if isinstance(each, Node) else each for each in leaves]
        return node.target, constants, _upstream.source_line(node.meta.get("stack_trace"))

    return [
        described(n) for n in programs.operators(program) if packet_name(n.target) not in _FITTING
    ]


def _other_lines(conditions: Sequence[Condition]) -> set[str | None]:
    return {each.source for each in conditions if each.is_branch and not is_on_a_remainder(each)}


def general_path(
    tracer: Tracer,
    space: Space,
    example: torch.export.ExportedProgram,
    conditions: Sequence[Condition],
) -> tuple[Trace, Point] | None:
    """A capture that pads everywhere, if it differs from the example's in nothing else."""
    if sum(map(is_on_a_remainder, conditions)) < _FEWEST_BRANCHES:
        return None
    point: Point
    found, point, met = None, space.start, conditions
    for _ in range(_MOST_CAPTURES):
        if not _unpadded(met) or (moved := _awkward(space, met, point)) == point:
            break
        trace = tracer.at(point := moved)
        if trace.ways is None or len(trace.ways.sessions) > 1:
            return None
        captured, met = trace.ways.sessions[0].captured, trace.conditions
        assert captured is not None
        if _outline(captured) != _outline(example) or _other_lines(conditions) - _other_lines(met):
            return None
        found = trace, point
    return found
