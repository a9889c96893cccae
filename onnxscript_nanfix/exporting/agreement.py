"""Compare a capture with eager on the example. Some of Python's choices leave no condition."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from onnxscript_nanfix import _upstream
from onnxscript_nanfix.capture import containing, eager, eager_kernels, markers, patches, programs
from onnxscript_nanfix.capture.calls import packet_name, pytree
from onnxscript_nanfix.capture.capturing import Capture
from onnxscript_nanfix.capture.inputs import has_values, to_array
from onnxscript_nanfix.capture.patching import patched, quietly
from onnxscript_nanfix.comparing.comparer import Tolerance, compare

_ASSERT = torch.ops.aten._assert_scalar.default


class Disagreement(Exception):
    """The program is not what the model computes."""


class WrongAssumption(BaseException):
    """The file would raise on the example itself, at the line that this holds."""


@dataclasses.dataclass(frozen=True)
class _Result:
    # The outputs and then the buffers, by what a message calls them.
    arrays: dict[str, np.ndarray]
    # Whether it has drawn from torch's random numbers.
    is_random: bool

    def difference(self, expected: _Result) -> str | None:
        outputs = [sum(name.startswith("output") for name in x.arrays) for x in (self, expected)]
        if outputs[0] != outputs[1]:
            return f"it has {outputs[0]} outputs, not {outputs[1]}"
        for name, array in self.arrays.items():
            if name in expected.arrays and (
                found := compare(array, expected.arrays[name], Tolerance())
            ):
                return found.describe(name)
        return None


class _WithoutAssertions(torch.fx.Interpreter):
    def run_node(self, n: torch.fx.Node) -> Any:
        if not packet_name(n.target).startswith("_assert_"):
            return super().run_node(n)
        claim: Any = n.args[0]
        if n.target is _ASSERT and markers.is_kept(n, False) and not self.env[claim]:
            raise WrongAssumption(_upstream.source_line(claim.stack_trace))
        return None


def _run(model: torch.nn.Module, capture: Capture, *, is_eager: bool) -> _Result | None:
    """None if it raises, as an operator does that has no kernel."""
    call = capture.call.copy()
    with (
        contextlib.suppress(Exception),
        quietly(),
        containing.preserving_random_state(),
        eager.preserving(model),
        eager.without_a_tape(model),
        patched(patches.without_effects(is_taken=True)),
    ):
        before = torch.get_rng_state()
        with eager_kernels.fast_products([*call.leaves, *model.parameters()]):
            outputs = model(*call.args, **call.kwargs) if is_eager else _interpreted(capture, call)
        return _Result(_arrays(model, capture, outputs), not torch.get_rng_state().equal(before))
    return None


def _arrays(model: torch.nn.Module, capture: Capture, outputs: Any) -> dict[str, np.ndarray]:
    leaves = (x for x in pytree.tree_leaves(outputs) if isinstance(x, torch.Tensor | int | float))
    found = {f"output {number}": x for number, x in enumerate(leaves)}
    for name, x in model.named_buffers():
        is_carried = (
            name in capture.program.graph_signature.buffers and name not in capture.uncarried
        )
        if is_carried and x.layout == torch.strided:
            found[f"the buffer {name!r}"] = x
    return {name: to_array(x).copy() for name, x in found.items()}


def _interpreted(capture: Capture, call: Any) -> Any:
    program = capture.program
    given = programs.arguments(program, call.leaves, {**program.state_dict, **program.constants})
    with torch.no_grad():
        return _WithoutAssertions(program.graph_module).run(*given, enable_io_processing=False)


@contextlib.contextmanager
def _with_memory_filled() -> Iterator[None]:
    """So that `torch.empty` gives the same each time."""
    with containing.preserving_settings():
        torch.set_deterministic_debug_mode("warn")
        yield


def require(model: torch.nn.Module, capture: Capture) -> None:
    """Raises `Disagreement`, unless the model has a reason of its own to differ."""
    if not all(map(has_values, (*capture.call.leaves, *model.parameters(), *model.buffers()))):
        return
    expected = _run(model, capture, is_eager=True)
    actual = expected and _run(model, capture, is_eager=False)
    if expected is None or actual is None or not actual.difference(expected):
        return
    # It may know that it is being exported, or have noise in it that no seed fixes.
    exporting = patches.as_the_model_sees_an_export(), patches.in_place_of_torch_export()
    with _with_memory_filled():
        actual = _run(model, capture, is_eager=False)
        with patched(*exporting):
            meant, again = (_run(model, capture, is_eager=True) for _ in range(2))
    if (
        actual is None
        or meant is None
        or again is None
        or meant.is_random
        or again.difference(meant)
    ):
        return
    if difference := actual.difference(meant):
        raise Disagreement(difference)
