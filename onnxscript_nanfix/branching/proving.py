"""The proof that one capture serves another region: there the model makes the very same calls.

Two calls are the same if their functions are, their tensors are, and their numbers are equal
throughout the region. A few calls give their operand back where they have nothing to do. Calls
whose results are never used don't count.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch

from onnxscript_nanfix.branching.solving import Solver
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.capture import frames, pieces, steps
from onnxscript_nanfix.capture.capturing import Capture
from onnxscript_nanfix.capture.conditions import Condition, Point, names_in, script_of, value_at
from onnxscript_nanfix.capture.eager import storage
from onnxscript_nanfix.capture.replaying import Differs, Replay
from onnxscript_nanfix.capture.steps import Step
from onnxscript_nanfix.capture.tracing import Ending, Trace

# Past this many calls that the capture hasn't made, a new capture is the quicker way to know.
_MOST_UNKNOWN_CALLS = 16
_PLAIN = (bool, int, float, complex, str, torch.device)
_Pairs = list[tuple[Any, Any]]


def _shapes_alike(args: Any, _kwargs: Any, result: Any) -> _Pairs | None:
    if result is None or result.ndim != args[0].ndim:
        return None
    return list(zip(args[0].shape, result.shape, strict=True))


def _whole_slices(args: Any, kwargs: Any, result: Any) -> _Pairs | None:
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    are_slices = all(each is ... or isinstance(each, slice) for each in index)
    return _shapes_alike(args, kwargs, result) if are_slices else None


def _no_widths(args: Any, kwargs: Any, _result: Any) -> _Pairs:
    return [(width, 0) for width in (args[1] if len(args) > 1 else kwargs["pad"])]


def _always(*_: Any) -> _Pairs:
    return []


# The identities. Each gives the numbers that must be equal for a call to return its first operand.
IDENTITIES: dict[Any, Callable[[Any, Any, Any], _Pairs | None]] = {
    torch.nn.functional.pad: _no_widths,
    torch.Tensor.__getitem__: _whole_slices,
    **dict.fromkeys((torch.Tensor.contiguous, torch.Tensor.clone, torch.clone), _always),
    **dict.fromkeys((torch.Tensor.narrow, torch.narrow, torch.Tensor.expand), _shapes_alike),
    **dict.fromkeys((torch.Tensor.reshape, torch.reshape, torch.Tensor.repeat), _shapes_alike),
}


@dataclasses.dataclass(frozen=True)
class Proof:
    """What the model does wherever these conditions hold: the same as in the capture, or raise."""

    conditions: list[Condition]
    raises: bool
    # The ids of the tensors whose sizes it reads.
    measured: frozenset[int]


class Prover:
    """For one capture."""

    def __init__(self, model: torch.nn.Module, capture: Capture, space: Space, solver: Solver):
        assert capture.trace is not None
        self.model, self.capture, self.space, self.solver = model, capture, space, solver
        self.trace: Trace = capture.trace
        self.bench = steps.Bench()
        self.effects = [step for step in self.trace.steps if step.has_effect]
        self.operands = {
            each: list(steps.tokens((each.args, each.kwargs))) for each in self.trace.steps
        }
        # For each of the other steps, how many effects came before it.
        self.epochs: dict[Step, int] = {}
        # Those steps, by the id of their first tensor.
        self.readers: dict[int | None, list[Step]] = collections.defaultdict(list)
        epoch = 0
        for step in self.trace.steps:
            if step.has_effect:
                epoch += 1
            else:
                self.epochs[step] = epoch
                self.readers[next(map(id, steps.tensors(self.operands[step])), None)].append(step)

    def at(self, region: Sequence[Condition], point: Point) -> Proof | None:
        """For a point of a region, and all around it that the model treats alike."""
        replay = Replay(
            self.capture, self.space.sizes(self.capture.symbols, point), script_of(region)
        )
        matcher, raises = _Matcher(self, replay, region), False
        try:
            if not matcher.ends_alike(replay.run(self.model, matcher.respond)):
                return None
        except Differs:
            return None
        except (Exception, SystemExit) as error:
            if not frames.is_refusal(error):
                return None
            raises = True
        found = self.space.conditions(replay.conditions, self.capture.symbols)
        if not all(each.decision or each.holds(point) for each in found):
            return None
        return Proof(found, raises, frozenset(matcher.measured))


class _Matcher:
    """Of one replay. It gives each call the result of an equal one in the trace."""

    def __init__(self, prover: Prover, replay: Replay, region: Sequence[Condition]) -> None:
        self._prover, self._replay, self._region = prover, replay, region
        self.measured: set[int] = set()
        # By a tensor's id, all that are known to be equal to it.
        self._equals: dict[int, list[torch.Tensor]] = {}
        # The results of calls that the capture hasn't made. They must come to nothing.
        self._unknown: dict[int, torch.Tensor] = {}
        self._used: set[Step] = set()
        self._proved: set[sympy.Basic] = set()
        self._epoch = 0

    def respond(self, function: Any, args: Any, kwargs: Any) -> Any:
        if steps.is_read(function):
            return self._note_read(function, args)
        operands = list(steps.tokens((args, kwargs)))
        for step in self._prover.effects[self._epoch : self._epoch + 1]:
            if self._is_like(step, function, operands):
                self._epoch += 1
                for _ in step.decisions:
                    self._replay.decide(may_differ=False)
                return step.result
        if (found := self._equal_step(function, operands)) is not None:
            return list(found.result) if type(found.result) is list else found.result
        if self._is_identity(function, args, kwargs, None):
            return args[0]
        return self._unknown_result(function, args, kwargs)

    def _note_read(self, function: Any, args: Any) -> None:
        is_of_unknown = any(id(each) in self._unknown for each in steps.tensors(args))
        if is_of_unknown and steps.name_of(function) not in ("dtype", "device"):
            raise self._replay.differs()
        if steps.reads_sizes(function):
            self.measured.add(id(args[0]))

    def _is_written(self, tree: Any) -> bool:
        written = self._prover.trace.written
        return bool(written) and any(storage(x) in written for x in steps.tensors(tree))

    def _equal_step(self, function: Any, operands: list[Any]) -> Step | None:
        first, found = next(iter(steps.tensors(operands)), None), list[Step]()
        for step in self._prover.readers[None] if first is None else self._readers(first):
            is_in_time = self._prover.epochs[step] == self._epoch
            if is_in_time and self._is_like(step, function, operands):
                found.append(step)
        if any(self._is_written(pieces.held(step.result)) for step in found):
            # Two tensors that begin equal don't stay so, so each is handed out once.
            found = [step for step in found if step not in self._used][:1]
            self._used.update(found)
        for step in found[1:]:
            results = (steps.tensors(pieces.held(each.result)) for each in (found[0], step))
            for pair in zip(*results, strict=False):
                self._unite(*pair)
        return found[0] if found else None

    def _unite(self, a: torch.Tensor, b: torch.Tensor) -> None:
        ours, theirs = (self._equals.setdefault(id(x), [x]) for x in (a, b))
        if ours is not theirs:
            ours += theirs
            self._equals |= dict.fromkeys(map(id, theirs), ours)

    def _readers(self, x: torch.Tensor) -> Iterator[Step]:
        """Those of all its equals, among which it finds the results of identities."""
        equals = self._equals.setdefault(id(x), [x])
        for equal in equals:
            for step in self._prover.readers.get(id(equal), ()):
                if self._is_identity(step.function, step.args, step.kwargs, step.result):
                    self._unite(x, step.result)
                yield step

    def _is_identity(self, function: Any, args: Any, kwargs: Any, result: Any) -> bool:
        """Not where a write could tell a copy from a view."""
        if function not in IDENTITIES or not args or id(args[0]) in self._unknown:
            return False
        pairs = IDENTITIES[function](args, kwargs, result)
        if pairs is None or self._is_written((args[0], result)):
            return False
        return all(self._are_equal_numbers(*pair) for pair in pairs)

    def _is_like(self, step: Step, function: Any, operands: list[Any]) -> bool:
        is_alike = step.function == function and step.modes == steps.modes()
        return is_alike and self._are_equal(operands, self._prover.operands[step])

    def _are_equal(self, ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
        return len(ours) == len(theirs) and all(map(self._is_equal, ours, theirs))

    def _is_equal(self, a: Any, b: Any) -> bool:
        if a is b:
            return True
        if isinstance(a, torch.Tensor):
            if self._equals.get(id(a), a) is not self._equals.get(id(b), b):
                list(self._readers(a))
            return self._equals.get(id(a), a) is self._equals.get(id(b), b)
        if isinstance(a, steps.SYMBOLS) or isinstance(b, steps.SYMBOLS):
            return _type_of(a) is _type_of(b) and self._are_equal_numbers(a, b)
        # The text tells the two zeros apart, and takes NaN for NaN.
        return type(a) is type(b) and isinstance(a, _PLAIN) and repr(a) == repr(b)

    def _are_equal_numbers(self, a: Any, b: Any) -> bool:
        a, b = steps.expression_of(a), steps.expression_of(b)
        if a == b or (a, b) in self._proved:
            return True
        prover, sizes = self._prover, self._replay.sizes
        if not (a.is_integer and b.is_integer and names_in(a) | names_in(b) <= sizes.keys()):
            return False
        if value_at(a, sizes) != value_at(b, sizes):
            return False
        symbols = prover.capture.symbols
        # sympy would settle it by taking every size for positive.
        differ = prover.space.conditions([Condition(sympy.Ne(a, b, evaluate=False))], symbols)
        met = prover.space.conditions(self._replay.conditions, symbols)
        if differ and not prover.solver.is_empty([*self._region, *met, *differ], is_bounded=False):
            return False
        self._proved.add((a, b))
        return True

    def _unknown_result(self, function: Any, args: Any, kwargs: Any) -> Any:
        concrete = functools.partial(steps.concrete, sizes=self._replay.sizes)
        try:
            result, given = self._prover.bench.call(
                function, *steps.mapped((args, kwargs), concrete)
            )
        except Exception:
            raise self._replay.differs() from None
        is_pure = isinstance(result, torch.Tensor) and not any(x is result for x in given)
        if not is_pure or steps.has_written(given) or len(self._unknown) >= _MOST_UNKNOWN_CALLS:
            raise self._replay.differs()
        return self._unknown.setdefault(id(result), result)

    def ends_alike(self, ending: Ending) -> bool:
        def flat(each: Ending) -> list[Any]:
            return list(steps.tokens((each.outputs, each.assigned, each.changes)))

        is_through = self._epoch == len(self._prover.effects)
        return is_through and self._are_equal(flat(ending), flat(self._prover.trace.ending))


def _type_of(number: Any) -> type:
    return number.node.pytype if isinstance(number, steps.SYMBOLS) else type(number)
