"""Max pools that keep a NaN and -inf."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import INF, NAN, cast, ints, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, HALVES, Tensor, op
from onnxscript_nanfix.guards._declaration import Witness, examine, guard
from onnxscript_nanfix.guards._tracer import (
    ABOVE_HALF_THE_LIMIT,
    FAR_BELOW,
    can_be_far_below,
    shows,
)


def _kinds(x: Tensor) -> Tensor:
    """1 for NaN, -1 for -inf and otherwise 0."""
    dtype = x.dtype if x.dtype == ir.DataType.FLOAT16 else FLOAT
    kinds = cast(op.IsNaN(x), dtype)
    return kinds - cast(op.Equal(x, -INF), dtype) if can_be_far_below(x) else kinds


def _restored(pooled: Tensor, x: Tensor, kind: Tensor) -> Tensor:
    pooled = op.Where(kind < 0, -INF, pooled) if can_be_far_below(x) else pooled
    return op.Where(kind > 0, NAN, pooled)


def _can_average(x: Tensor, attributes: Mapping[str, Any]) -> bool:
    """Whether AveragePool has the same windows and a kernel, and HardSigmoid keeps a NaN."""
    plain = not attributes.get("ceil_mode") and set(attributes.get("dilations") or [1]) == {1}
    return plain and x.dtype == FLOAT and not shows("HardSigmoid", "nan", FLOAT)


def _restored_by_average(pooled: Tensor, x: Tensor, attributes: Mapping[str, Any]) -> Tensor:
    """The same as `_restored` with fewer passes, since an average keeps a NaN by itself."""
    sizes = {key: attributes.get(key) for key in ("auto_pad", "kernel_shape", "pads", "strides")}
    if not can_be_far_below(x):
        # 0 or NaN. Not a Clip, which a quantizer takes for an activation and drops.
        return pooled + op.HardSigmoid(op.AveragePool(x, **sizes), alpha=-1.0, beta=2 * FAR_BELOW)
    # HardSigmoid is a scale, a shift and a clip in one pass: 0 for -inf, 1 for every other number.
    share = op.AveragePool(op.HardSigmoid(x, alpha=0.5, beta=ABOVE_HALF_THE_LIMIT), **sizes)
    # A window that is all -inf was pooled to the lowest finite value, and is divided by 0.
    return pooled / op.HardSigmoid(share, alpha=2.0**64, beta=0.0)


def windows(x: np.ndarray) -> np.ndarray:
    """Those of a pool with a kernel of 3 and a stride of 2, along a new last axis."""
    return np.lib.stride_tricks.sliding_window_view(x, 3, -1)[..., ::2, :]


_LINES = Witness(lambda x: windows(x).max(-1), {"kernel_shape": [3], "strides": [2]})
# Images with many channels have kernels of their own.
_IMAGES = Witness(
    _LINES.right, {"kernel_shape": [1, 3], "strides": [1, 2]}, x=lambda x: x[None].repeat(16, 1)
)
# So have pools that give their indices too.
_INDEXED = Witness(lambda x: (_LINES.right(x), None), _LINES.attributes)
examine("MaxPool", _LINES, _IMAGES, _INDEXED)


@guard(
    "MaxPool",
    "nan inf",
    handles=lambda x, **given: _can_average(x, given),
    name="max_pool_by_average",
)
def max_pool_by_average(x: Tensor, **attributes: Any) -> tuple[Tensor, Tensor]:
    pooled = _restored_by_average(op.MaxPool(x, **attributes)[0], x, attributes)
    return pooled, max_pool(x, **attributes)[1]


@guard("MaxPool", "nan inf", name="max_pool")
def max_pool(x: Tensor, **attributes: Any) -> tuple[Tensor, Tensor]:
    """Pool the kinds too: their maximum is 1 if any element is NaN, and -1 if all are -inf."""
    kinds = _kinds(x)
    kind, kind_indices = op.MaxPool(kinds, **attributes)
    pooled, indices = op.MaxPool(x, **attributes)
    if x.dtype in HALVES:
        # On Arm, ONNX Runtime's float16 kernel gives no indices.
        indices, kind_indices = (op.MaxPool(widened(y), **attributes)[1] for y in (x, kinds))
    indices = op.Where(op.Equal(kind, 0), indices, kind_indices)
    return _restored(pooled, x, kind), indices


_GLOBAL = Witness(lambda x: x.max(2, keepdims=True))


@guard("GlobalMaxPool", "nan inf", _GLOBAL, name="global_max_pool")
def global_max_pool(x: Tensor) -> Tensor:
    return _restored(op.GlobalMaxPool(x), x, op.GlobalMaxPool(_kinds(x)))


@guard("GlobalMaxPool", "nan inf missing", _GLOBAL, name="global_maximum")
def global_maximum(x: Tensor) -> Tensor:
    shape = op.Shape(op.GlobalMaxPool(_kinds(x)))
    return op.Reshape(op.ReduceMax(op.Reshape(x, ints(0, 0, -1)), ints(2)), shape)
