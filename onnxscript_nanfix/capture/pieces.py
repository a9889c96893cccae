"""`split` of a dynamic axis. torch fixes the number of pieces, though Python may want only one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.programs import size_in_example


class Pieces(tuple[Tensor, ...]):
    """As many as the example has. Any use but `pieces[i]` reads their number as a plain one."""

    number: Any

    def _all(self) -> tuple[Tensor, ...]:
        return tuple.__getitem__(self, slice(int(self.number)))

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int) or index < 0:
            return self._all()[index]
        if index and not self.number > index:
            raise IndexError("tuple index out of range")
        return tuple.__getitem__(self, index)

    def __len__(self) -> int:
        return len(self._all())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._all())

    def __add__(self, other: Any) -> Any:
        return self._all() + tuple(other)

    def __radd__(self, other: Any) -> Any:
        return other + self._all()

    def __mul__(self, count: Any) -> Any:
        return self._all() * count

    __rmul__ = __mul__


def held(result: Any) -> Any:
    """The tensors in a step's result, with no question asked."""
    return tuple.__getitem__(result, slice(None)) if isinstance(result, Pieces) else result


pytree.register_pytree_node(
    Pieces,
    lambda pieces: (list(pieces), None),
    lambda leaves, _: tuple(leaves),
    serialized_type_name=f"{__name__}.Pieces",
)


def _split(tensor: Tensor, split_size: Any = None, dim: int = 0, **kwargs: Any) -> Any:
    size = kwargs.get("split_size_or_sections", split_size)
    if not (isinstance(size, int) and size > 0 and tensor.ndim):
        return NotImplemented
    length = tensor.shape[dim]
    if isinstance(length, int) or not (example := size_in_example(length)):
        return NotImplemented
    starts = range(0, example, size)
    found = Pieces(torch.ops.aten.slice(tensor, dim, start, start + size) for start in starts)
    found.number = (length + size - 1) // size
    return found


FUNCTIONS: dict[Any, Callable[..., Any]] = {torch.split: _split, Tensor.split: _split}
