"""The dynamic axes of a call as variables."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import Dim

from onnxscript_nanfix.capture import hints, programs
from onnxscript_nanfix.capture.capturing import Capture
from onnxscript_nanfix.capture.conditions import Condition, Point, in_variables, remainder, variable
from onnxscript_nanfix.capture.inputs import Axis, Call


class Space:
    """Axes that the user gave one name and one size are one variable.

    Args:
        first: The capture of the example. The variables take the names of its symbols.
        specs: What the user said of each dynamic axis.
        promised: What else the user said of them, in the capture's symbols.
    """

    def __init__(
        self,
        first: Capture,
        leaf_names: Sequence[str],
        specs: Mapping[Axis, Any],
        promised: Iterable[Condition] = (),
    ) -> None:
        self.example, self.specs, self.demanded = first.call, specs, hints.demanded(specs)
        self.variables: dict[Axis, str] = {}
        self.start: dict[str, int] = {}
        # What the user calls each variable.
        self.labels: dict[str, str] = {}
        fixed = set(programs.specialized_sizes(first.program))
        for condition in first.conditions:
            if condition.is_of_python and not condition.is_number:
                fixed -= condition.names
        groups: dict[Any, str] = {}
        for axis, symbol in sorted(first.symbols.items()):
            spec, size = specs.get(axis), self.example.size(axis)
            if symbol in fixed and axis not in self.demanded:
                continue  # `Dim.AUTO` leaves it to torch, and the file shows the size.
            label = hints.name_of(spec)
            name = self.variables[axis] = groups.setdefault((label or symbol, size), symbol)
            self.start[name] = size
            place = "" if self.example.is_number(axis) else f".shape[{axis[1]}]"
            self.labels.setdefault(name, label or f"{leaf_names[axis[0]]}{place}")
        # The file declares how its axes follow from each other, but can't declare their bounds.
        self.ties = self.conditions(promised, first.symbols) + list(self._derivations())
        self.bounds = list(self._bounds())

    def _bounds(self) -> Iterator[Condition]:
        for axis, name in self.variables.items():
            spec, size = self.specs.get(axis), variable(name)
            if (low := getattr(spec, "min", None)) and low <= self.start[name]:
                yield Condition(size >= int(low))
            if (high := getattr(spec, "max", None)) is not None and high < 2**62:
                yield Condition(size <= int(high))

    def _derivations(self) -> Iterator[Condition]:
        roots: dict[str, Any] = {}
        for axis, name in self.variables.items():
            if isinstance(spec := self.specs.get(axis), Dim):
                size, derive = variable(name), getattr(spec, "fn", lambda root: root)
                offset, step = int(derive(0)), int(derive(1)) - int(derive(0))
                yield Condition(sympy.Eq(remainder(size, step), offset % step))
                root = getattr(spec, "root", spec).__name__
                other, other_step = roots.setdefault(root, (size - offset, step))
                yield Condition(sympy.Eq((size - offset) * other_step, other * step))

    def conditions(
        self, found: Iterable[Condition], symbols: Mapping[Axis, str]
    ) -> list[Condition]:
        """Those of a capture in these variables, without any on a size that follows from values."""
        known = {
            variable(symbol): variable(self.variables[axis])
            if axis in self.variables
            else sympy.Integer(self.example.size(axis))
            for axis, symbol in symbols.items()
        }
        translated = []
        for condition in found:
            expression = in_variables(condition.expression)
            if condition.decision is not None:
                translated.append(condition)
            elif expression.free_symbols <= known.keys():
                own = dataclasses.replace(condition, expression=expression.xreplace(known))
                translated += [own] if own.names else []
        return translated

    def size(self, axis: Axis, point: Point) -> int:
        return point[self.variables[axis]] if axis in self.variables else self.example.size(axis)

    def sizes(self, symbols: Mapping[Axis, str], point: Point) -> Point:
        """A point in the symbols of some capture. Of axes that share one, the first counts."""
        return {name: self.size(axis, point) for axis, name in reversed(list(symbols.items()))}

    def point_of(self, call: Call) -> Point:
        return {name: call.size(axis) for axis, name in self.variables.items()}

    def shapes(self, point: Mapping[str, Any]) -> dict[int, list[Any]]:
        """By the position of each tensor."""
        return {
            position: [self.size((position, axis), point) for axis in range(leaf.ndim)]
            for position, leaf in enumerate(self.example.leaves)
            if torch.is_tensor(leaf)
        }

    def elements(self, point: Mapping[str, Any]) -> Any:
        return sum(map(math.prod, self.shapes(point).values()))

    def halvings(self, point: Point) -> int:
        """How often the example can be halved before it is as short as this along some axis."""
        ratios = ((self.start[name] - 1) // max(size, 1) for name, size in point.items())
        return max((max(ratio, 1).bit_length() - 1 for ratio in ratios), default=0)

    def call(self, point: Point, tensors: Mapping[int, torch.Tensor]) -> Call:
        axes = filter(self.example.is_number, self.variables)
        numbers = {axis[0]: self.size(axis, point) for axis in axes}
        return self.example.with_leaves("other sizes", {**tensors, **numbers})

    def blank_call(self, point: Point) -> Call:
        """For a capture, which reads no values. Memory that is never touched costs nothing."""
        tensors = {}
        for position, shape in self.shapes(point).items():
            x = self.example.leaves[position]
            tensors[position] = x.new_empty(shape).requires_grad_(x.requires_grad)
        return self.call(point, tensors)
