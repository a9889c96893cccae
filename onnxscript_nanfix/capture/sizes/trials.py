"""Try a captured program at sizes that it was not captured for."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from onnxscript_nanfix.capture import eager, eager_kernels, programs
from onnxscript_nanfix.capture.calls import intercepting, packet_name
from onnxscript_nanfix.capture.inputs import Call, has_values, to_array
from onnxscript_nanfix.capture.programs import value_of
from onnxscript_nanfix.capture.sizes import caution
from onnxscript_nanfix.capture.sizes.conditions import Point, value_at
from onnxscript_nanfix.capture.sizes.space import ORDINARY, Space, Values
from onnxscript_nanfix.capture.values import markers
from onnxscript_nanfix.comparing.comparer import Tolerance, compare, own_rounding

# In multiplications, about a second. A value that is only moved counts as this many of them.
MOST_WORK, _WORK_OF_A_MOVE = 5e10, 100
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "einsum")


class Outcome(enum.Enum):
    RIGHT = enum.auto()
    # Its shapes are right, but its values could not be compared.
    PLAUSIBLE = enum.auto()
    # Eager raises there.
    REJECTED = enum.auto()
    # The program raises there.
    FAILS = enum.auto()
    WRONG = enum.auto()


@dataclasses.dataclass(frozen=True)
class Result:
    outcome: Outcome
    # The symbolic sizes that the program declares and that turn out false, as after a broadcast.
    false_sizes: frozenset[str] = frozenset()


class _FalseShape(Exception):
    """A translation may have relied on the rank or the fixed size that turned out false."""


class _OtherWay(Exception):
    """These values take another way through the model."""


class _Run(torch.fx.Interpreter):
    """Compares each value's shape with the declared one."""

    def __init__(self, program: ExportedProgram, sizes: Point) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        fixed = programs.specialized_sizes(program)
        self._sizes, self._fixed = sizes, fixed.keys()
        self.false_sizes = {name for name, size in fixed.items() if sizes.get(name, size) != size}

    def run_node(self, n: Node) -> Any:
        # A program that is not yet decomposed asserts the very conditions that are on trial.
        if packet_name(n.target).startswith("_assert_"):
            return None
        value, declared = super().run_node(n), value_of(n)
        if not (torch.is_tensor(value) and torch.is_tensor(declared)):
            return value
        if markers.HOLDS in n.meta and has_values(value) and not value:
            raise _OtherWay
        if value.ndim != declared.ndim:
            raise _FalseShape
        for size, true in zip(declared.shape, value.shape, strict=True):
            expected = _evaluated(size, self._sizes)
            if expected is not None and isinstance(true, int) and expected != true:
                if isinstance(size, int) or self._fixed & _names(size.node.expr):
                    raise _FalseShape
                self.false_sizes.add(str(size.node))
        return value


@functools.lru_cache(4096)
def _names(expression: Any) -> frozenset[str]:
    return frozenset(each.name for each in expression.free_symbols)


