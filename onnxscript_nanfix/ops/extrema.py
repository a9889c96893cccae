"""Reductions to the largest or smallest element, and to its index."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxscript_nanfix.formulas.basics import NAN, cast, ints
from onnxscript_nanfix.formulas.tracing import INT64, Tensor, constant, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import comparable, rank, reduced_axes

_ROWS = {"x": [[NAN, 1.0, 2.0], [1.0, NAN, 2.0], [2.0, 1.0, NAN]]}

AMAX = declare(
    "amax",
    "amax, amin, max and min drop a NaN unless it comes first, and amax without dim fails.",
    Witness("x.amax(1)", _ROWS),
    ulp=0,
)

ARGMAX = declare(
    "argmax",
    "argmax and argmin pass over a NaN, where eager gives its index.",
    Witness("x.argmax(1)", _ROWS),
    ulp=0,
)


def _extremum(
    reduce: Callable[..., Tensor], x: Tensor, dim: int | Sequence[int] | None, keepdim: bool
) -> Tensor:
    axes = reduced_axes(x, dim)
    return cast(reduce(comparable(x), ints(*axes), keepdims=keepdim), x.dtype) if axes else x


def _index(locate: Callable[..., Tensor], x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if rank(x) == 0:
        return constant(0, INT64)
    if dim is not None:
        return locate(comparable(x), axis=dim % rank(x), keepdims=keepdim)
    index = locate(op.Reshape(comparable(x), ints(-1)), axis=0, keepdims=False)
    return op.Reshape(index, ints(*[1] * rank(x))) if keepdim else index


@translates(AMAX, "amax")
def aten_amax(self: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    return _extremum(op.ReduceMax, self, dim, keepdim)


@translates(AMAX, "amin")
def aten_amin(self: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    return _extremum(op.ReduceMin, self, dim, keepdim)


@translates(AMAX, "max", "prims::amax")
def aten_max(self: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    return _extremum(op.ReduceMax, self, dims, False)


@translates(AMAX, "min", "prims::amin")
def aten_min(self: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    return _extremum(op.ReduceMin, self, dims, False)


@translates(AMAX, "aminmax")
def aten_aminmax(
    self: Tensor, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _extremum(op.ReduceMin, self, dim, keepdim), _extremum(op.ReduceMax, self, dim, keepdim)


@translates(AMAX, "max.dim")
def aten_max_dim(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _extremum(op.ReduceMax, self, dim, keepdim), aten_argmax(self, dim, keepdim)


@translates(AMAX, "min.dim")
def aten_min_dim(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _extremum(op.ReduceMin, self, dim, keepdim), aten_argmin(self, dim, keepdim)


@translates(ARGMAX, "argmax")
def aten_argmax(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _index(op.ArgMax, self, dim, keepdim)


@translates(ARGMAX, "argmin")
def aten_argmin(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _index(op.ArgMin, self, dim, keepdim)
