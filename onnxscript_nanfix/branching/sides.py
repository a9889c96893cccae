"""The regions that are still to be explored, and those that a run of the model opens."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import sympy

from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.branching.solving import Solver
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.branching.tree import Raise, Region
from onnxscript_nanfix.capture import failures
from onnxscript_nanfix.capture.capturing import Stopped
from onnxscript_nanfix.capture.conditions import (
    Condition,
    Kind,
    Point,
    on_sizes,
    remainders_in,
    value_at,
    variable,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Side:
    """The other side of the last condition of its region."""

    region: Region
    # What to keep if that can be done, so that only one thing changes.
    wished: Sequence[Condition] = ()
    point: Point | None = None
    # The lowest goes first, once all have a point.
    rank: tuple[int, ...] = ()

    def ranked(self, point: Point, space: Space) -> Side:
        """Small sizes and round ones come last. A capture of others may serve them too."""
        remainders = {x for each in self.wished for x in remainders_in(each.expression)}
        rank = space.halvings(point), sum(not value_at(each, point) for each in remainders)
        return dataclasses.replace(self, point=point, rank=rank)


def by_factors(condition: Condition) -> list[Condition]:
    """That a tensor has elements is a condition on each axis, whose other sides are unalike."""
    expression = condition.expression
    if not (isinstance(expression, sympy.Ne | sympy.Gt) and expression.rhs == 0):
        return [condition]
    factors = sympy.Mul.make_args(expression.lhs)
    if not all(each.is_nonnegative for each in factors):
        return [condition]
    parts = (sympy.Ne(each, 0) for each in factors if each.free_symbols)
    return [dataclasses.replace(condition, expression=each) for each in parts]


def split(region: Region, met: Sequence[Condition], solver: Solver) -> tuple[Region, list[Side]]:
    """What is left of a region where Python's conditions hold, and the sides beyond them."""
    own, sides = [each for each in met if each.is_of_python], []
    # A model that pads where a size needs it does the most where no size is round.
    remainders = sorted({x for each in own for x in remainders_in(each.expression)}, key=str)
    wished = [*(Condition(sympy.Ne(each, 0)) for each in remainders), *on_sizes(met)]
    for condition in (part for each in own for part in by_factors(each)):
        other = (*region, ~condition)
        if not solver.is_empty(other, is_bounded=False):
            sides.append(Side(other, wished))
            region = (*region, condition)
    return region, sides


def until(stop: Stopped, region: Region, point: Point, space: Space) -> list[Condition]:
    """The conditions under which a capture fails. Beyond an operator's last one, it may not."""
    met = space.conditions(stop.conditions, stop.symbols)
    met = [each for each in met if each.decision or each.holds(point)]
    # Sizes that clash here broadcast where one is 1. That is not worth a look for all.
    sizes: Sequence[sympy.Basic] = ()
    if met and not met[-1].is_of_python:
        met[-1] = clash = dataclasses.replace(met[-1], kind=Kind.FIXED)
        are_axes = all(x.is_Symbol for x in clash.expression.args) and 0 not in point.values()
        if isinstance(clash.expression, sympy.Ne) and (are_axes or clash in region):
            sizes = clash.expression.args
    if stop.is_in_operator and met and len(met[-1].names) == 1 and 0 not in point.values():
        sizes = sizes or list(map(variable, met[-1].names & point.keys()))
    longer = (Condition(sympy.Ne(each, 1), met[-1].source, Kind.FIXED) for each in sizes)
    return [*met, *(each for each in longer if each.holds(point))]


def after(stop: Stopped, point: Point) -> Raise:
    if not failures.is_eagers(stop.error):
        return Raise(f"torch.export stops there ({first_line(root_cause(stop.error))})")
    is_certain = stop.is_in_operator and all(each.is_of_python for each in stop.conditions)
    return Raise(is_checked=not (is_certain and 0 in point.values()))
