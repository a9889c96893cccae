"""The example at other sizes of its dynamic axes."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir
import torch

from onnxscript_nanfix.capture.inputs import Axis, Call, mask_values, resized
from onnxscript_nanfix.checking.candidate import Candidate
from onnxscript_nanfix.comparing.report import shapes_text

_Plan = dict[Axis, int]


@dataclasses.dataclass(frozen=True)
class Bounds:
    low: float = 1
    high: float = math.inf


@dataclasses.dataclass(frozen=True)
class _Tie:
    """In the example, a mask is as long as a cache and the new tokens together."""

    whole: Axis
    past: list[Axis]
    new: Axis


def _evaluated(dim: ir.SymbolicDim, sizes: Mapping[str, int]) -> int | None:
    try:
        value = dim.evaluate(sizes)
    except ValueError:
        return None  # A name need not be an expression.
    return value if isinstance(value, int) else None


def at_sizes(example: Call, plan: _Plan, hints: Sequence[str], labels: Sequence[str]) -> Call:
    """With these lengths of its tensors' axes. A hint may say that a tensor is a mask."""
    tensors = {}
    for position in sorted({position for position, _ in plan}):
        x = example.leaves[position]
        blend = x.is_floating_point() and not mask_values(hints[position], x)
        for axis in (axis for at, axis in plan if at == position):
            x = resized(x, axis, plan[position, axis], blend=blend)
        if blend and x.numel() and (x == x.flatten()[0]).all():
            # An example of zeros would show no difference between any two branches.
            x = torch.rand(x.shape, generator=torch.Generator().manual_seed(position)).to(x)
        tensors[position] = x
    label = shapes_text(((labels[n], x.shape) for n, x in tensors.items()), "of shape ")
    return example.with_leaves(label, tensors)


