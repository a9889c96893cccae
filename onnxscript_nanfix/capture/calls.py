"""Calls of torch's operators and modules: their arguments, and watching them in eager."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["pytree"]


def packet_name(target: Any) -> str:
    """Such as "add" for aten.add.Tensor."""
    return str(getattr(target, "overloadpacket", "")).rpartition(".")[2]


def argument_names(target: Any) -> list[str]:
    return [each.name for each in target._schema.arguments] if hasattr(target, "_schema") else []


def named_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in target._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def is_pointwise(target: Any) -> bool:
    untagged = ("log_sigmoid", "floor_divide", "heaviside", "scalar_tensor", "convert_element_type")
    return torch.Tag.pointwise in getattr(target, "tags", ()) or packet_name(target) in untagged


def mutates(target: Any) -> bool:
    return hasattr(target, "_schema") and (
        # These two write their running statistics without saying so.
        target._schema.is_mutable
        or target._schema.name in ("aten::batch_norm", "aten::instance_norm")
    )


def written(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a call may change."""
    if not mutates(target):
        return []
    given = named_arguments(target, args, kwargs)
    declared = [each.name for each in target._schema.arguments if each.is_write]
    return pytree.tree_leaves(
        [given[name] for name in declared or given if declared or "running" in name]
    )


def intercepting(call: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which each aten operator goes to `call(operator, args, kwargs)`."""

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(func, args, kwargs or {})

    return Mode()
