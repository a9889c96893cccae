"""How far the outputs of a narrow run are from those of a wide one."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxscript_nanfix.comparing import tolerances
from onnxscript_nanfix.comparing.tolerances import is_float


class Level(enum.IntEnum):
    NONE = 0
    SLIGHT = 1
    GROSS = 2
    # A NaN or an infinity on one side only, or another shape.
    SPECIAL = 3


def kinds(x: np.ndarray) -> np.ndarray:
    """0 for a number, 1 and -1 for the infinities, 2 for NaN."""
    return np.where(np.isnan(x), np.int8(2), np.isinf(x) * np.where(x < 0, np.int8(-1), np.int8(1)))


def arrays(outputs: Sequence[Any]) -> list[np.ndarray]:
    """With the tensors of a sequence in a row, and without maps."""
    flat = (one for each in outputs for one in (each if isinstance(each, list) else [each]))
    return [each for each in flat if isinstance(each, np.ndarray)]


@dataclasses.dataclass(frozen=True)
class Damage:
    level: Level
    # The lowest cosine of a row, and the largest error of a row relative to its length.
    cosine: float = 1.0
    error: float = 0.0
    # Where it is worst.
    output: int = 0
    index: tuple[int, ...] = ()
    count: int = 0


def _of_one(position: int, actual: np.ndarray, expected: np.ndarray) -> Damage:
    if actual.shape != expected.shape:
        return Damage(Level.SPECIAL, 0, np.inf, position)

    def at(level: Level, wrong: np.ndarray, cosine: float = 1, error: float = 0) -> Damage:
        index = tuple(map(int, np.argwhere(wrong)[0])) if wrong.any() else ()
        return Damage(level, cosine, error, position, index, int(wrong.sum()))

    if not is_float(expected):
        # A near tie may go either way.
        wrong = np.asarray(actual != expected)
        is_gross = wrong.sum() > max(1, tolerances.SHARE_OF_NEAR_TIES * wrong.size)
        return at(Level.GROSS if is_gross else Level(int(wrong.any())), wrong)
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    if (wrong := np.asarray(kinds(got) != kinds(wanted))).any():
        return at(Level.SPECIAL, wrong, 0, np.inf)
    if not wanted.size:
        return Damage(Level.NONE)
    # Mask values near the limit of float32 would drown the rest.
    is_mask = np.abs(wanted) > tolerances.MASK
    is_plain = np.isfinite(wanted) & ~(is_mask & (np.abs(got - wanted) < 0.01 * np.abs(wanted)))
    got, wanted = np.where(is_plain, got, 0), np.where(is_plain, wanted, 0)
    typical = np.sqrt(np.mean(wanted**2))
    errors = np.abs(got - wanted) / np.maximum(np.maximum(np.abs(wanted), typical), 1e-300)

    a, b = np.atleast_1d(got, wanted)
    lengths, floor = (
        np.linalg.norm(b, axis=-1),
        tolerances.NEGLIGIBLE_ROW * typical * b.shape[-1] ** 0.5,
    )
    error = (np.linalg.norm(a - b, axis=-1) / np.maximum(lengths, max(floor, 1e-300))).max()
    cosines = (a * b).sum(-1) / np.maximum(np.linalg.norm(a, axis=-1) * lengths, 1e-300)
    cosine = np.where(lengths > floor, cosines, 1).min()
    level = Level(sum(errors.max() > bound for bound in tolerances.DAMAGE))
    wrong = np.asarray(errors > tolerances.DAMAGE[max(level - 1, 0)])
    return at(level, wrong, float(cosine), float(error))


@np.errstate(all="ignore")
def damage(actual: Sequence[Any], expected: Sequence[Any]) -> Damage:
    pairs = enumerate(zip(arrays(actual), arrays(expected), strict=True))
    found = [_of_one(position, *pair) for position, pair in pairs] or [Damage(Level.NONE)]
    worst = max(found, key=lambda each: (each.level, each.error))
    cosine, error = min(each.cosine for each in found), max(each.error for each in found)
    return dataclasses.replace(worst, cosine=cosine, error=error)
