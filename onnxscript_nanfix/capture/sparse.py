"""Products with sparse matrices, as a gather and a scatter of their entries.

ONNX computes with no sparse tensor, and torch can't trace most of what takes one. So each stands
for its entries here. One that the model makes is a dense tensor that nothing may read.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from onnxscript_nanfix.capture import steps

_ENTRIES = "_nanfix_entries"


@dataclasses.dataclass(frozen=True)
class _Matrix:
    """Entries at one place add up."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[Any, Any]
    layout: torch.layout = torch.sparse_coo

    def stand_in(self) -> Tensor:
        x = self.values.new_empty(()).expand(self.shape)
        vars(x)[_ENTRIES] = self
        return x

    def transposed(self) -> _Matrix:
        return _Matrix(self.columns, self.rows, self.values, self.shape[::-1])

    def times(self, x: Tensor) -> Tensor:
        """Where there is no entry, a NaN in x doesn't count, as it would in a dense product."""
        torch._check(x.shape[0] == self.shape[1])
        terms = x.index_select(0, self.columns) * self.values.reshape(-1, *[1] * (x.ndim - 1))
        return terms.new_zeros(self.shape[0], *x.shape[1:]).index_add(0, self.rows, terms)

    def dense(self) -> Tensor:
        blank = self.values.new_zeros(self.shape)
        return blank.index_put((self.rows, self.columns), self.values, accumulate=True)


def _is_sparse(x: Tensor) -> bool:
    return _ENTRIES in vars(x) or (x.layout != torch.strided and not x.is_nested)


def _require_matrix(shape: Any, values: Tensor) -> None:
    if len(shape) != 2 or values.ndim != 1:
        raise NotImplementedError("a sparse tensor is no plain matrix. Make it dense")


def _matrix(x: Any) -> _Matrix | None:
    """None for what is dense."""
    if not isinstance(x, Tensor) or not _is_sparse(x):
        return None
    if isinstance(found := vars(x).get(_ENTRIES, x), _Matrix):
        return found
    if isinstance(found, torch._subclasses.FakeTensor):
        raise NotImplementedError("an input is sparse. Pass its indices and its values instead")
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        real = found.detach().to_sparse_coo().coalesce()
        _require_matrix(found.shape, real.values())
        rows, columns, values = (each.clone() for each in (*real.indices(), real.values()))
    return _Matrix(rows, columns, values, tuple(found.shape), found.layout)


def tie(stand_ins: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """torch's stand-ins for a model's sparse weights have no entries."""
    for name, x in stand_ins.items():
        if name in weights and _is_sparse(x):
            vars(x)[_ENTRIES] = weights[name]


def _product(a: Tensor, b: Tensor) -> Tensor:
    left, right = _matrix(a), _matrix(b)
    if left and right:
        raise NotImplementedError("two sparse matrices are multiplied. Make one dense")
    if left:
        return left.times(b) if b.ndim < 3 else left.times(b.movedim(-2, 0)).movedim(0, -2)
    return right.transposed().times(a.movedim(-1, 0)).movedim(0, -1) if right else a @ b


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = _product(mat1, mat2) * alpha
    return product + _dense(input) * beta if beta else product


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _product(input, _transposed(weight))
    return product if bias is None else product + bias


def _dense(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return (matrix.dense() if (matrix := _matrix(x)) else x).to(dtype=dtype)


def _transposed(x: Tensor, *axes: int) -> Tensor:
    if axes and (axes[0] - axes[1]) % 2 == 0:
        return x
    return matrix.transposed().stand_in() if (matrix := _matrix(x)) else x.t()


def _on_values(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For what is linear in them, or only converts them."""
    matrix = _matrix(x)
    if matrix is None or any(each.ndim for each in steps.tensors((args, kwargs))):
        return NotImplemented
    return dataclasses.replace(matrix, values=function(matrix.values, *args, **kwargs)).stand_in()


def _in_layout(layout: torch.layout, x: Tensor) -> Tensor:
    if (matrix := _matrix(x)) is None:
        _require_matrix(x.shape, x.flatten())
        rows, columns = x.nonzero().unbind(1)
        matrix = _Matrix(rows, columns, x[rows, columns], (x.shape[0], x.shape[1]))
    return dataclasses.replace(matrix, layout=layout).stand_in()


def _from_coordinates(indices: Any, values: Any, size: Any = None, **options: Any) -> Tensor:
    indices = torch.as_tensor(indices).long()
    values = torch.as_tensor(values, dtype=options.get("dtype"))
    size = (indices.amax(1) + 1).tolist() if size is None else size
    _require_matrix(size, values)
    return _Matrix(indices[0], indices[1], values, tuple(size)).stand_in()


def _from_compressed_rows(
    crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any
) -> Tensor:
    ends, columns = torch.as_tensor(crow_indices)[1:].long(), torch.as_tensor(col_indices).long()
    rows = torch.searchsorted(ends, torch.arange(columns.shape[0], device=ends.device), right=True)
    size = (ends.shape[0], columns.max().item() + 1) if size is None else size
    made = _from_coordinates(torch.stack([rows, columns]), values, size, **options)
    return _in_layout(torch.sparse_csr, made)


_MAKERS: dict[Any, Callable[..., Any]] = {
    torch.sparse_coo_tensor: _from_coordinates,
    torch.sparse_csr_tensor: _from_compressed_rows,
    Tensor.to_sparse: functools.partial(_in_layout, torch.sparse_coo),
    Tensor.to_sparse_csr: functools.partial(_in_layout, torch.sparse_csr),
    Tensor.to_sparse_csc: functools.partial(_in_layout, torch.sparse_csc),
}
# By the name of a function or an attribute.
_USES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys("mm mv matmul __matmul__ spmm dsmm _sparse_mm".split(), _product),
    **dict.fromkeys(("addmm", "_sparse_addmm"), _addmm),
    **dict.fromkeys(("t", "T", "mT", "transpose"), _transposed),
    **dict.fromkeys(("coalesce", "detach"), lambda x: x),
    "linear": _linear,
    "to_dense": _dense,
    "layout": lambda x: vars(x).get(_ENTRIES, x).layout,
    "is_sparse": lambda x: vars(x).get(_ENTRIES, x).layout == torch.sparse_coo,
}
_LINEAR = "to float double half cpu neg mul __mul__ __rmul__ div __truediv__".split()


def replacement(function: Any, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    """None for a call that has nothing to do with sparse tensors, or only reads one's shape."""
    name = steps.name_of(function)
    if function not in _MAKERS and not any(map(_is_sparse, steps.tensors((args, kwargs)))):
        return None
    if name not in _USES and steps.is_read(function):
        return None

    def call() -> Any:
        linear = functools.partial(_on_values, function) if name in _LINEAR else None
        chosen = _MAKERS.get(function) or _USES.get(name) or linear
        result = chosen(*args, **kwargs) if chosen else NotImplemented
        if result is NotImplemented:
            raise NotImplementedError(f"{name}() is given a sparse tensor. Call to_dense() first")
        return result

    return call
