"""`split` and `chunk` of a dynamic axis. torch fixes the number of pieces, even if one is used."""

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
        is_there = not index or self.number > index
        return tuple.__getitem__(self if is_there else (), index)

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


def _length(x: Tensor, dim: Any) -> Any:
    """That of an axis, if it is dynamic and the example has some."""
    length = x.shape[dim] if x.ndim and isinstance(dim, int) else 0
    return length if isinstance(length, torch.SymInt) and size_in_example(length) else None


def _pieces(x: Tensor, dim: int, size: Any) -> Pieces:
    number = (x.shape[dim] + size - 1) // size
    starts = (size * index if index else 0 for index in range(size_in_example(number) or 0))
    found = Pieces(torch.ops.aten.slice(x, dim, start, start + size) for start in starts)
    found.number = number
    return found


def _split(tensor: Tensor, split_size: Any = None, dim: int = 0, **kwargs: Any) -> Any:
    size = kwargs.get("split_size_or_sections", split_size)
    is_open = isinstance(size, int) and size > 0 and _length(tensor, dim) is not None
    return _pieces(tensor, dim, size) if is_open else NotImplemented


def _chunk(input: Tensor, chunks: Any, dim: int = 0) -> Any:
    if not (isinstance(chunks, int) and chunks > 0) or (length := _length(input, dim)) is None:
        return NotImplemented
    return _pieces(input, dim, (length + chunks - 1) // chunks)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.split, Tensor.split), _split),
    **dict.fromkeys((torch.chunk, Tensor.chunk), _chunk),
}
