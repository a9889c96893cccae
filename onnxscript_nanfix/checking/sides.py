"""Inputs on the other side of each condition that a capture of the model assumes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.branching import tree
from onnxscript_nanfix.branching.exploring import Explorer
from onnxscript_nanfix.branching.limits import TOO_MANY
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.capture import capturing, programs, steps
from onnxscript_nanfix.capture.calls import packet_name
from onnxscript_nanfix.capture.conditions import Condition, Point, on_sizes, variable
from onnxscript_nanfix.capture.inputs import Axis, Call
from onnxscript_nanfix.capture.patching import quietly
from onnxscript_nanfix.checking.resizing import at_sizes
from onnxscript_nanfix.exporting import wording

# A branch that has not been seen may take memory by the square of a length.
_LONGEST_AXIS = 20_000
# In multiplications, about ten seconds. A value that is only moved counts as this many of them.
_MOST_WORK, _WORK_OF_A_MOVE = 5e11, 100
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "einsum")


def _work(node: torch.fx.Node, sizes: Point) -> float:
    """Roughly how many multiplications an operator takes."""

    def length(size: Any) -> int:
        try:
            return abs(steps.at_sizes(size, sizes) or 1)
        except steps.Undecidable:
            return 1

    if getattr(node.target, "is_view", False):
        return 0
    name, depth = packet_name(node.target), _WORK_OF_A_MOVE
    given = filter(torch.is_tensor, map(programs.value_of, node.all_input_nodes))
    operands = [list(map(length, x.shape)) for x in given]
    if name in _PRODUCTS:
        depth += max(each[-1] for each in operands[:2] if each)
    elif name.startswith("conv") and len(operands) > 1:
        depth += math.prod(operands[1][1:])
    elif "attention" in name or name in ("lstm", "gru"):
        depth *= 1 + max(max(each, default=0) for each in operands) // 8
    return depth * math.prod(map(length, programs.value_of(node).shape))


class Sides:
    """It reads the model alone, and so serves for any export.

    Each side is run, also one that the explorer has proved to be like another.

    Args:
        specs: For each dynamic axis of the ONNX model, its `Dim` or its name.
        labels: What a report calls each input.
    """

    def __init__(
        self, model: Any, example: Call, specs: Mapping[Axis, Any], labels: Sequence[str]
    ) -> None:
        self._model, self._labels = model, labels
        self.not_examined: list[str] = []
        self._conditions: list[Condition] = []
        if not specs or not isinstance(model, torch.nn.Module):
            return
        self._choices = capturing.Choices(dict.fromkeys(specs, torch.export.Dim.DYNAMIC))
        try:
            with quietly():
                self._first = capturing.capture(model, example.copy(), self._choices)
        except capturing.Stopped as stop:
            cause = first_line(stop.error)
            self.not_examined.append(
                f"Branches on sizes: torch.export can't capture the model ({cause})."
            )
            return
        self._names = example.names(model)
        self._space = Space(self._first, self._names, specs)
        met = on_sizes(self._space.conditions(self._first.conditions, self._first.symbols))
        self._conditions = sorted(met, key=lambda each: not each.is_of_python)
        self._conditions += [Condition(variable(name) >= 1) for name in self._space.start]

    def broken(self, call: Call) -> Condition | None:
        """The first condition of the example's capture that an input doesn't meet."""
        point = self._space.point_of(call) if self._conditions else {}
        return next((each for each in self._conditions if not each.holds(point)), None)

    def text(self, condition: Condition) -> str:
        return wording.of_a_condition(condition, self._space.labels)

    def calls(self, accepts: Callable[[Call], bool]) -> Iterator[Call]:
        if not self._conditions:
            return
        found = Explorer(self._model, self._first, self._space, self._choices).explore()
        seen: list[Point] = []
        most_work = max(_MOST_WORK, 4 * self._work_at(self._space.start))
        for condition, point in found.witnesses:
            if not self._is_small(point, most_work):
                if condition.is_of_python:
                    self._leave_out(condition, "those sizes are too large to run")
            elif point not in seen and point != self._space.start:
                seen.append(point)
                if accepts(call := self._call(point)):
                    yield call
        for region, end in tree.ends(found.tree):
            if end == TOO_MANY and not region[-1].decision:
                self._leave_out(region[-1], f"one size was run, and {TOO_MANY.reason}")

    def _work_at(self, point: Point) -> float:
        sizes = self._space.sizes(self._first.symbols, point)
        return sum(_work(node, sizes) for node in programs.operators(self._first.program))

    def _is_small(self, point: Point, most_work: float) -> bool:
        start = self._space.start
        is_short = all(n <= max(_LONGEST_AXIS, 4 * start[name]) for name, n in point.items())
        return is_short and self._work_at(point) <= most_work

    def _call(self, point: Point) -> Call:
        space, example = self._space, self._space.example
        plan = {axis: space.size(axis, point) for axis in space.variables}
        plan = {a: n for a, n in plan.items() if n != example.size(a) and not example.is_number(a)}
        resized = at_sizes(example, plan, self._names, self._labels)
        sizes = ", ".join(f"{space.labels[name]} = {size}" for name, size in point.items())
        tensors = {position: resized.leaves[position] for position, _ in plan}
        label, call = resized.label or sizes, space.call(point, tensors)
        return dataclasses.replace(call, label=label, kind="shapes", is_extreme=0 in point.values())

    def _leave_out(self, condition: Condition, reason: str) -> None:
        place = f", at {condition.source}" if condition.source else ""
        if (
            text := f"Sizes where {self.text(condition)}{place}: {reason}."
        ) not in self.not_examined:
            self.not_examined.append(text)
