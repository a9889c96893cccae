"""Every bound on how far two results may be apart."""

from __future__ import annotations

import dataclasses

import ml_dtypes
import numpy as np

_DEFAULT_RTOL = {"bfloat16": 8e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-11}
# Rounding in one operator, in units of the dtype's epsilon.
POINTWISE_ROUNDING = 16
_SUM_ROUNDING = {"bfloat16": 16, "float16": 16, "float32": 512, "float64": 512}
# How far other rounding may move a value, in ULP, and how far past its effect a fault must be.
JITTER_ULP = 2
JITTER_MARGIN = 16
# Within this, a value counts as what a guessed cause would give.
GUESS_RTOL = 4 * float(np.finfo(np.float32).eps)
# Against a wider run: the errors that are slight and gross, relative to an element or to a typical
# one, whichever is larger; and the share of integers that near ties may change.
DAMAGE = (0.1, 0.5)
SHARE_OF_NEAR_TIES = 0.05
# For measure(): the error, relative to 1 plus the result, that no approximation explains, and the
# one in ULP that a witness of accuracy allows.
GROSS = {"bfloat16": 0.25, "float16": 0.05, "float32": 0.005, "float64": 0.005}
WITNESS_ULP = 4
# A magnitude that only a mask has, and the share of a typical row's length that counts as nothing.
MASK = 1e30
NEGLIGIBLE_ROW = 0.1
# The error of a row that a conversion aims at, and the one that it may have. A cosine of 0.999
# allows 0.045, and other inputs than those of the calibration need the rest.
CONVERSION_ERRORS = (0.02, 0.03)


def is_float(array: np.ndarray) -> bool:
    return array.dtype.name in _DEFAULT_RTOL


def resolution(array: np.ndarray) -> float:
    """The difference below which subnormal numbers say nothing."""
    return float(ml_dtypes.finfo(array.dtype).smallest_subnormal) * 128


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """For a model's outputs: |actual - expected| <= atol + rtol * |expected|."""

    rtol: float | None = None
    atol: float | None = None
    # The default atol is rtol times the tensor's typical magnitude, or times this if it is larger.
    least_scale: float = 0.0

    def __post_init__(self) -> None:
        if any(limit is not None and not limit >= 0 for limit in (self.rtol, self.atol)):
            raise ValueError("rtol and atol must be 0 or more.")

    @property
    def is_default(self) -> bool:
        return self.rtol is None and self.atol is None

    @property
    def lenient(self) -> Tolerance:
        """For the saturating functions, which runtimes approximate to an absolute error."""
        return dataclasses.replace(self, least_scale=1.0)

    def allowed(self, expected: np.ndarray) -> np.ndarray | int:
        if not is_float(expected):
            return 0
        size = np.abs(expected.astype(np.float64))
        rtol = _DEFAULT_RTOL[expected.dtype.name] if self.rtol is None else self.rtol
        if self.atol is not None:
            return self.atol + rtol * size
        # The median, since one mask value of -3e38 would make any mean excuse everything.
        ordinary = size[np.isfinite(size) & (size > 0)]
        typical = float(np.median(ordinary)) if ordinary.size else 0.0
        return rtol * size + max(rtol * max(typical, self.least_scale), resolution(expected))


def own_rounding(expected: np.ndarray, *, sums: bool, rtol: float | None) -> np.ndarray | int:
    """How far one operator may err by rounding, but no farther than `rtol` allows."""
    if not is_float(expected):
        return 0
    info, size = ml_dtypes.finfo(expected.dtype), np.abs(expected.astype(np.float64))
    if sums:
        # A sum errs in proportion to its terms, for which the largest result stands. Mask values
        # near the dtype's limit don't count.
        size = np.maximum(size, size[size < float(info.max) / 4].max(initial=0))
    units = _SUM_ROUNDING[expected.dtype.name] if sums else POINTWISE_ROUNDING
    relative = min(units * float(info.eps), max(rtol or np.inf, float(info.eps)))
    return np.maximum(relative * size, resolution(expected))
