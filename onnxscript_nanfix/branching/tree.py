"""A model as a tree of decisions, with a capture or a refusal at each end."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.capture.capturing import Capture
from onnxscript_nanfix.capture.conditions import Condition

# The conditions from the root to some place in a tree.
Region = tuple[Condition, ...]


@dataclasses.dataclass(frozen=True)
class Leaf:
    capture: Capture


@dataclasses.dataclass(frozen=True)
class Raise:
    # Why the file must, where eager may answer. None where nobody expects an answer: the model
    # raises too, a `Dim` rules it out, or no such input could be found.
    reason: str | None = None
    # Whether only other weights lead here.
    is_of_weights: bool = False
    # False where an operator rejects an empty input. The runtime's own kernels deal with that.
    is_checked: bool = True


@dataclasses.dataclass(frozen=True)
class Branch:
    condition: Condition
    then: Tree
    otherwise: Tree


Tree = Leaf | Branch | Raise


def untranslatable(error: BaseException) -> Raise:
    return Raise(f"the model can't be translated there ({first_line(root_cause(error))})")


def branch(condition: Condition, then: Tree, otherwise: Tree) -> Tree:
    """A decision that changes nothing is none."""
    if then == otherwise:
        return then
    if isinstance(then, Raise) and isinstance(otherwise, Raise):
        return max(
            then,
            otherwise,
            key=lambda each: (bool(each.reason), each.is_checked, not each.is_of_weights),
        )
    # Always the same way round, so that equal trees compare equal.
    if str(condition.expression) < str((~condition).expression):
        return Branch(condition, then, otherwise)
    return Branch(~condition, otherwise, then)


def grown(ends: Mapping[Region, Leaf | Raise], depth: int = 0) -> Tree:
    """From the ends of regions that agree in their first conditions."""
    first = next(iter(ends))
    if len(first) == depth:
        return ends[first]
    then = {region: end for region, end in ends.items() if region[depth] == first[depth]}
    otherwise = {region: end for region, end in ends.items() if region not in then}
    if not otherwise:
        return grown(then, depth + 1)
    return branch(first[depth], grown(then, depth + 1), grown(otherwise, depth + 1))


def ends(tree: Tree, region: Region = ()) -> Iterator[tuple[Region, Leaf | Raise]]:
    if isinstance(tree, Branch):
        yield from ends(tree.then, (*region, tree.condition))
        yield from ends(tree.otherwise, (*region, ~tree.condition))
    else:
        yield region, tree


def captures(tree: Tree) -> list[Capture]:
    return list(dict.fromkeys(end.capture for _, end in ends(tree) if isinstance(end, Leaf)))


def with_leaves(tree: Tree, change: Callable[[Leaf], Tree]) -> Tree:
    if isinstance(tree, Branch):
        sides = (with_leaves(each, change) for each in (tree.then, tree.otherwise))
        return branch(tree.condition, *sides)
    return change(tree) if isinstance(tree, Leaf) else tree
