"""Comparison of two results under the contract."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxscript_nanfix.comparing.tolerances import Tolerance, is_float


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """The most telling element at which two tensors differ."""

    # "dtype", "shape", "special" (a NaN or an infinity is out of place) "value" or "zero".
    kind: str
    expected: Any
    actual: Any
    index: tuple[int, ...] = ()
    count: int = 0

    def describe(self, what: str) -> str:
        if self.kind in ("dtype", "shape"):
            return f"{what} has {self.kind} {self.actual}, not {self.expected}"
        return (
            f"{what} differs in {self.count} of its elements: at {list(self.index)} "
            f"it is {self.actual:.8g}, not {self.expected:.8g}"
        )


def wrong_elements(actual: np.ndarray, expected: np.ndarray, allowed: Any) -> np.ndarray:
    if not is_float(expected):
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
        allowed = allowed.allowed(expected)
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
    if not is_float(expected):
        return None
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
