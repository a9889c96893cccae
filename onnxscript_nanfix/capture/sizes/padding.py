"""Models that pad only where a size needs it, at each of their stages, as Swin does.

That makes more paths than a file can have. But padding by 0 changes nothing, so the path that pads
everywhere serves for all.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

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
from onnxscript_nanfix.capture.sizes.trials import Outcome, Trials

# A size that every usual stride and window divides.
_ROUND = 2**12 * 3**3 * 5**2 * 7**2
_FEWEST_BRANCHES, _MOST_CAPTURES = 3, 4
_FITTING = ("pad", "constant_pad_nd", "slice", "narrow", "contiguous", "clone", "alias")


def has_a_remainder(condition: Condition) -> bool:
    return condition.is_branch and condition.expression.has(Mod, PythonMod)


def _on_one_size(conditions: Sequence[Condition]) -> list[Condition]:
    return [each for each in conditions if has_a_remainder(each) and len(each.names) == 1]


def _is_unpadded(condition: Condition) -> bool:
    """Whether a branch has gone as it would for a round size."""
    return condition.holds({condition.names[0]: _ROUND})


def _form(condition: Condition) -> Any:
    """What is the same on one side of a line, whatever the size is computed from."""
    expression = condition.expression
    return condition.source, type(expression), [each for each in expression.args if each.is_number]


def _nearby(point: Point, required: Sequence[Condition], wished: Sequence[Condition]) -> Point:
    """The nearest point at which the most wishes hold."""
    for name in sorted({each.names[0] for each in wished}):
        points = ({**point, name: size} for size in search.sizes(name, (), point) if size)
        allowed = (each for each in points if all_hold(required, each))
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


@dataclasses.dataclass(frozen=True)
class General:
    trace: Trace
    point: Point
    # Those that were seen to go both ways, and to decide only whether to pad.
    lines: set[str | None]

    def capture(
        self, tracer: Tracer, region: Sequence[Condition], point: Point
    ) -> tuple[Trace, Point]:
        """In another region, at a point that pads on all these lines too."""
        padding = (each for each in _on_one_size(self.trace.conditions) if not _is_unpadded(each))
        trace, forms = None, list(map(_form, padding))
        for _ in range(_MOST_CAPTURES - 1):
            met = (trace or self.trace).conditions
            kept = [c for c in met if trace and c.is_branch and c.source not in self.lines]
            own = (each for each in _on_one_size(met) if each.source in self.lines)
            moved = _nearby(point, [*region, *kept], [c if _form(c) in forms else ~c for c in own])
            if trace and (moved == point or trace.ways is None):
                break
            trace = tracer.at(point := moved)
        assert trace is not None
        return trace, point


def _real_branches(
    trials: Trials, space: Space, met: Sequence[Condition], point: Point
) -> set[str | None]:
    """For each axis, the first line whose padding is wrong for a round size, as `4 - n % 4` is."""
    found: dict[str, str | None] = {}
    padding = [each for each in _on_one_size(met) if not _is_unpadded(each)]
    for condition in (each for each in padding if each.names[0] not in found):
        # Later branches may change with this one, unless they would then have to pad.
        earlier = met[: met.index(condition)]
        fixed = [c for c in met if c.is_branch and (c in earlier or c not in padding)]
        others = search.beyond(condition, point, [*space.given, *fixed], met)
        outcome = trials.at(others[0]).outcome if others else None
        is_misfit = outcome is Outcome.RIGHT and not trials.pads_as_eager_does(others[0])
        if is_misfit or outcome in (Outcome.WRONG, Outcome.FAILS):
            found[condition.names[0]] = condition.source
    return set(found.values())


def general_path(
    tracer: Tracer,
    space: Space,
    example: ExportedProgram,
    conditions: Sequence[Condition],
    trials_of: Callable[[ExportedProgram, Point], Trials],
) -> General | None:
    """A capture that pads wherever that does no harm, if it is otherwise like the example's."""
    own = _on_one_size(conditions)
    if len(own) < _FEWEST_BRANCHES:
        return None
    # The branches that must go as in the example.
    kept = [each for each in conditions if each.is_branch and each not in own]
    sides = {(each.source, _is_unpadded(each)) for each in own}
    found, met = None, conditions
    point: Point = space.start
    has_all_unpadded = all((each.source, True) in sides for each in own)
    for padded in [False] * (not has_all_unpadded) + [True] * _MOST_CAPTURES:
        wished = [~each if _is_unpadded(each) == padded else each for each in _on_one_size(met)]
        moved = _nearby(point, [*space.given, *kept], wished)
        if moved == point:
            continue
        trace = tracer.at(point := moved)
        if trace.ways is None or len(trace.ways.sessions) > 1:
            return None
        captured, met = trace.ways.sessions[0].captured, trace.conditions
        assert captured is not None
        lost = {each.source for each in kept} - {each.source for each in met}
        if lost or _outline(captured) != _outline(example):
            return None
        sides |= {(each.source, _is_unpadded(each)) for each in _on_one_size(met)}
        if padded and (real := _real_branches(trials_of(captured, point), space, met, point)):
            kept += [each for each in own if each.source in real]
            found, met, point = None, conditions, space.start
        elif padded:
            lines = {line for line, is_unpadded in sides if (line, not is_unpadded) in sides}
            found = General(trace, point, lines - {each.source for each in kept})
    return found
