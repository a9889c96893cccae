"""Running the user's model without leaving a trace on it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import torch

from onnxscript_nanfix.capture import eager_kernels, fused
from onnxscript_nanfix.capture.calls import pytree, restoring_attributes
from onnxscript_nanfix.capture.inputs import Call, has_values, to_array


@contextlib.contextmanager
def preserving_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=list(devices)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def preserving(model: torch.nn.Module) -> Iterator[None]:
    """Restore every module's attributes, among them `training`, and the contents of its state."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(restoring_attributes(model))
        for module in model.modules():
            state = [
                *filter(torch.is_tensor, vars(module).values()),
                *module.buffers(recurse=False),
            ]
            if getattr(module, "max_norm", None) is not None:
                state += module.parameters(recurse=False)  # An embedding renormalizes its weight.
            for generator in (x for x in vars(module).values() if isinstance(x, torch.Generator)):
                stack.callback(generator.set_state, generator.get_state())
            stack.enter_context(preserving_tensors(state))
        yield


@contextlib.contextmanager
def preserving_tensors(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    saved = [(each, each.detach().clone()) for each in tensors if has_values(each)]
    try:
        yield
    finally:
        for tensor, contents in saved:
            _restore(tensor, contents)


def _restore(tensor: torch.Tensor, contents: torch.Tensor) -> None:
    # Only if it changed: an expanded tensor can't be written to.
    if tensor.layout == torch.strided and not (
        tensor.shape == contents.shape and torch.allclose(tensor, contents, 0, 0, equal_nan=True)
    ):
        tensor.data.resize_as_(contents).copy_(contents)


@contextlib.contextmanager
def _without_a_tape(model: torch.nn.Module) -> Iterator[None]:
    """In the caller's grad mode, which a model may ask for, but with nothing to differentiate.

    torch's Transformer modules also ask their weights, so those stay as they are.
    """
    asks_weights = any(isinstance(each, tuple(fused.FORWARDS)) for each in model.modules())
    with contextlib.ExitStack() as stack:
        for weight in () if asks_weights or not torch.is_grad_enabled() else model.parameters():
            if weight.requires_grad and weight.is_leaf:
                stack.callback(weight.requires_grad_(False).requires_grad_, True)
        yield


def run(
    model: torch.nn.Module, call: Call, count: int, again_with: Collection[int] | None = None
) -> list[np.ndarray]:
    """The outputs, of which the export has `count`: it keeps a number only if that is a size.

    Args:
        again_with: Asks for those of a second call, which gets these leaves as the first left them.
    """
    given, call = call, call.copy()
    fast = eager_kernels.fast_products([*call.leaves, *model.parameters()])
    with preserving(model), _without_a_tape(model), fast:
        if again_with is not None:
            model(*call.args, **call.kwargs)
            call = given.copy().with_leaves(call.label, {at: call.leaves[at] for at in again_with})
        leaves = pytree.tree_leaves(model(*call.args, **call.kwargs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor | int | float)]
        if len(outputs) != count:
            outputs = list(filter(torch.is_tensor, outputs))
        return [to_array(each).copy() for each in outputs]


def accepts(model: torch.nn.Module, call: Call) -> bool:
    try:
        run(model, call, 0)
    except Exception:
        return False
    return True
