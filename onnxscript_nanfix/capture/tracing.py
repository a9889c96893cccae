"""Watch the model's Python while torch traces it: what it is given, calls, returns and assigns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from onnxscript_nanfix.capture import (
    assignments,
    frames,
    functions,
    gradients,
    markers,
    pieces,
    rows,
    snapshots,
    sparse,
    steps,
)
from onnxscript_nanfix.capture.calls import packet_name, pytree, written
from onnxscript_nanfix.capture.eager import storage
from onnxscript_nanfix.capture.hints import Tie
from onnxscript_nanfix.capture.inputs import Axis
from onnxscript_nanfix.capture.programs import symbolic_sizes, value_of
from onnxscript_nanfix.capture.recording import Recorder
from onnxscript_nanfix.capture.steps import Step


@dataclasses.dataclass(frozen=True)
class Ending:
    """What a call of the model leaves behind."""

    outputs: list[Any]
    # By their names, the new tensors of buffers.
    assigned: dict[str, torch.Tensor]
    # The names of whatever else it has changed.
    changes: list[str]


@dataclasses.dataclass(frozen=True)
class Trace:
    """All that the model's Python did with tensors, in torch's stand-ins for them."""

    leaves: list[Any]
    structure: Any
    weights: dict[str, torch.Tensor]
    steps: list[Step]
    ending: Ending
    # The ids of the tensors whose sizes it read, and the storages that it wrote to.
    measured: frozenset[int]
    written: frozenset[int]


def truth(x: torch.Tensor) -> Any:
    """`bool(x)` up to its question, so that a replay can give that another answer."""
    return (x != 0).item()


class Tracer:
    """Of one attempt to capture.

    Args:
        ties: torch is told of these before the model runs.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        recorder: Recorder,
        ties: Sequence[Tie],
        *,
        is_below_autograd: bool,
    ) -> None:
        self._model, self._recorder, self._ties = model, recorder, ties
        self._is_below_autograd = is_below_autograd
        self._weights = {name: slot.tensor for name, slot in assignments.slots(model).items()}
        self.symbols: dict[Axis, str] = {}
        self.changes: list[str] = []
        # Whether the model has been called, and whether it has used `vmap` or its kin.
        self.is_called = self.has_transforms = False
        # The last error that one of torch's functions has raised.
        self.failure: BaseException | None = None
        # None if some of the work was not seen, as inside `torch.cond`.
        self.trace: Trace | None = None
        self._steps: list[Step] = []
        self._measured: dict[int, torch.Tensor] = {}
        self._written: set[int] = set()
        self._is_complete = not is_below_autograd
        self._last: Any = None

    def on_module(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        """torch calls the model through a wrapper, which gives the leaves of its outputs."""
        if module._modules.get("_export_root") is not self._model:
            return original(module, *args, **kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        self.is_called = True
        self._begin(symbolic_sizes(leaves))
        slots = assignments.slots(self._model)
        weights = {name: slot.tensor for name, slot in slots.items()}
        sparse.tie(weights, self._weights)
        with snapshots.restoring(self._model) as snapshot:
            self._recorder.is_in_model = True
            try:
                outputs = original(module, *args, **kwargs)
                self._is_complete &= all(map(markers.is_ours, self._new_operators()))
                assigned = assignments.taken_back(slots)
                ending = Ending(list(outputs), assigned, snapshot.changes())
                carried = assignments.that_fit(slots, assigned, self._was_read, ending.changes)
            finally:
                self._recorder.is_in_model = False
        self.changes = [*ending.changes, *(name for name in assigned if name not in carried)]
        if self._is_complete:
            seen = frozenset(self._measured), frozenset(self._written)
            self.trace = Trace(leaves, structure, weights, self._steps, ending, *seen)
        return assignments.written_back(slots, carried, outputs) if carried else outputs

    def _begin(self, sizes: Mapping[Axis, torch.SymInt]) -> None:
        self.symbols = {axis: str(steps.expression_of(size)) for axis, size in sizes.items()}
        self._recorder.sizes = {self.symbols[a]: size.node.hint for a, size in sizes.items()}
        self._recorder.environment = next((x.node.shape_env for x in sizes.values()), None)
        with self._recorder.deaf():
            for tie in (each for each in self._ties if {each.axis, each.root} <= sizes.keys()):
                torch._check(tie.derive(sizes[tie.root]) == sizes[tie.axis])
        mode = get_proxy_mode()
        assert mode is not None
        self._last = next(iter(reversed(mode.tracer.graph.nodes)), mode.tracer.graph._root)

    def _was_read(self, x: torch.Tensor) -> bool:
        operands = (steps.tensors((step.args, step.kwargs)) for step in self._steps)
        return any(each is x for given in operands for each in given)

    def _new_operators(self) -> list[torch.fx.Node]:
        """The nodes since the last look, but for arithmetic on sizes and for constants."""
        found = []
        while self._last.next.op != "root":
            self._last = node = self._last.next
            is_operator = isinstance(node.target, torch._ops.OperatorBase)
            name = packet_name(node.target)
            if is_operator and not (name.startswith("sym_") or name == "lift_fresh_copy"):
                found.append(node)
        return found

    def on_function(self, original: Any, handler: Any, function: Any, *given: Any) -> Any:
        """Wraps the place where torch.export swaps one function for another."""
        args, kwargs = given
        if not self._recorder.is_in_model or self._recorder.is_in_step:
            return original(handler, function, args, kwargs)
        function, args, kwargs = rows.joined(function, args, kwargs)
        if function in gradients.FUNCTIONS and not self._is_below_autograd:
            raise gradients.NeedsToGoBelow
        self.has_transforms |= torch._C._functorch.peek_interpreter_stack() is not None
        if on_entries := sparse.replacement(function, args, kwargs):
            self._is_complete = False
            return on_entries, (), {}
        if steps.is_read(function):
            if steps.reads_sizes(function):
                self._measured[id(args[0])] = args[0]
            return original(handler, function, args, kwargs)
        if function is torch.Tensor.__bool__:
            return lambda: bool(self._step(truth, args, {}, lambda: truth(*args))), (), {}
        args, kwargs = functions.prepared(function, args, kwargs, self._recorder.conditions)

        def run() -> Any:
            return functions.call(function, args, kwargs, lambda *call: original(handler, *call))

        return lambda: self._step(function, args, kwargs, run), (), {}

    def _step(self, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        self._is_complete &= all(map(markers.is_ours, self._new_operators()))
        recorder, count = self._recorder, len(self._recorder.conditions)
        recorder.is_in_step = True
        try:
            result = run()
        except BaseException as error:
            self.failure = error
            raise
        finally:
            recorder.is_in_step = False
        nodes = self._new_operators()
        for node in nodes:
            self._examine(node)
        if len(nodes) > 1 or isinstance(result, pieces.Pieces):
            # It is written in Python, and may have read their sizes too.
            self._measured |= {id(each): each for each in steps.tensors((args, kwargs))}
        has_effect = any(map(_has_effect, nodes)) or not steps.tensors(pieces.held(result))
        decided = tuple(each for each in recorder.conditions[count:] if each.decision)
        args, kwargs = steps.mapped((args, kwargs), lambda leaf: leaf)
        kept = list(result) if type(result) is list else result
        self._steps.append(
            Step(function, args, kwargs, kept, frames.source(), has_effect, decided, steps.modes())
        )
        return result

    def _examine(self, node: torch.fx.Node) -> None:
        if not node.stack_trace or packet_name(node.target) == "_assert_async":
            frames.give_line(node)
        changed = map(value_of, written(node.target, node.args, node.kwargs))
        self._written.update(storage(each) for each in changed if isinstance(each, torch.Tensor))
        # After `unsqueeze_`, earlier steps would be seen with the wrong shape.
        reshapes = torch.Tag.inplace_view in getattr(node.target, "tags", ())
        has_a_graph = isinstance(node.target, torch._ops.HigherOrderOperator)
        if has_a_graph or (reshapes and packet_name(node.target) != "detach_"):
            self._is_complete = False


def _has_effect(node: torch.fx.Node) -> bool:
    draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    asserts = packet_name(node.target).startswith("_assert_async")
    return draws or asserts or bool(written(node.target, node.args, node.kwargs))
