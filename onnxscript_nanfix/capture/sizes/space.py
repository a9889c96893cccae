"""The dynamic axes of a call as variables, and the call at other sizes."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram
from torch.utils._sympy.functions import PythonMod

from onnxscript_nanfix.capture import hints, programs
from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.inputs import Axis, Call, mask_values, resized
from onnxscript_nanfix.capture.sizes import predicates
from onnxscript_nanfix.capture.sizes.conditions import Condition, Point, merged, variable

# What inputs hold: values like the example's, or noise times this factor.
Values = float | None
ORDINARY = (None, 1.0)
EXTREME = (1e9, -1e9, 1e3, 1e-9, math.inf, math.nan)
# For inputs of so few elements that one draw may miss a difference.
FURTHER = tuple(1.5**power for power in range(-8, 17) if power)
_MOST_ELEMENTS = 2**28
# So many tensors of one shape in one argument are the keys and values of two layers.
_CACHE = 4


def _size(leaf: Any, axis: int) -> int:
    return int(leaf.shape[axis] if torch.is_tensor(leaf) else leaf)


def _drawn(x: torch.Tensor, values: Values, position: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{values} {position}".encode()))
    if x.dtype == torch.bool:
        return torch.randint(2, x.shape, generator=generator).to(x)
    if not (x.is_floating_point() or x.is_complex()):
        low, high = (0, int(x.max()) + 2) if values in ORDINARY else (-9, 10)
        return torch.randint(low, high, x.shape, generator=generator).to(x)
    if values is None:
        return torch.rand(x.shape, generator=generator).to(x)
    noise = torch.randn(x.shape, generator=generator)
    if math.isfinite(values):
        return (noise * values).to(x)
    noise.view(-1)[::3] *= values
    return noise.to(x)


class Space:
    """Axes that the user gave one name and one size are one variable.

    Args:
        specs: What the user said of each dynamic axis.
        program: Captured on the example. The variables take the names of its symbols.
        conditions: Those of that capture.
        symbols: In place of the program's own.
    """

    def __init__(
        self,
        example: Call,
        leaf_names: Sequence[str],
        specs: Mapping[Axis, Any],
        program: ExportedProgram,
        conditions: Sequence[Condition],
        symbols: Mapping[Axis, str] | None = None,
    ) -> None:
        self.example, self._leaf_names = example, leaf_names
        self._leaves, self.specs, self.demanded = example.leaves, specs, hints.demanded(specs)
        self.symbols = symbols or programs.axis_symbols(program)
        self.is_large = programs.is_large(program)
        self.variables: dict[Axis, str] = {}
        self.start: dict[str, int] = {}
        # What the user calls each variable.
        self.labels: dict[str, str] = {}
        compared = {name for c in conditions if c.is_branch and not c.is_number for name in c.names}
        fixed = programs.specialized_sizes(program).keys() - compared
        groups: dict[Any, str] = {}
        presumed = self._presumed_equal(program) if self.is_large else {}
        for axis, symbol in self.symbols.items():
            spec, leaf = specs.get(axis), self._leaves[axis[0]]
            if symbol in fixed and axis not in self.demanded:
                continue  # `Dim.AUTO` leaves it to torch, and the file shows the size.
            label = spec if isinstance(spec, str) else getattr(spec, "__name__", None)
            key = label or presumed.get(axis, symbol), _size(leaf, axis[1])
            name = self.variables[axis] = groups.setdefault(key, symbol)
            self.start[name] = key[1]
            place = f".shape[{axis[1]}]" if torch.is_tensor(leaf) else ""
            self.labels.setdefault(name, label or f"{leaf_names[axis[0]]}{place}")
        self.given = merged(self._promises(specs))

    def _presumed_equal(self, program: ExportedProgram) -> dict[Axis, Any]:
        """A key for axes without a name: those of a cache's tensors, and a mask's that torch tied.

        No caller varies them apart, and each way to do so would be another export.
        """
        arguments = (*self.example.args, *self.example.kwargs.values())
        owners = [n for n, each in enumerate(arguments) for _ in pytree.tree_leaves(each)]
        kinds = [(n, getattr(x, "shape", None)) for n, x in zip(owners, self._leaves, strict=True)]
        tied = {axis: str(size.node) for axis, size in programs.dynamic_sizes(program).items()}
        of_masks = {name for axis, name in tied.items() if self._is_mask(axis[0])}
        found: dict[Axis, Any] = {axis: name for axis, name in tied.items() if name in of_masks}
        return found | {a: (kinds[a[0]], a[1]) for a in tied if kinds.count(kinds[a[0]]) >= _CACHE}

    def _promises(self, specs: Mapping[Axis, Any]) -> Iterator[Condition]:
        """The bounds of each `Dim`, and what follows from one that is derived from another."""
        roots: dict[str, Any] = {}
        for axis, name in self.variables.items():
            spec, size = specs.get(axis), variable(name)
            if getattr(spec, "min", None):
                yield Condition(size >= int(spec.min))  # type: ignore[union-attr]
            if (high := getattr(spec, "max", None)) is not None and high < 2**62:
                yield Condition(size <= int(high))
            if isinstance(spec, Dim):
                derive = getattr(spec, "fn", lambda root: root)
                offset, step = int(derive(0)), int(derive(1)) - int(derive(0))
                yield Condition(sympy.Eq(PythonMod(size, step), offset % step))
                root = getattr(spec, "root", spec).__name__
                other, other_step = roots.setdefault(root, (size - offset, step))
                yield Condition(sympy.Eq((size - offset) * other_step, other * step))

    def conditions(
        self, found: Iterable[Condition], symbols: Mapping[Axis, str], point: Point
    ) -> list[Condition]:
        """Those of a capture, in these variables. Any that speak of the data are left out."""
        known = {
            variable(symbol): variable(self.variables[axis])
            if axis in self.variables
            else sympy.Integer(self.size(axis, self.start))
            for axis, symbol in symbols.items()
        }
        conditions = merged(
            dataclasses.replace(each, expression=each.expression.xreplace(known))
            for each in found
            if each.expression.free_symbols <= known.keys()
        )
        return merged(each for condition in conditions for each in self._writable(condition, point))

    @staticmethod
    def _writable(condition: Condition, point: Point) -> Iterator[Condition]:
        """A branch that ONNX can't compute holds for the sizes that it was captured at."""
        if predicates.can_write(condition.expression):
            yield condition
        elif condition.is_branch:
            for name in condition.names:
                fixed = sympy.Eq(variable(name), point[name])
                yield dataclasses.replace(condition, expression=fixed, is_number=True)

    def size(self, axis: Axis, point: Point) -> int:
        if axis in self.variables:
            return point[self.variables[axis]]
        return _size(self._leaves[axis[0]], axis[1])

    def sizes(self, program: ExportedProgram, point: Point) -> Point:
        """A point in the symbols of some capture. Of axes that share one, the first counts."""
        symbols = reversed(programs.axis_symbols(program).items())
        return {name: self.size(axis, point) for axis, name in symbols}

    def point_of(self, call: Call) -> Point:
        leaves = call.leaves
        return {name: _size(leaves[at], axis) for (at, axis), name in self.variables.items()}

    def is_number(self, axis: Axis) -> bool:
        return not torch.is_tensor(self._leaves[axis[0]])

    def _is_mask(self, position: int) -> bool:
        leaf = self._leaves[position]
        return torch.is_tensor(leaf) and bool(mask_values(self._leaf_names[position], leaf))

    def ties_a_mask(self, condition: Condition) -> bool:
        """Whether it compares an axis that only masks have with other axes."""
        others = {name for axis, name in self.variables.items() if not self._is_mask(axis[0])}
        return len(condition.names) > 1 and not others.issuperset(condition.names)

    def _shapes(self, point: Point) -> dict[int, list[int]]:
        return {
            position: [self.size((position, axis), point) for axis in range(leaf.ndim)]
            for position, leaf in enumerate(self._leaves)
            if torch.is_tensor(leaf)
        }

    def elements(self, point: Point) -> int:
        return sum(map(math.prod, self._shapes(point).values()))

    def fits_in_memory(self, point: Point) -> bool:
        return self.elements(point) <= max(_MOST_ELEMENTS, 4 * self.elements(self.start))

    def is_near(self, point: Point) -> bool:
        """Whether no axis is so long that an unknown path could take all memory."""
        return all(size <= max(4 * self.start[name], 1024) for name, size in point.items())

    def _call(self, point: Point, tensors: Mapping[int, torch.Tensor]) -> Call:
        numbers = {a[0]: point[name] for a, name in self.variables.items() if self.is_number(a)}
        moved = (a[0] for a, name in self.variables.items() if point[name] != self.start[name])
        label = ", ".join(
            f"{self._leaf_names[at]} of shape {list(tensors[at].shape)}"
            if at in tensors
            else f"{self._leaf_names[at]} = {numbers[at]}"
            for at in dict.fromkeys(moved)
        )
        return self.example.with_leaves(label, {**tensors, **numbers})

    def blank_call(self, point: Point) -> Call:
        """For a capture, which reads no values. Memory that is never touched costs nothing."""
        tensors = {}
        for position, shape in self._shapes(point).items():
            x = self._leaves[position]
            tensors[position] = x.new_empty(shape).requires_grad_(x.requires_grad)
        return self._call(point, tensors)

    def call(self, point: Point, values: Values = None) -> Call:
        tensors = {}
        for position, shape in self._shapes(point).items():
            x, is_mask = self._leaves[position].detach(), self._is_mask(position)
            is_float = x.is_floating_point() and not is_mask
            for axis, size in enumerate(shape):
                x = x if x.shape[axis] == size else resized(x, axis, size, blend=is_float)
            # An example of zeros would show no difference between any two paths.
            is_blank = is_float and bool((x == x.flatten()[:1]).all()) if x.numel() else False
            is_drawn = is_blank or values not in ORDINARY or (values is not None and not is_mask)
            tensors[position] = _drawn(x, values, position) if is_drawn and x.numel() else x
        return self._call(point, tensors)
