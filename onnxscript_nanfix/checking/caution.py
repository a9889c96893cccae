"""Raise where a kernel would end the process on inputs that we made up."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.capture import eager
from onnxscript_nanfix.capture.calls import intercepting, named_arguments, packet_name, pytree
from onnxscript_nanfix.capture.inputs import Call

# On the CPU these read out of bounds, and check nothing first.
_UNCHECKED = ("embedding_bag", "batch_norm", "segment_reduce")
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


def _require_segments(given: dict[str, Any]) -> None:
    data, bounds = given["data"], given["offsets"]
    if bounds is None:
        bounds = torch.nn.functional.pad(given["lengths"], (1, 0)).cumsum(-1)
    axis = given["axis"] % data.ndim
    is_inside = ((bounds >= 0) & (bounds <= data.shape[axis])).all()
    if bounds.shape[:-1] != data.shape[:axis] or not is_inside or (bounds.diff() < 0).any():
        raise ValueError("These lengths or offsets don't divide the data into segments.")


def _on_the_cpu(x: torch.Tensor) -> torch.Tensor:
    """Only indices are copied."""
    return torch.empty_like(x, device="cpu") if x.is_floating_point() else x.cpu()


def _checked(operator: Any, args: Any, kwargs: Any) -> Any:
    name = packet_name(operator)
    if "embedding_bag" in name:
        _require_bags(named_arguments(operator, args, kwargs))
    elif "batch_norm" in name:
        _require_channels(named_arguments(operator, args, kwargs))
    elif "segment_reduce" in name:
        _require_segments(named_arguments(operator, args, kwargs))
    if any(each in name for each in _INDEXING) and not getattr(args[0], "is_cpu", True):
        cpu_args, cpu_kwargs = pytree.tree_map_only(torch.Tensor, _on_the_cpu, (args, kwargs))
        operator(*cpu_args, **cpu_kwargs)
    return operator(*args, **kwargs)


def _is_needed(names: Iterable[str], tensors: Iterable[Any]) -> bool:
    is_unchecked = any(each in name for name in names for each in _UNCHECKED)
    return is_unchecked or not all(getattr(each, "is_cpu", True) for each in tensors)


class Screen:
    """Tries made-up inputs on a model of which there may be no program."""

    def __init__(self, model: torch.nn.Module, example: Call) -> None:
        self._model, self._example = model, example

    @functools.cached_property
    def _is_at_risk(self) -> bool:
        names = set()

        def note(operator: Any, args: Any, kwargs: Any) -> Any:
            names.add(packet_name(operator))
            return operator(*args, **kwargs)

        with intercepting(note):
            can_be_watched = eager.accepts(self._model, self._example)
        return can_be_watched and _is_needed(names, self._example.leaves)

    def objection(self, call: Call) -> str | None:
        """Why eager must not run this input unwatched."""
        if self._is_at_risk:
            try:
                with intercepting(_checked):
                    eager.run(self._model, call, 0)
            except Exception as error:
                return first_line(error)
        return None

    def accepts(self, call: Call) -> bool:
        if self._is_at_risk:
            return self.objection(call) is None
        return eager.accepts(self._model, call)
