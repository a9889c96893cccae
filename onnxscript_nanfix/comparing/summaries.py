"""A few numbers on each float value of a model, kept in place of the value."""

from __future__ import annotations

import dataclasses

import ml_dtypes
import numpy as np

_BLOCK = 1 << 22


@dataclasses.dataclass(frozen=True)
class Summary:
    dtype: str
    shape: tuple[int, ...]
    # Of the finite elements: the ends, and the smallest magnitude but for 0.
    low: float = np.inf
    high: float = -np.inf
    smallest: float = np.inf
    zeros: int = 0
    nans: int = 0
    infinities: int = 0

    @classmethod
    def of(cls, array: np.ndarray) -> Summary:
        result, flat = cls(array.dtype.name, array.shape), array.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            x = flat[start : start + _BLOCK]
            x = x.astype(np.float32) if x.itemsize < 4 else x
            nans, finite = 0, x
            if not np.isfinite([x.min(), x.max()]).all():
                nans, finite = int(np.isnan(x).sum()), x[np.isfinite(x)]
            size = np.abs(finite)
            zeros = size.size - int(np.count_nonzero(size))
            smallest = (size[size > 0] if zeros else size).min(initial=np.inf)
            ends = (finite.min(initial=np.inf), finite.max(initial=-np.inf), smallest)
            result |= cls("", (), *map(float, ends), zeros, nans, x.size - finite.size - nans)  # type: ignore[arg-type,call-arg]
        return result

    def __or__(self, other: Summary) -> Summary:
        ends = (
            min(self.low, other.low),
            max(self.high, other.high),
            min(self.smallest, other.smallest),
        )
        counts = (
            self.zeros + other.zeros,
            self.nans + other.nans,
            self.infinities + other.infinities,
        )
        return Summary(self.dtype, self.shape, *ends, *counts)

    @property
    def largest(self) -> float:
        return max(-self.low, self.high, 0.0)

    @property
    def specials(self) -> tuple[int, int]:
        return self.nans, self.infinities

    @property
    def tiny(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).smallest_subnormal)

    def __str__(self) -> str:
        span = [f"{self.low:.4g} to {self.high:.4g}"] * (self.low <= self.high)
        counts = {"NaN": self.nans, "infinite": self.infinities}
        return ", ".join([*span, *(f"{n} {what}" for what, n in counts.items() if n)]) or "empty"
