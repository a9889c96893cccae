"""Raise where a kernel would end the process on inputs that we made up."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram

from onnxscript_nanfix.capture.calls import intercepting, named_arguments, packet_name, pytree

# On the CPU these read out of bounds, and check nothing first.
_UNCHECKED = ("embedding_bag", "batch_norm")
# On a GPU an index out of range is an assertion, after which the device is of no more use.
_INDEXING = ("embedding", "index", "gather", "scatter", "take", "put", "nll_loss")


def _require_bags(given: dict[str, Any]) -> None:
    offsets = given["offsets"]
    ends = torch.cat([offsets, offsets.new_tensor([given["indices"].numel()])])
    if offsets.numel() <= given["include_last_offset"] or ends[0] != 0 or (ends.diff() < 0).any():
        raise ValueError("These offsets don't divide the indices into bags.")


def _require_channels(given: dict[str, Any]) -> None:
    x, *others = filter(torch.is_tensor, given.values())
    if x.ndim < 2 or not x.shape[1] or any(each.numel() != x.shape[1] for each in others):
        raise ValueError("A batch norm needs one of each statistic for each channel.")


def _on_the_cpu(x: torch.Tensor) -> torch.Tensor:
    """Only indices are copied."""
    return torch.empty_like(x, device="cpu") if x.is_floating_point() else x.cpu()


def _checked(operator: Any, args: Any, kwargs: Any) -> Any:
    name = packet_name(operator)
    if "embedding_bag" in name:
        _require_bags(named_arguments(operator, args, kwargs))
    elif "batch_norm" in name:
        _require_channels(named_arguments(operator, args, kwargs))
    if any(each in name for each in _INDEXING) and not getattr(args[0], "is_cpu", True):
        cpu_args, cpu_kwargs = pytree.tree_map_only(torch.Tensor, _on_the_cpu, (args, kwargs))
        operator(*cpu_args, **cpu_kwargs)
    return operator(*args, **kwargs)


def for_program(program: ExportedProgram, tensors: Iterable[Any]) -> Any:
    """A context for running a program or its model. Most need none, and keep their kernels."""
    names = {packet_name(node.target) for node in program.graph.nodes}
    is_needed = any(each in name for name in names for each in _UNCHECKED)
    is_elsewhere = not all(getattr(each, "is_cpu", True) for each in tensors)
    return intercepting(_checked) if is_needed or is_elsewhere else contextlib.nullcontext()
