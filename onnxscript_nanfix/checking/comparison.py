"""Comparison of two results under the contract."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_DEFAULT_RTOL = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-11}


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """The most telling element at which two tensors differ."""

    # "dtype", "shape", "special" (a NaN or an infinity is out of place) "value" or "zero".
    kind: str
    expected: Any
    actual: Any
    index: tuple[int, ...] = ()
    count: int = 0


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """|actual - expected| <= atol + rtol * |expected|, with defaults by dtype."""

    rtol: float | None = None
    atol: float | None = None
    # The default atol is rtol times the tensor's typical magnitude, or times this if it is larger.
    least_scale: float = 0.0

    @property
    def is_default(self) -> bool:
        return self.rtol is None and self.atol is None

    def allowed(self, expected: np.ndarray) -> np.ndarray:
        size = np.abs(expected.astype(np.float64))
        rtol = _DEFAULT_RTOL[expected.dtype.name] if self.rtol is None else self.rtol
        if self.atol is not None:
            return self.atol + rtol * size
        # The median, since one mask value of -3e38 would make any mean excuse everything.
        ordinary = size[np.isfinite(size) & (size > 0)]
        typical = float(np.median(ordinary)) if ordinary.size else 0.0
        return rtol * size + max(rtol * max(typical, self.least_scale), resolution(expected))


def resolution(array: np.ndarray) -> float:
    """The difference below which subnormal numbers say nothing."""
    return float(np.finfo(array.dtype).smallest_subnormal) * 128


def to_array(value: Any) -> np.ndarray:
    """A tensor or a number as ONNX holds it: complex numbers are pairs of reals."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value, np.float32 if isinstance(value, float) else None)
    if value.dtype == torch.bfloat16:
        raise TypeError("bfloat16 can't be checked: ONNX Runtime's Python API has no such arrays.")
    tensor = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    return tensor.numpy(force=True)


def wrong_elements(actual: np.ndarray, expected: np.ndarray, allowed: Any) -> np.ndarray:
    if expected.dtype.kind != "f":
        return np.asarray(actual != expected)
    with np.errstate(all="ignore"):
        close = np.abs(actual.astype(np.float64) - expected) <= allowed
    close &= np.isfinite(actual) & np.isfinite(expected)
    return np.asarray(~(close | (actual == expected) | (np.isnan(actual) & np.isnan(expected))))


def compare(actual: np.ndarray, expected: np.ndarray, allowed: Any) -> Mismatch | None:
    """`allowed` is a `Tolerance`, or the largest error of each element."""
    if actual.dtype != expected.dtype:
        return Mismatch("dtype", expected.dtype.name, actual.dtype.name)
    if actual.shape != expected.shape:
        return Mismatch("shape", list(expected.shape), list(actual.shape))
    if isinstance(allowed, Tolerance):
        allowed = allowed.allowed(expected) if expected.dtype.kind == "f" else 0
    wrong = wrong_elements(actual, expected, allowed)
    if not wrong.any():
        return None

    special = wrong & ~(np.isfinite(actual) & np.isfinite(expected))
    with np.errstate(all="ignore"):
        error = np.where(wrong, np.abs(actual.astype(np.float64) - expected), -1)
    worst = np.argmax(special if special.any() else error)
    index = tuple(map(int, np.unravel_index(worst, wrong.shape)))
    kind = "special" if special.any() else "value"
    return Mismatch(kind, expected[index].item(), actual[index].item(), index, int(wrong.sum()))


def zero_of_other_sign(actual: np.ndarray, expected: np.ndarray) -> Mismatch | None:
    """No fault by itself, but it is one where a later operator tells the two zeros apart."""
    wrong = np.asarray(
        (actual == 0) & (expected == 0) & (np.signbit(actual) != np.signbit(expected))
    )
    if not wrong.any():
        return None
    index = tuple(map(int, np.argwhere(wrong)[0]))
    return Mismatch("zero", expected[index].item(), actual[index].item(), index, int(wrong.sum()))


def compare_all(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: Tolerance
) -> dict[int, Mismatch]:
    """The outputs that differ, by position."""
    found = (compare(a, e, tolerance) for a, e in zip(actual, expected, strict=True))
    return {position: mismatch for position, mismatch in enumerate(found) if mismatch}