class Resizer:
    def __init__(self, example: Call, candidate: Candidate) -> None:
        dims = candidate.dynamic_axes
        self._example, self._candidate, self._dims = example, candidate, dims
        self._sizes = {axis: example.leaves[axis[0]].shape[axis[1]] for axis in dims}
        symbols = {str(dim): self._sizes[axis] for axis, dim in dims.items()}
        self._symbols = {name: size for name, size in symbols.items() if name.isidentifier()}
        # Axes such as "past + 1" follow from the others.
        self._derived = [
            axis
            for axis, dim in dims.items()
            if dim.value
            and not dim.value.isidentifier()
            and _evaluated(dim, self._symbols) == self._sizes[axis]
        ]
        groups = collections.defaultdict(list)
        for axis in (axis for axis in dims if axis not in self._derived):
            groups[dims[axis].value or axis, self._sizes[axis]].append(axis)
        self._groups = list(groups.values())
        self._ties = list(self._ties_of_masks())

    def _ties_of_masks(self) -> Iterator[_Tie]:
        leaves, hints = self._example.leaves, self._candidate.hints
        tensors = {at: x for at, x in enumerate(leaves) if torch.is_tensor(x) and x.ndim > 1}
        masks = {at for at, x in tensors.items() if mask_values(hints[at], x)}
        shapes = [x.shape for at, x in tensors.items() if at not in masks]
        cache = {at for at, x in tensors.items() if x.ndim > 2 and shapes.count(x.shape) > 1}
        for whole in (a for a in self._sizes if a[0] in masks and a[1] == leaves[a[0]].ndim - 1):
            for new in ((at, 1) for at in sorted(tensors.keys() - masks - cache)):
                old = self._sizes[whole] - leaves[new[0]].shape[1]
                past = [a for a, n in self._sizes.items() if a[0] in cache and a[1] and n == old]
                if past:
                    yield _Tie(whole, past, new)
                    break

    def _tied(self, plan: _Plan, group: list[Axis]) -> _Plan:
        plan, leaves = dict(plan), self._example.leaves
        for tie in self._ties:
            new = plan.get(tie.new, leaves[tie.new[0]].shape[1])
            if tie.whole in group:
                plan |= dict.fromkeys(tie.past, plan[tie.whole] - new)
            plan[tie.whole] = plan.get(tie.past[0], self._sizes[tie.past[0]]) + new
        return plan

    def keeps_ties(self, call: Call) -> bool:
        """Eager may put up with a mask that doesn't fit, but no caller means it."""

        def size(axis: Axis) -> int:
            return int(call.leaves[axis[0]].shape[axis[1]])

        return all(size(t.whole) == size(t.past[0]) + size(t.new) for t in self._ties)

    @property
    def tied_masks(self) -> list[str]:
        return [self._candidate.labels[tie.whole[0]] for tie in self._ties]

    def _plans(self, group: list[Axis], size: int) -> list[_Plan]:
        """The group alone, then with the axes that the model may tie to it without naming them."""
        old, sizes = self._sizes[group[0]], self._sizes
        alone = dict.fromkeys(group, size)
        equal = {axis: size for axis in sizes if sizes[axis] == old}
        alike = {axis: size for axis in equal if axis[1] == group[0][1]}
        sums = {axis: n - old + size for axis, n in sizes.items() if self._is_sum(axis, group[0])}
        multiples = {axis: n // old * size for axis, n in sizes.items() if old > 1 and n % old == 0}
        plans = []
        for plan in (
            alone,
            sums | alike | alone,
            alike | alone,
            sums | equal,
            equal,
            multiples | alone,
        ):
            plan = self._tied(plan, group)
            symbols = self._symbols | {str(self._dims[axis]): n for axis, n in plan.items()}
            derived = {axis: _evaluated(self._dims[axis], symbols) or 0 for axis in self._derived}
            plan = {axis: n for axis, n in (plan | derived).items() if n != sizes[axis]}
            plans += [plan] * (min(plan.values(), default=-1) >= 0 and plan not in plans)
        return plans

    def _is_sum(self, whole: Axis, part: Axis) -> bool:
        """As a mask is as long as a cache and the new tokens."""
        rests = {1, *(n for axis, n in self._sizes.items() if axis[1] > 0 and axis != part)}
        return whole[0] != part[0] and self._sizes[whole] - self._sizes[part] in rests

    def _may_be_tied(self, group: list[Axis]) -> bool:
        others = [axis for axis in self._sizes if axis not in (*group, *self._derived)]
        return any(self._is_sum(a, b) or self._is_sum(b, a) for a in group for b in others)

    def _call(self, plan: _Plan, *, indices_below: int = 0) -> Call:
        call = at_sizes(self._example, plan, self._candidate.hints, self._candidate.labels)
        given = enumerate(call.leaves) if indices_below else ()
        indices = {
            n: x for n, x in given if getattr(x, "dtype", None) in (torch.int32, torch.int64)
        }
        call = call.with_leaves(call.label, {n: x.fmod(indices_below) for n, x in indices.items()})
        return dataclasses.replace(call, kind="shapes")

    def _accepted(
        self, group: list[Axis], size: int, accepts: Callable[[Call], bool]
    ) -> list[Call]:
        """The first arrangement that eager takes, or else the first of all."""
        plans = self._plans(group, size)
        tries = (self._call(plan, indices_below=n) for n in (0, size) for plan in plans)
        # Eager may be lenient about a tie that the export relies on, so both ways are tried.
        is_loose = not self._ties and self._may_be_tied(group)
        found = list(itertools.islice(filter(accepts, tries), 1 + is_loose))
        alone = [self._call(plan) for plan in plans[:1]]
        return [
            dataclasses.replace(call, is_extreme=is_loose and call.label == alone[0].label)
            for call in found or alone
        ]

    def calls(
        self, bounds: Mapping[Axis, Bounds], accepts: Callable[[Call], bool]
    ) -> Iterator[Call]:
        seen = set()
        for group in (group for group in self._groups if self._example.leaves[group[0][0]].numel()):
            old, limits = self._sizes[group[0]], [bounds.get(axis, Bounds()) for axis in group]
            low, high = max(each.low for each in limits), min(each.high for each in limits)
            wanted = (1, old // 2, old - 1, old + 1 + old % 2, old * 2, 0)
            for size in dict.fromkeys(
                int(min(max(n, low if low > 2 else 0), high)) for n in wanted
            ):
                for call in self._accepted(group, size, accepts) if size != old else ():
                    if call.label not in seen:
                        seen.add(call.label)
                        yield dataclasses.replace(
                            call, is_extreme=call.is_extreme or size == 0 < low
                        )
