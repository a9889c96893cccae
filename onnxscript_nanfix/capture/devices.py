"""A model that lives on a GPU, as it would be on the CPU, where eager is the reference.

torch picks other kernels and decompositions by the device, and cuDNN's recurrent ones can't be
captured with dynamic axes.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch

from onnxscript_nanfix.capture.calls import pytree

_CPU = torch.device("cpu")


def _is_elsewhere(leaf: Any) -> bool:
    device = leaf.device if torch.is_tensor(leaf) else leaf
    return isinstance(device, torch.device) and device.type not in ("cpu", "meta")


def _moved(leaf: Any) -> Any:
    if not _is_elsewhere(leaf):
        return leaf
    if not torch.is_tensor(leaf):
        return _CPU
    data = leaf.detach().to(_CPU)
    if isinstance(leaf, torch.nn.Parameter):
        return torch.nn.Parameter(data, leaf.requires_grad)
    return data.requires_grad_(leaf.requires_grad)


def on_the_cpu(model: Any, arguments: Any) -> tuple[Any, Any] | None:
    """Copies of both, or None if they are there already or can't be put there.

    The caller falls back on the model as it is, since its code may name the device.
    """
    if not isinstance(model, torch.nn.Module):
        return None
    held = pytree.tree_leaves([arguments, *(vars(module) for module in model.modules())])
    tensors = [each for each in held if torch.is_tensor(each)]
    kinds = {each.device.type for each in tensors if _is_elsewhere(each)}
    # Under autocast, the device decides the dtypes that the user asks for.
    if not kinds or any(map(_is_autocast, kinds)):
        return None
    # What is tied stays tied, and what is on the CPU is shared.
    unique = {id(each): each for each in held if torch.is_tensor(each) or _is_elsewhere(each)}
    with contextlib.suppress(Exception):
        return copy.deepcopy((model, arguments), {key: _moved(x) for key, x in unique.items()})
    return None


def _is_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
