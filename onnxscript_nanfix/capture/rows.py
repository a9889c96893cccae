"""`list(x)` along a dynamic axis. Its length stays open if the rows are only joined again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnxscript_nanfix.capture.calls import pytree

_USES = """__len__ __iter__ __reversed__ __contains__ __getitem__ __setitem__ __delitem__ __add__
    __iadd__ __mul__ __rmul__ __imul__ __eq__ __ne__ __reduce_ex__ append extend insert pop remove
    clear copy count index reverse sort""".split()


def _after_filling(method: Callable[..., Any]) -> Callable[..., Any]:
    def use(*args: Any, **kwargs: Any) -> Any:
        for each in args:
            if isinstance(each, Rows):
                each.fill()
        return method(*args, **kwargs)

    return use


_Filling: Any = type("_Filling", (list,), {n: _after_filling(getattr(list, n)) for n in _USES})


class Rows(_Filling):
    """Empty until it is used, so that code which goes around its methods fails on the example."""

    # None once it is filled.
    whole: Tensor | None = None

    def fill(self) -> None:
        if (x := self.whole) is not None:
            self.whole = None
            list.extend(self, x.unbind(0))

    def __radd__(self, other: Any) -> Any:
        return other + list(self)


pytree.register_pytree_node(
    Rows,
    lambda rows: (list(rows), None),
    lambda leaves, _: list(leaves),
    serialized_type_name=f"{__name__}.Rows",
)


def as_list(*args: Any) -> Any:
    x = args[0] if len(args) == 1 else None
    if not (isinstance(x, Tensor) and x.ndim and isinstance(x.shape[0], torch.SymInt)):
        return list(*args)
    rows = Rows()
    rows.whole = x
    return rows


def _stacked(x: Tensor, dim: int = 0) -> Tensor:
    return x.movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _concatenated(x: Tensor, dim: int = 0) -> Tensor:
    axis = range(x.ndim - 1)[dim]
    return _stacked(x, axis).flatten(axis, axis + 1)


_JOINS = {torch.stack: _stacked, torch.cat: _concatenated, torch.concat: _concatenated}


def joined(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """A call that joins untouched rows, as one on their tensor. Any other call as it is."""
    is_join = function in _JOINS and args and kwargs.keys() <= {"dim"}
    if is_join and isinstance(args[0], Rows) and args[0].whole is not None:
        return _JOINS[function], (args[0].whole, *args[1:]), kwargs
    return function, args, kwargs
