"""Inverses, solutions and factors of small matrices."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas import elimination
from onnxscript_nanfix.formulas.basics import NAN, cast, ints, sliced, swapped
from onnxscript_nanfix.formulas.tracing import DOUBLE, Tensor, constant, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import rank, static_size

LARGEST = 32

LINALG = declare(
    "linalg",
    "inv, solve, solve_triangular, cholesky and slogdet don't export.",
    Witness("torch.linalg.inv(x)", {"x": [[0.0, 2.0], [4.0, 1.0]]}),
    ulp=16,
)


def _size(matrix: Tensor) -> int:
    size = static_size(matrix, -1) or static_size(matrix, -2)
    if size is None or not 0 < size <= LARGEST:
        raise NotImplementedError(
            f"the matrices must have a static size from 1 to {LARGEST}, not {matrix.shape[-1]}. "
            "Only the axes before their last two can be dynamic"
        )
    return size


def _transposed(x: Tensor, count: int) -> Tensor:
    """Of a value with that many axes."""
    return swapped(x, count, -1, -2)


def _beside(a: Tensor, b: Tensor) -> Tensor:
    """[a | b] in float64, with their batches broadcast."""

    def spread(x: Tensor, other: Tensor) -> Tensor:
        batch = op.Concat(op.Shape(other, end=-2), ints(1, 1), axis=0)
        return op.Expand(cast(x, DOUBLE), batch)

    return op.Concat(spread(a, b), spread(b, a), axis=-1)


def _noise(dtype: ir.DataType) -> float:
    """Above the rounding of float64, and far below the last digit of any narrower input."""
    return 2.0**-50 if dtype == DOUBLE else 2.0**-40


def _info(failed_at: Tensor, batch: Tensor) -> Tensor:
    return cast(op.Reshape(failed_at, op.Shape(batch, end=-2), allowzero=True), ir.DataType.INT32)


def _solved(a: Tensor, b: Tensor, size: int, dtype: ir.DataType) -> tuple[Tensor, Tensor]:
    """The solution, which is NaN where eager raises, and the step at which a pivot is 0."""
    factors = elimination.eliminate(_beside(a, b), size, _noise(dtype))
    failed_at = elimination.first_where([op.Equal(each, 0) for each in factors.pivots])
    solution = op.Where(failed_at > 0, NAN, elimination.substitute(factors.rows))
    return cast(solution, dtype), failed_at


@translates(LINALG, "linalg_inv_ex")
def aten_linalg_inv_ex(A: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    inverse, failed_at = _solved(A, constant(np.eye(_size(A)), DOUBLE), _size(A), A.dtype)
    return inverse, _info(failed_at, A)


@translates(LINALG, "linalg_inv", "inverse")
def aten_linalg_inv(A: Tensor) -> Tensor:
    return aten_linalg_inv_ex(A)[0]


def _solve(A: Tensor, B: Tensor, left: bool) -> tuple[Tensor, Tensor]:
    if rank(B) == 1 or list(B.shape) == list(A.shape[:-1]):
        solution, failed_at = _solved(A, op.Unsqueeze(B, ints(-1)), _size(A), A.dtype)
        return op.Squeeze(solution, ints(-1)), failed_at
    if left:
        return _solved(A, B, _size(A), A.dtype)
    a, b = (_transposed(each, rank(each)) for each in (A, B))
    solution, failed_at = _solved(a, b, _size(A), A.dtype)
    return _transposed(solution, max(rank(A), rank(B))), failed_at


@translates(LINALG, "linalg_solve")
def aten_linalg_solve(A: Tensor, B: Tensor, left: bool = True) -> Tensor:
    return _solve(A, B, left)[0]


@translates(LINALG, "linalg_solve_ex")
def aten_linalg_solve_ex(
    A: Tensor, B: Tensor, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    # The step that fails has the batch of A alone.
    return _solve(A, B, left)[0], aten_linalg_inv_ex(A)[1]


def _triangular(a: Tensor, b: Tensor, size: int, *, upper: bool, unit: bool = False) -> Tensor:
    """In float64. It reads only its own triangle. A lower one is an upper one, read backwards."""

    def backwards(x: Tensor, *axes: int) -> Tensor:
        order = ints(*reversed(range(size)))
        return functools.reduce(lambda y, axis: op.Gather(y, order, axis=axis), axes, x)

    if not upper:
        a, b = backwards(a, -2, -1), backwards(b, -2)
    if unit:
        a = op.Where(constant(np.eye(size), ir.DataType.BOOL), 1, a)
    both = _beside(a, b)
    rows = [sliced(sliced(both, -2, row, row + 1), -1, row) for row in range(size)]
    solution = elimination.substitute(rows)
    return solution if upper else backwards(solution, -2)


@translates(LINALG, "linalg_solve_triangular")
def aten_linalg_solve_triangular(
    self: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a, b = (each if left else _transposed(each, rank(each)) for each in (self, B))
    solution = _triangular(a, b, _size(self), upper=upper == left, unit=unitriangular)
    return cast(solution if left else _transposed(solution, max(rank(self), rank(B))), self.dtype)


@translates(LINALG, "triangular_solve")
def aten_triangular_solve(
    self: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> tuple[Tensor, Tensor]:
    a = _transposed(A, rank(A)) if transpose else A
    solution = _triangular(a, self, _size(A), upper=upper != transpose, unit=unitriangular)
    batch = op.Concat(op.Shape(self, end=-2), ints(1, 1), axis=0)
    return cast(solution, self.dtype), op.Expand(A, batch)


@translates(LINALG, "linalg_cholesky_ex")
def aten_linalg_cholesky_ex(
    self: Tensor, upper: bool = False, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    x = cast(_transposed(self, rank(self)) if upper else self, DOUBLE)
    lower, failures = elimination.cholesky(x, _size(self))
    failed_at = elimination.first_where(failures)
    factor = cast(op.Where(failed_at > 0, NAN, lower), self.dtype)
    return _transposed(factor, rank(self)) if upper else factor, _info(failed_at, self)


@translates(LINALG, "linalg_cholesky", "cholesky")
def aten_linalg_cholesky(self: Tensor, upper: bool = False) -> Tensor:
    return aten_linalg_cholesky_ex(self, upper)[0]


@translates(LINALG, "cholesky_solve")
def aten_cholesky_solve(self: Any, input2: Tensor, upper: bool = False) -> Tensor:
    factors, size = [input2, _transposed(input2, rank(input2))], _size(input2)
    first, second = reversed(factors) if upper else factors
    halfway = _triangular(first, self, size, upper=False)
    return cast(_triangular(second, halfway, size, upper=True), input2.dtype)


@translates(LINALG, "cholesky_inverse")
def aten_cholesky_inverse(self: Tensor, upper: bool = False) -> Tensor:
    return aten_cholesky_solve(constant(np.eye(_size(self)), DOUBLE), self, upper)


@translates(LINALG, "linalg_slogdet", "slogdet")
def aten_linalg_slogdet(A: Tensor) -> tuple[Tensor, Tensor]:
    factors = elimination.eliminate(cast(A, DOUBLE), _size(A), _noise(A.dtype))
    signs = [cast(each > 0, DOUBLE) - cast(each < 0, DOUBLE) for each in factors.pivots]
    signs += [cast(1, DOUBLE) - cast(each, DOUBLE) * 2 for each in factors.swaps]
    logarithm = functools.reduce(op.Add, [op.Log(op.Abs(each)) for each in factors.pivots])
    sign = functools.reduce(op.Mul, signs)
    return cast(op.Squeeze(sign, ints(-2, -1)), A.dtype), cast(
        op.Squeeze(logarithm, ints(-2, -1)), A.dtype
    )
