"""Gaussian elimination and Cholesky's method on batches of small matrices, unrolled.

Each step takes the first row and column off what is left. See Golub and Van Loan, Matrix
Computations, 3.4 and 4.2. All values are float64.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from onnxscript_nanfix.formulas.basics import cast, ints, sliced
from onnxscript_nanfix.formulas.tracing import DOUBLE, INT64, Tensor, constant, immune, op


def _row(x: Tensor) -> Tensor:
    return sliced(x, -2, 0, 1)


def _column(x: Tensor) -> Tensor:
    return sliced(x, -1, 0, 1)


@dataclasses.dataclass(frozen=True)
class Factors:
    # Those of the upper triangle, each from the diagonal on, with its right-hand sides after it.
    rows: list[Tensor]
    # For each step, whether two rows changed places. These and the pivots are [..., 1, 1].
    swaps: list[Tensor]

    @functools.cached_property
    def pivots(self) -> list[Tensor]:
        return [_column(row) for row in self.rows]


def eliminate(augmented: Tensor, size: int, noise: float) -> Factors:
    """With partial pivoting.

    Args:
        noise: A difference below this part of its operands is 0, so that a singular matrix has a
            pivot of 0 and not one of 1e-16.
    """
    rest, rows, swaps = augmented, [], []
    for left in range(size, 1, -1):
        # Any row will do where there is a NaN, which spreads.
        with immune("ArgMax", "nan inf"):
            best = op.ArgMax(op.Abs(_column(rest)), axis=-2)
        row = op.GatherElements(rest, op.Expand(best, op.Shape(_row(rest))), axis=-2)
        is_best = op.Equal(constant(np.arange(1, left)[:, None], INT64), best)
        others = op.Where(is_best, _row(rest), sliced(rest, -2, 1))
        pivot = _column(row)
        factors = _column(others) / op.Where(op.Equal(pivot, 0), 1, pivot)
        before = sliced(others, -1, 1)
        rest = before - factors * sliced(row, -1, 1)
        rest = op.Where(op.Abs(rest) < op.Abs(before) * noise, 0, rest)
        rows.append(row)
        swaps.append(best > 0)
    return Factors([*rows, rest], swaps)


def substitute(rows: Sequence[Tensor]) -> Tensor:
    """The solution, from the last row up. The rows are like those of `Factors`."""
    solution = sliced(rows[-1], -1, 1) / _column(rows[-1])
    for known, row in enumerate(reversed(rows[:-1]), 1):
        rest = sliced(row, -1, known + 1) - op.MatMul(sliced(row, -1, 1, known + 1), solution)
        solution = op.Concat(rest / _column(row), solution, axis=-2)
    return solution


def first_where(flags: Sequence[Tensor]) -> Tensor:
    """The number of the first flag that is true, counted from 1, or else 0."""
    found = cast(0, INT64)
    for number, flag in reversed(list(enumerate(flags, 1))):
        found = op.Where(flag, number, found)
    return found


def cholesky(x: Tensor, size: int) -> tuple[Tensor, list[Tensor]]:
    """The lower factor from the lower triangle, and for each step whether it has failed."""
    rest, columns, failures = x, [], []
    for done in range(size):
        pivot = _row(_column(rest))
        failures.append(op.Not(cast(0, DOUBLE) < pivot))
        root = op.Sqrt(pivot)
        below = sliced(_column(rest), -2, 1) / root
        above = op.Expand(cast(0, DOUBLE), op.Shape(sliced(_column(x), -2, 0, done)))
        columns.append(op.Concat(above, root, below, axis=-2))
        across = op.Unsqueeze(op.Squeeze(below, ints(-1)), ints(-2))
        rest = sliced(sliced(rest, -2, 1), -1, 1) - below * across
    return op.Concat(*columns, axis=-1), failures