def _evaluated(size: Any, sizes: Point) -> int | None:
    """None for a size that depends on the data."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return value_at(expression, sizes) if _names(expression) <= sizes.keys() else None


def _work(node: Node, sizes: Point) -> float:
    def shape(x: Any) -> list[int]:
        return [abs(_evaluated(size, sizes) or 1) for size in x.shape]

    if getattr(node.target, "is_view", False):
        return 0
    name, depth = packet_name(node.target), _WORK_OF_A_MOVE
    operands = [shape(x) for x in map(value_of, node.all_input_nodes) if torch.is_tensor(x)]
    if name in _PRODUCTS:
        depth += max(each[-1] for each in operands[:2] if each)
    elif name.startswith("conv") and len(operands) > 1:
        depth += math.prod(operands[1][1:])
    elif "attention" in name or name in ("lstm", "gru"):
        depth *= 1 + max(max(each, default=0) for each in operands) // 8
    return depth * math.prod(shape(value_of(node)))


def work(program: ExportedProgram, sizes: Point) -> float:
    """Roughly how many multiplications a run takes."""
    return sum(_work(node, sizes) for node in programs.operators(program))


def _agrees(actual: np.ndarray, expected: np.ndarray, values: Values) -> bool:
    """Extreme values go only to small models, in which little rounding builds up."""
    if values in ORDINARY:
        return not compare(actual, expected, Tolerance())
    return not compare(actual, expected, own_rounding(expected, sums=False, rtol=None))


@contextlib.contextmanager
def _padded_shapes() -> Iterator[list[torch.Size]]:
    found = []

    def note(operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if packet_name(operator) in ("pad", "constant_pad_nd") and result.shape != args[0].shape:
            found.append(result.shape)
        return result

    with intercepting(note):
        yield found


class Trials:
    """Of one program.

    Args:
        model: None if there is only the program, whose shapes alone can then be judged.
    """

    def __init__(
        self, model: torch.nn.Module | None, program: ExportedProgram, space: Space, home: Point
    ) -> None:
        self._model, self._program, self._space, self._home = model, program, space, home
        self._weights = {**program.state_dict, **program.constants}
        self._results: dict[Any, Result] = {}
        self._expected: dict[Any, list[np.ndarray] | None] = {}

    @contextlib.contextmanager
    def _running(self, call: Call) -> Iterator[None]:
        """Eager and the program draw the same noise."""
        with eager.preserving_random_state(), caution.for_program(self._program, call.leaves):
            torch.default_generator.manual_seed(0)
            yield

    def can_run(self, point: Point) -> bool:
        """Whether there are weights, and the work is small."""
        tensors = itertools.chain(self._weights.values(), self._space.example.leaves)
        if not all(map(has_values, tensors)):
            return False
        sizes = self._space.sizes(self._program, point)
        return self._space.is_near(point) and work(self._program, sizes) <= MOST_WORK

    def eager_accepts(self, point: Point) -> bool | None:
        """None where it is not run."""
        return self._eager(point, None) is not None if self.can_run(point) else None

    def _eager(self, point: Point, values: Values) -> list[np.ndarray] | None:
        assert self._model is not None
        if (key := (*point.items(), values)) not in self._expected:
            count, self._expected[key] = len(programs.user_outputs(self._program)), None
            with contextlib.suppress(Exception):
                call = self._space.call(point, values)
                with self._running(call):
                    self._expected[key] = eager.run(self._model, call, count)
        return self._expected[key]

    def at(self, point: Point, values: Values = None) -> Result:
        if (key := (*point.items(), values)) not in self._results:
            is_real = self.can_run(point)
            self._results[key] = (
                self._on_values(point, values) if is_real else self._on_fakes(point)
            )
        return self._results[key]

    def _on_values(self, point: Point, values: Values) -> Result:
        expected = None if self._model is None else self._eager(point, values)
        if self._model is not None and expected is None:
            return Result(Outcome.REJECTED)
        call = self._space.call(point, values)
        fast = eager_kernels.fast_products([*call.leaves, *self._weights.values()])
        try:
            with self._running(call), fast:
                result, outputs = self._run(point, call, self._weights)
        except _OtherWay:
            return self._on_fakes(point)
        if result.outcome is not Outcome.PLAUSIBLE or expected is None:
            return result
        actual = [to_array(each) for each in outputs]
        if [each.shape for each in actual] != [each.shape for each in expected]:
            return Result(Outcome.WRONG)
        if all(_agrees(a, e, values) for a, e in zip(actual, expected, strict=True)):
            return Result(Outcome.RIGHT, result.false_sizes)
        # A random model, or one that knows when it is exported, differs at every size.
        if point != self._home and self.at(self._home, values).outcome is Outcome.WRONG:
            return result
        return Result(Outcome.WRONG)

    def pads_as_eager_does(self, point: Point) -> bool:
        """In 16 bits, a row too many at an edge can pass for rounding."""
        if self._model is None or not self.can_run(point):
            return True
        call, count = self._space.call(point, None), len(programs.user_outputs(self._program))
        with self._running(call), _padded_shapes() as expected:
            eager.run(self._model, call, count)
        fast = eager_kernels.fast_products([*call.leaves, *self._weights.values()])
        with self._running(call), fast, _padded_shapes() as actual:
            self._run(point, call, self._weights)
        return actual == expected

    def _on_fakes(self, point: Point) -> Result:
        """With tensors that have only shapes."""
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        with mode:
            weights = {
                name: torch.empty(x.shape, dtype=x.dtype, device=x.device)
                for name, x in self._weights.items()
                if torch.is_tensor(x)
            }
            return self._run(point, self._space.blank_call(point), weights)[0]

    def _run(self, point: Point, call: Call, weights: Any) -> tuple[Result, list[Any]]:
        run = _Run(self._program, self._space.sizes(self._program, point))
        try:
            with torch.no_grad():
                inputs = programs.arguments(self._program, call.leaves, weights)
                returned = run.run(*inputs, enable_io_processing=False)
        except _FalseShape:
            return Result(Outcome.WRONG), []
        except _OtherWay:
            raise
        except Exception:
            return Result(Outcome.FAILS), []
        values = dict(zip(self._program.graph.output_node().args[0], returned, strict=True))
        outputs = [values[node] for node in programs.user_outputs(self._program)]
        return Result(Outcome.PLAUSIBLE, frozenset(run.false_sizes)), outputs


@dataclasses.dataclass(frozen=True)
class TrialsOfWays:
    """Of all the programs of one path. An input's values are compared on the way that they take."""

    trials: Sequence[Trials]
    # Whether the shapes of the other ways are all that must be right.
    is_one_enough: bool

    def can_run(self, point: Point) -> bool:
        return all(each.can_run(point) for each in self.trials)

    def eager_accepts(self, point: Point) -> bool | None:
        return self.trials[0].eager_accepts(point) if self.can_run(point) else None

    def at(self, point: Point, values: Values = None) -> Result:
        results = [each.at(point, values) for each in self.trials]
        good = [Outcome.PLAUSIBLE, Outcome.RIGHT]
        order = [Outcome.REJECTED, Outcome.WRONG, Outcome.FAILS]
        order += reversed(good) if self.is_one_enough else good
        worst = min((each.outcome for each in results), key=order.index)
        return Result(worst, frozenset().union(*(each.false_sizes for each in results)))
