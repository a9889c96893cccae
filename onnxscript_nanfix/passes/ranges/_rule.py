"""The declaration of an operator's rule."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.graphs.intervals import ANYTHING, Arithmetic, Range
from onnxscript_nanfix.graphs.typing import last_length
from onnxscript_nanfix.passes.operands import given_axes

# No tensor has more elements.
MOST_ELEMENTS = 2.0**40


@dataclasses.dataclass(frozen=True)
class Call:
    """A node, as its rule sees it."""

    node: ir.Node
    math: Arithmetic
    of: Callable[[ir.Value], Range]
    # The data of a stored value, in float32 unless it is wider.
    data: Callable[[ir.Value], np.ndarray | None]
    # The position of the output that is asked for.
    output: int = 0
    # How many more nodes a rule may look back, since a graph can be deeper than the stack.
    reach: int = 24

    def value(self, position: int) -> ir.Value | None:
        return self.node.inputs[position] if position < len(self.node.inputs) else None

    def input(self, position: int, default: Range = ANYTHING) -> Range:
        value = self.value(position)
        return default if value is None else self.of(value)

    def array(self, position: int) -> np.ndarray | None:
        value = self.value(position)
        return None if value is None else self.data(value)

    @property
    def x(self) -> Range:
        return self.input(0)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def lengths(self, position: int, axes: slice | Iterable[int] = slice(None)) -> list[int] | None:
        """Those of some axes of an input, if all are known."""
        value = self.value(position)
        if axes == [-1] and (length := last_length(value)) is not None:
            return [length]
        if value is None or value.shape is None:
            return None
        dims = value.shape.dims
        chosen = dims[axes] if isinstance(axes, slice) else [dims[axis] for axis in axes]
        known = [each for each in chosen if isinstance(each, int) and each >= 0]
        return known if len(known) == len(chosen) else None

    def count(self, position: int, axes: slice | Iterable[int]) -> float | None:
        lengths = self.lengths(position, axes)
        return None if lengths is None else math.prod(lengths)

    def reduced(self) -> float | None:
        """How many elements a reduction takes together, if that is known."""
        if (axes := given_axes(self.node)) is None:
            return None
        if not axes and self.attribute("noop_with_empty_axes"):
            return 1
        return self.count(0, axes or slice(None))

    def maker(self, position: int) -> Call | None:
        """The node that computes an input, if it is one of ONNX's."""
        value = self.value(position)
        node = None if value is None else value.producer()
        if node is None or node.domain or node.op_type == "Constant" or not self.reach:
            return None
        return dataclasses.replace(self, node=node, output=0, reach=self.reach - 1)

    def source(self, position: int, *op_types: str) -> Call | None:
        """The same, if it has one of these operators."""
        found = self.maker(position)
        return found if found and found.node.op_type in op_types else None


def most(count: float | None) -> float:
    return MOST_ELEMENTS if count is None else count


_Function = TypeVar("_Function", bound=Callable[[Call], Range | None])


@dataclasses.dataclass(frozen=True)
class Rule:
    # The range of the first output. None is anything.
    function: Callable[[Call], Range | None]
    # Whether it holds for integers and booleans too, and for all outputs.
    integers: bool = False
    every_output: bool = False
    domains: tuple[str, ...] = ("",)


RULES: dict[str, Rule] = {}


def rule(op_types: str, **options: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(op_types.split(), Rule(function, **options)))
        return function

    return register
