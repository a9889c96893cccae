"""`split` and `chunk` of a dynamic axis. torch fixes the number of pieces, even if one is used."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.capture.programs import size_in_example


class Pieces(tuple[Tensor, ...]):
    """As many as the example has. Each use asks just what it needs to know of their number."""

    length: Any
    size: Any
    # None after `split`, which may give any number of them.
    chunks: int | None

    def _has(self, index: int) -> bool:
        if not index or index * self.size < self.length:
            return True
        return self.chunks is not None and index < self.chunks and bool(self.length == 0)

    def _all(self) -> tuple[Tensor, ...]:
        count = tuple.__len__(self)
        if self.chunks is None:
            is_right = int((self.length + self.size - 1) // self.size) == count
        else:
            is_right = self._has(count - 1) and (count == self.chunks or not self._has(count))
        if not is_right:
            raise LookupError("At these sizes there is another number of pieces.")
        return tuple.__getitem__(self, slice(None))

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int) or index < 0:
            return self._all()[index]
        return tuple.__getitem__(self if self._has(index) else (), index)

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


def _pieces(x: Tensor, dim: int, size: Any, chunks: int | None = None) -> Pieces:
    count = size_in_example((x.shape[dim] + size - 1) // size) or 0
    starts = (size * index if index else 0 for index in range(count))
    found = Pieces(torch.ops.aten.slice(x, dim, start, start + size) for start in starts)
    found.length, found.size, found.chunks = x.shape[dim], size, chunks
    return found


def _split(tensor: Tensor, split_size: Any = None, dim: int = 0, **kwargs: Any) -> Any:
    size = kwargs.get("split_size_or_sections", split_size)
    is_open = isinstance(size, int) and size > 0 and _length(tensor, dim) is not None
    return _pieces(tensor, dim, size) if is_open else NotImplemented


def _chunk(input: Tensor, chunks: Any, dim: int = 0) -> Any:
    if not (isinstance(chunks, int) and chunks > 0) or (length := _length(input, dim)) is None:
        return NotImplemented
    return _pieces(input, dim, (length + chunks - 1) // chunks, chunks)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.split, Tensor.split), _split),
    **dict.fromkeys((torch.chunk, Tensor.chunk), _chunk),
}
