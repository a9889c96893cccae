"""Running the user's model without leaving a trace on it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._C import _functorch
from torch.nn.parameter import Parameter, is_lazy

from onnxscript_nanfix.capture import assignments, containing, eager_kernels, fused, snapshots
from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.inputs import Call, has_values, to_array


def storage(x: torch.Tensor) -> int:
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return int(x.untyped_storage()._cdata) if x.layout == torch.strided else id(x)


def copied_on_write(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies that take no memory until they are written to. Views of each other stay so."""
    copies: dict[int, torch.UntypedStorage] = {}

    def copied(x: torch.Tensor) -> torch.Tensor:
        if (
            type(x) is not torch.Tensor
            or x.is_nested
            or x.layout != torch.strided
            or x.is_quantized
        ):
            return x.clone()
        if storage(x) not in copies:
            try:
                copies[storage(x)] = torch._lazy_clone(x).untyped_storage()
            except RuntimeError:
                # Memory that torch didn't allocate, such as that of a mapped file.
                copies[storage(x)] = x.untyped_storage().clone()
        return x.new_empty(0).set_(copies[storage(x)], x.storage_offset(), x.shape, x.stride())

    found = []
    for each in tensors:
        with torch.inference_mode(each.is_inference()):
            found.append(copied(each.data.resolve_conj().resolve_neg()))
    return found


@contextlib.contextmanager
def preserving(model: Any) -> Iterator[snapshots.Snapshot]:
    """The model may do what it likes. Its tensors' own memory is not even written to."""
    with containing.preserving_settings(), snapshots.restoring(model) as snapshot:
        tensors = [x for _, x in snapshot.tensors if not is_lazy(x) and has_values(x)]
        # A subclass has its own idea of its memory.
        tensors = [x for x in tensors if type(x.data) is torch.Tensor]
        before = [(x.data, x.requires_grad, x.grad if x.is_leaf else None) for x in tensors]
        counted = tuple(x for x in tensors if not x.is_inference())
        with torch.autograd._unsafe_preserve_version_counter(counted):
            try:
                for x, copy in zip(tensors, copied_on_write(tensors), strict=True):
                    x.data = copy
                yield snapshot
            finally:
                for x, (data, requires_grad, grad) in zip(tensors, before, strict=True):
                    x.data = data
                    if x.is_leaf:
                        x.requires_grad, x.grad = requires_grad, grad


@contextlib.contextmanager
def without_a_tape(model: torch.nn.Module) -> Iterator[None]:
    """In the caller's grad mode, which a model may ask for, but with nothing to differentiate.

    torch's Transformer modules also ask their weights, so those stay as they are.
    """
    asks_weights = any(isinstance(each, tuple(fused.FORWARDS)) for each in model.modules())
    with contextlib.ExitStack() as stack:
        for weight in () if asks_weights or not torch.is_grad_enabled() else model.parameters():
            if weight.requires_grad and weight.is_leaf:
                stack.callback(weight.requires_grad_(False).requires_grad_, True)
        yield


@contextlib.contextmanager
def _running(model: torch.nn.Module, call: Call) -> Iterator[None]:
    fast = eager_kernels.fast_products([*call.leaves, *model.parameters()])
    with preserving(model), without_a_tape(model), fast:
        yield


def _outputs(model: torch.nn.Module, call: Call, count: int) -> list[np.ndarray]:
    leaves = pytree.tree_leaves(model(*call.args, **call.kwargs))
    outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor | int | float)]
    if len(outputs) != count:
        outputs = list(filter(torch.is_tensor, outputs))
    return [to_array(each).copy() for each in outputs]


def run(model: torch.nn.Module, call: Call, count: int) -> list[np.ndarray]:
    """The outputs, of which the export has `count`: it keeps a number only if that is a size."""
    with _running(model, call):
        return _outputs(model, call.copy(), count)


def run_repeatedly(
    model: torch.nn.Module, call: Call, count: int, carried: Collection[int], most: int
) -> list[tuple[list[np.ndarray], list[str]]]:
    """The outputs of each call and the state that it changes, until a later one changes none.

    Args:
        carried: The leaves that each call gets as the last one left them.
    """
    found: list[tuple[list[np.ndarray], list[str]]] = []
    with _running(model, call):
        last = call.copy()
        while len(found) < 2 or (found[-1][1] and len(found) < most):
            last = call.copy().with_leaves(call.label, {at: last.leaves[at] for at in carried})
            snapshot = snapshots.Snapshot(model)
            # A weight is too large to copy, and so goes by its count of writes.
            weights = {
                name: x._version for name, x in model.named_parameters() if not x.is_inference()
            }
            tensors = [(name, x) for name, x in snapshot.tensors if not isinstance(x, Parameter)]
            before = [_contents(x) for _, x in tensors]
            outputs = _outputs(model, last, count)
            changed = [
                name for (name, x), old in zip(tensors, before, strict=True) if _contents(x) != old
            ]
            changed += [
                n for n, x in model.named_parameters() if n in weights and x._version != weights[n]
            ]
            found.append((outputs, list(dict.fromkeys([*changed, *snapshot.changes()]))))
    return found


def _contents(x: torch.Tensor) -> bytes | None:
    is_plain = type(x) is torch.Tensor and x.layout == torch.strided and not x.is_quantized
    return to_array(x).tobytes() if is_plain and has_values(x) else None


def changes(model: torch.nn.Module, call: Call) -> tuple[list[str], list[str]]:
    """The names of the buffers that a call assigns to, and of the other state that it changes."""
    call, buffers = call.copy(), dict(model.named_buffers())
    with containing.preserving_random_state(), preserving(model), torch.no_grad():
        slots, snapshot = assignments.slots(model), snapshots.Snapshot(model)
        with contextlib.suppress(Exception):
            model(*call.args, **call.kwargs)
        assigned = assignments.taken_back(slots)
        fit = [n for n, x in assigned.items() if n in buffers and x.shape == buffers[n].shape]
        return fit, [*snapshot.changes(), *(name for name in assigned if name not in fit)]


def accepts(model: torch.nn.Module, call: Call) -> bool:
    try:
        run(model, call, 0)
    except Exception:
        return False
    return True
