"""Distinct elements."""

from __future__ import annotations

from onnxscript_nanfix.formulas.basics import INF, NAN, arange, cast, ints, size_of, sliced
from onnxscript_nanfix.formulas.tracing import BOOL, DOUBLE, FLOAT, INT64, Tensor, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import at_least_1d, is_float, rank
from onnxscript_nanfix.ops.ordering import flattened, in_order

UNIQUE = declare(
    "unique",
    "unique loses values next to a NaN, and nonzero fails in float64 and on a 0-d tensor.",
    Witness("torch.unique(x)", {"x": [NAN, 2.0, 1.0, NAN, 2.0]}),
    ulp=0,
    cases=(
        "torch.unique(x.sign(), dim=-1, return_inverse=True, return_counts=True)",
        "torch.unique_consecutive(x.sign(), return_inverse=True, return_counts=True)",
        "torch.unique_consecutive(x.sign(), dim=0)",
    ),
)


def _rows(x: Tensor, dim: int) -> Tensor:
    order = sorted(range(rank(x)), key=lambda axis: axis != dim % rank(x))
    return op.Flatten(op.Transpose(x, perm=order), axis=1)


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the runs of equal rows: where each starts, the run of each row, and their lengths."""
    # No NaN equals its neighbour, so each stays, as in eager.
    differs = cast(op.Not(op.Equal(sliced(rows, 0, 1), sliced(rows, 0, 0, -1))), INT64)
    changes = op.Concat(ints(1), op.ReduceSum(differs, ints(1), keepdims=False), axis=0)
    is_first = sliced(changes, 0, 0, size_of(rows, 0)) > 0
    starts = op.Squeeze(op.NonZero(is_first), ints(0))
    counts = sliced(op.Concat(starts, size_of(rows, 0), axis=0), 0, 1) - starts
    return starts, op.CumSum(cast(is_first, INT64), 0) - 1, counts


def _asked(values: Tensor, inverse: Tensor, counts: Tensor, *wanted: bool) -> tuple[Tensor, ...]:
    return values, inverse if wanted[0] else ints(), counts if wanted[1] else ints()


@translates(UNIQUE, "_unique2")
def aten__unique2(
    self: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, ...]:
    ordered, order = in_order(flattened(self), 0)
    starts, groups, counts = _runs(op.Unsqueeze(ordered, ints(1)))
    inverse = op.Reshape(op.ScatterElements(groups, order, groups), op.Shape(self), allowzero=True)
    return _asked(op.Gather(ordered, starts), inverse, counts, return_inverse, return_counts)


@translates(UNIQUE, "unique_consecutive")
def aten_unique_consecutive(
    self: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, ...]:
    x = flattened(self) if dim is None else self
    starts, inverse, counts = _runs(_rows(x, dim or 0))
    inverse = op.Reshape(inverse, op.Shape(self), allowzero=True) if dim is None else inverse
    return _asked(
        op.Gather(x, starts, axis=dim or 0), inverse, counts, return_inverse, return_counts
    )


@translates(UNIQUE, "unique_dim")
def aten_unique_dim(
    self: Tensor,
    dim: int,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> tuple[Tensor, ...]:
    keys = cast(_rows(self, dim), DOUBLE if is_float(self) else INT64)
    if is_float(self):
        # Unique can't order a NaN. A slice with one sorts as infinite, and equals no other.
        nans = op.IsNaN(keys)
        numbers = op.Unsqueeze(cast(arange(size_of(keys, 0)) + 1, DOUBLE), ints(1))
        own = numbers * op.ReduceMax(cast(nans, DOUBLE), ints(1))
        keys = op.Concat(op.Where(nans, INF, keys), own, axis=1)
    _, firsts, inverse, counts = op.Unique(keys, axis=0, sorted=True)
    return op.Gather(self, firsts, axis=dim), inverse, counts


@translates(UNIQUE, "_unique")
def aten__unique(
    self: Tensor, sorted: bool = True, return_inverse: bool = False
) -> tuple[Tensor, ...]:
    return aten__unique2(self, sorted, return_inverse)[:2]


@translates(UNIQUE, "nonzero")
def aten_nonzero(self: Tensor) -> Tensor:
    x = at_least_1d(self)
    if x.dtype != FLOAT:
        # TensorRT lists only floats for NonZero, and of those ONNX Runtime has only float32.
        x = cast(cast(x, BOOL), FLOAT) if is_float(x) else cast(x, BOOL)
    positions = op.Transpose(op.NonZero(x), perm=[1, 0])
    return positions if rank(self) else sliced(positions, 1, 0, 0)
