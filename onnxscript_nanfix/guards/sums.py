"""Sums, products, norms and the pools that are made of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxscript_nanfix.formulas.basics import INF, NAN, cast, ints, rounds_once
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, HALVES, Tensor, immune, op
from onnxscript_nanfix.guards._declaration import Witness, X, guard
from onnxscript_nanfix.guards.pooling import windows

_LONG, _NARROW = np.broadcast_to(0.01, 4_000_000), (FLOAT, *HALVES)
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceL1": lambda x, axis: np.abs(x).sum(axis),
    "ReduceL2": lambda x, axis: np.sqrt((x * x).sum(axis)),
    "ReduceMean": np.mean,
    "ReduceSum": np.sum,
    "ReduceSumSquare": lambda x, axis: (x * x).sum(axis),
}


def _accumulate(op_type: str, x: Tensor, *axes: Any, **attributes: Any) -> Tensor:
    """In float64, so that the error doesn't grow with the length."""
    return cast(getattr(op, op_type)(cast(x, DOUBLE), *axes, **attributes), x.dtype)


def _keeping_specials(op_type: str, x: Tensor, *axes: Any, **attributes: Any) -> Tensor:
    """The operator on a 0/1 mask, where it is right, finds the results that a value reaches."""
    counter = "ReduceSum" if op_type.startswith("Reduce") else op_type

    def reached_by(condition: Tensor) -> Tensor:
        with immune(counter, "digits"):
            return getattr(op, counter)(cast(condition, FLOAT), *axes, **attributes) > 0

    result, nan = getattr(op, op_type)(x, *axes, **attributes), reached_by(op.IsNaN(x))
    if op_type in ("ReduceProd", "ReduceLogSum"):
        return op.Where(nan, NAN, result)
    up, down = reached_by(op.Equal(x, INF)), reached_by(op.Equal(x, -INF))
    if op_type in ("ReduceL1", "ReduceL2", "ReduceSumSquare") or "Lp" in op_type:
        return op.Where(nan, NAN, op.Where(op.Or(up, down), INF, result))
    result = op.Where(up, INF, op.Where(down, -INF, result))
    return op.Where(op.Or(nan, op.And(up, down)), NAN, result)


def _declare(op_type: str, *witnesses: Witness, symptoms: str = "nan inf") -> None:
    guard(op_type, symptoms, *witnesses, name="keeping_specials")(
        functools.partial(_keeping_specials, op_type)
    )


def _over_axes(right: Callable[..., Any], x: Any = None) -> list[Witness]:
    return [
        Witness(functools.partial(right, axis=axis), {"keepdims": 0}, (X, [axis]), x)
        for axis in (2, 1)
    ]


def _columns(rows: np.ndarray) -> np.ndarray:
    return rows.swapaxes(1, 2)


for _op_type, _right in _REDUCTIONS.items():
    _declare(_op_type, _over_axes(_right)[0], _over_axes(_right, _columns)[1])
# Sizes near 1 keep a product in range, and positive ones keep a sum from cancelling.
_declare("ReduceProd", _over_axes(np.prod, lambda x: np.abs(x) ** 0.01)[0], symptoms="nan")
_LOG_SUM = _over_axes(lambda x, axis: np.log(x.sum(axis)), np.abs)[0]
_declare("ReduceLogSum", _LOG_SUM, symptoms="nan")
_declare("CumSum", Witness(lambda x: x.cumsum(2), inputs=(X, 2)))

_WINDOWS = {"kernel_shape": [3], "strides": [2]}
_declare("AveragePool", Witness(lambda x: windows(x).mean(-1), _WINDOWS))
_declare("LpPool", Witness(lambda x: np.linalg.norm(windows(x), axis=-1), _WINDOWS))
_declare("GlobalAveragePool", Witness(lambda x: x.mean(2, keepdims=True)))
_declare("GlobalLpPool", Witness(lambda x: np.linalg.norm(x, axis=2, keepdims=True)))


@guard("GlobalLpPool", "finite", handles=lambda _, p=2: p in (1, 2), name="global_norm")
def global_norm(x: Tensor, p: int = 2) -> Tensor:
    norm = getattr(op, f"ReduceL{p}")(op.Reshape(x, ints(0, 0, -1)), ints(2))
    return op.Reshape(norm, op.Shape(op.GlobalAveragePool(cast(x, FLOAT))))


for _op_type in ("CumSum", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum"):
    if _op_type == "CumSum":
        # Shorter, since a GPU kernel may sum each prefix anew.
        _long = Witness(np.cumsum, inputs=(X, 0), x=_LONG[:4096], dtypes=_NARROW)
    else:
        _whole = functools.partial(_REDUCTIONS[_op_type], axis=None)
        _long = Witness(_whole, {"keepdims": 0}, x=_LONG, dtypes=_NARROW)
    _cure = functools.partial(_accumulate, _op_type)
    guard(_op_type, "digits", _long, dtypes=_NARROW, costly=_NARROW, name="accumulate")(_cure)


# In float16, a sum of ones stops at 2048, and each of these squares is 0.
_ONES = Witness(np.cumsum, inputs=(X, 0), x=np.ones(4096), dtypes=HALVES[:1], symptom="finite")
_SMALL = Witness(
    lambda x: (x * x).sum(),
    {"keepdims": 0},
    x=np.full(4096, 2.0**-13),
    dtypes=HALVES[:1],
    symptom="finite",
)
# Each value and the result fit float16, and the sum doesn't.
_EIGHTS: dict[str, Any] = {"x": np.full(2**14, 8.0), "dtypes": HALVES[:1], "symptom": "finite"}
for _op_type, _witness in {
    "CumSum": _ONES,
    "ReduceLogSum": Witness(lambda x: np.log(x.sum()), {"keepdims": 0}, **_EIGHTS),
    "ReduceMean": Witness(np.mean, {"keepdims": 0}, **_EIGHTS),
    "ReduceSumSquare": _SMALL,
}.items():
    _widened = rounds_once(getattr(op, _op_type))
    guard(_op_type, "finite", _witness, dtypes=HALVES, name="widened")(_widened)

# These are presumed to drift where ReduceSum does. A product of matrices is summed in blocks.
for _op_type in ("Einsum", "ReduceSumSquare", "ReduceLogSumExp"):
    guard(
        _op_type,
        "digits",
        name="accumulate",
        when=lambda _, *others, equation=None, **__: not (equation and others),
        dtypes=_NARROW,
        costly=_NARROW,
    )(functools.partial(_accumulate, _op_type))
