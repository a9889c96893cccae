"""An assignment to a buffer, as the write to it that a program can hold."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.programs import size_in_example


class ChangingShape(Exception):
    """An input of a file can't follow a buffer that grows."""


@dataclasses.dataclass(frozen=True)
class Slot:
    owner: dict[str, Any]
    key: str
    # What it held before the call.
    tensor: torch.Tensor
    is_persistent: bool


def slots(model: torch.nn.Module) -> dict[str, Slot]:
    """Of all parameters and buffers, by their names."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        owner: Any
        for owner in (module._parameters, module._buffers):
            for key, tensor in owner.items():
                if tensor is not None:
                    found[f"{path}.{key}".lstrip(".")] = Slot(
                        owner, key, tensor, key not in module._non_persistent_buffers_set
                    )
    return found


def taken_back(before: Mapping[str, Slot]) -> dict[str, torch.Tensor]:
    """Puts the old tensors back, and gives the new ones."""
    found = {}
    for name, slot in before.items():
        new = slot.owner.get(slot.key)
        if new is not None and new is not slot.tensor:
            found[name], slot.owner[slot.key] = new, slot.tensor
    return found


def that_fit(
    before: Mapping[str, Slot],
    assigned: Mapping[str, torch.Tensor],
    was_read: Callable[[torch.Tensor], bool],
    changes: Sequence[str],
) -> dict[str, torch.Tensor]:
    """Those that can be state. Another shape is refused, if the old value was of any use.

    Args:
        changes: The names of the state that can't be carried.
    """
    found, owners = {}, {name.rpartition(".")[0] for name in changes}
    for name, new in assigned.items():
        old, is_beside = before[name].tensor, name.rpartition(".")[0] in owners
        if is_beside and not (before[name].is_persistent or was_read(old)):
            # A table that is made anew, beside the length that it is for. Half of that is no state.
            continue
        if not statically_known_true(sym_eq(tuple(old.shape), tuple(new.shape))):
            if not was_read(old):
                continue
            if old.shape != new.shape:
                raise ChangingShape(
                    f"the buffer {name!r} goes from the shape {list(old.shape)} to "
                    f"{list(map(size_in_example, new.shape))} in one call. Make it an argument "
                    "with a dynamic axis, and return its new value"
                )
        found[name] = new
    return found


def written_back(
    before: Mapping[str, Slot], assigned: Mapping[str, torch.Tensor], outputs: Any
) -> Any:
    """The outputs. They and the new values are copied first, since either may be an old value."""
    outputs = pytree.tree_map_only(torch.Tensor, torch.clone, outputs)
    copies = {name: new.detach().clone() for name, new in assigned.items()}
    for name, new in copies.items():
        old = before[name].tensor
        (old.detach() if old.requires_grad else old).copy_(new)
    return outputs


@contextlib.contextmanager
def under_dynamo(model: torch.nn.Module, names: list[str]) -> Iterator[None]:
    """Dynamo drops an assignment to a buffer, so it gets to trace the writes of these."""
    places = [name.rpartition(".") for name in names]
    owners = [(model.get_submodule(path), key) for path, _, key in places]
    old: list[torch.Tensor] = []

    def lend(*_: Any) -> None:
        for module, key in owners:
            old.append(module._buffers[key])  # type: ignore[arg-type]
            module._buffers[key] = old[-1].clone()

    def write(*_: Any) -> None:
        for module, key in reversed(owners):
            new, module._buffers[key] = module._buffers[key], old.pop()
            module._buffers[key].copy_(new.detach())  # type: ignore[union-attr]

    with contextlib.ExitStack() as hooks:
        if names:
            hooks.enter_context(model.register_forward_pre_hook(lend, prepend=True))
            hooks.enter_context(model.register_forward_hook(write))
        yield
