"""Whether, where and how far two results differ. Every verdict comes from here."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxscript_nanfix.comparing import scales


class Bounds(NamedTuple):
    # The error of an element that needs no explanation.
    rtol: float
    # The error of a row that rounding may add up to, if no node is guilty.
    drift: float


# By the narrowest numbers that a model computes in, those first.
BOUNDS = {
    "int8": Bounds(2e-2, 0.1),
    "bfloat16": Bounds(8e-2, 0.1),
    "float16": Bounds(1e-2, 0.03),
    "float32": Bounds(1e-4, 3e-4),
    "float64": Bounds(1e-11, 3e-11),
}
# How many times as far as its row one element may drift.
_PEAK = 5
# A row counts as no shorter than this share of a typical one, or than a few typical elements.
_SHORT_ROW, _FEW = 0.1, 16
# The least scale of a probability.
_PROBABILITY = 0.1
# A magnitude that only a mask has.
MASK = 1e30
# Rounding in one operator, in units of the dtype's epsilon.
POINTWISE_ROUNDING = 16
_SUM_ROUNDING = {"bfloat16": 16, "float16": 16, "float32": 512, "float64": 512}
# How far a fault must be past what other rounding does to the reference.
_MARGIN = 16
# For one operator on a runtime: the error, relative to 1 plus the result, that no approximation
# explains, and the one in ULP that an accurate kernel has.
_GROSS = {"bfloat16": 0.25, "float16": 0.05, "float32": 0.005, "float64": 0.005}
_ACCURATE_ULP = 4


def is_float(array: np.ndarray) -> bool:
    return array.dtype.name in _SUM_ROUNDING


def _resolution(dtype: Any) -> float:
    """The difference below which subnormal numbers say nothing."""
    return float(ml_dtypes.finfo(dtype).smallest_subnormal) * 128


def _sizes(expected: np.ndarray) -> np.ndarray:
    """The magnitudes, with 0 for what says nothing of a tensor's scale."""
    size = np.abs(np.atleast_1d(expected).astype(np.float64))
    return np.where(size < MASK, size, 0)


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """For a model's outputs: |actual - expected| <= atol + rtol * |expected|."""

    rtol: float | None = None
    atol: float | None = None
    # A key of `BOUNDS`, between two files. Without it the dtype decides, and must be the same.
    precision: str | None = None
    # The same for each output, by what feeds it, if that is known.
    precisions: tuple[str, ...] = ()
    # The positions of the outputs that hold probabilities, maybe beside other numbers.
    probabilities: frozenset[int] = frozenset()
    # The default atol is rtol times a band's typical magnitude, or times this if it is larger.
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

    def at(self, position: int) -> Tolerance:
        """For one output."""
        if not self.precisions:
            return self
        return dataclasses.replace(self, precision=self.precisions[position], precisions=())

    def bounds(self, expected: np.ndarray) -> Bounds:
        return BOUNDS[self.precision or expected.dtype.name]

    def resolution(self, expected: np.ndarray) -> float:
        return _resolution(self.precision if self.precision in _SUM_ROUNDING else expected.dtype)

    def bands(self, expected: np.ndarray, position: int) -> Iterator[tuple[Any, np.ndarray]]:
        """The index of each band of an output, and its magnitudes."""
        size = _sizes(expected)
        found = scales.bands(size, has_probabilities=position in self.probabilities)
        for band in found:
            index = np.ix_(*band) if len(found) > 1 else ...
            yield index, size[index]

    def allowed(self, expected: np.ndarray, position: int = -1) -> np.ndarray | int:
        if not (is_float(expected) and expected.size):
            return 0
        rtol = self.bounds(expected).rtol if self.rtol is None else self.rtol
        relative = rtol * np.abs(expected.astype(np.float64))
        if self.atol is not None:
            return self.atol + relative
        typical = np.empty(expected.shape or 1)
        for index, size in self.bands(expected, position):
            typical[index] = max(np.median(size[size > 0]) if size.any() else 0, self.least_scale)
        absolute = np.maximum(rtol * typical.reshape(expected.shape), self.resolution(expected))
        return relative + absolute


def own_rounding(result: np.ndarray, *, sums: bool, rtol: float | None) -> np.ndarray | int:
    """How far one operator may err by rounding, but no farther than `rtol` allows."""
    if not is_float(result):
        return 0
    info, size = ml_dtypes.finfo(result.dtype), np.abs(result.astype(np.float64))
    if sums:
        # A sum errs in proportion to its terms, for which the largest result stands. Mask values
        # near the dtype's limit don't count.
        size = np.maximum(size, size[size < float(info.max) / 4].max(initial=0))
    units = _SUM_ROUNDING[result.dtype.name] if sums else POINTWISE_ROUNDING
    relative = min(units * float(info.eps), max(rtol or np.inf, float(info.eps)))
    return np.maximum(relative * size, _resolution(result.dtype))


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
        actual, expected = (
            f"{each:.8g}" if isinstance(each, int | float) else repr(each)
            for each in (self.actual, self.expected)
        )
        return (
            f"{what} differs in {self.count} of its elements: at {list(self.index)} "
            f"it is {actual}, not {expected}"
        )


def _mismatch(kind: str, actual: np.ndarray, expected: np.ndarray, rank: np.ndarray) -> Mismatch:
    """At the element of the highest rank. Those that are right have rank 0."""
    flat = int(np.argmax(rank))
    index = tuple(map(int, np.unravel_index(flat, rank.shape)))
    count = int(np.count_nonzero(rank))
    return Mismatch(kind, expected.item(flat), actual.item(flat), index, count)


@np.errstate(all="ignore")
def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Of each element. It is infinite where a NaN or an infinity is out of place."""
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    errors = np.asarray(np.abs(got - wanted))
    if not np.isfinite(errors).all():
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        errors = np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))
    return errors


def wrong_elements(actual: np.ndarray, expected: np.ndarray, allowed: Any) -> np.ndarray:
    if not is_float(expected):
        return np.asarray(actual != expected)
    errors = _errors(actual, expected)
    return np.asarray((errors > allowed) | np.isinf(errors))


def _of_another_form(actual: np.ndarray, expected: np.ndarray, allowed: Any) -> Mismatch | None:
    is_exact = isinstance(allowed, Tolerance) and allowed.precision is None
    kinds = {"f" if is_float(x) else x.dtype.kind.replace("u", "i") for x in (actual, expected)}
    if len(kinds) > 1 or (is_exact and actual.dtype != expected.dtype):
        return Mismatch("dtype", expected.dtype.name, actual.dtype.name)
    if actual.shape != expected.shape:
        return Mismatch("shape", list(expected.shape), list(actual.shape))
    return None


def compare(
    actual: np.ndarray, expected: np.ndarray, allowed: Any, position: int = -1
) -> Mismatch | None:
    """`allowed` is a `Tolerance`, or the largest error of each element."""
    if mismatch := _of_another_form(actual, expected, allowed):
        return mismatch
    if isinstance(allowed, Tolerance):
        allowed = allowed.allowed(expected, position)
    if not (wrong := wrong_elements(actual, expected, allowed)).any():
        return None
    if not is_float(expected):
        return _mismatch("value", actual, expected, wrong)
    special = wrong & ~(np.isfinite(actual) & np.isfinite(expected))
    if special.any():
        return _mismatch("special", actual, expected, wrong + 2 * special)
    with np.errstate(all="ignore"):
        rank = np.where(wrong, _errors(actual, expected) / allowed, 0)
    return _mismatch("value", actual, expected, rank)


def compare_all(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: Tolerance
) -> dict[int, Mismatch]:
    """The outputs that differ, by position."""
    pairs = enumerate(zip(actual, expected, strict=True))
    found = (
        (position, compare(*pair, tolerance.at(position), position)) for position, pair in pairs
    )
    return {position: mismatch for position, mismatch in found if mismatch}


def zero_of_other_sign(actual: np.ndarray, expected: np.ndarray) -> Mismatch | None:
    """No fault by itself, but it is one where a later operator tells the two zeros apart."""
    if not is_float(expected):
        return None
    wrong = (actual == 0) & (expected == 0) & (np.signbit(actual) != np.signbit(expected))
    return _mismatch("zero", actual, expected, np.asarray(wrong)) if wrong.any() else None


def _drift(errors: np.ndarray, band: np.ndarray, least_scale: float) -> float:
    """The error of a band's worst row, relative to that row.

    What all elements of a row share doesn't count: an offset of logits says nothing.
    """
    size, count = np.abs(band), band.shape[-1]
    typical = max(math.sqrt(np.mean(size**2)), least_scale, 1e-150)
    least_length = typical * max(_SHORT_ROW * math.sqrt(count), math.sqrt(min(count, _FEW)))
    spread = np.linalg.norm(band - band.mean(-1, keepdims=True), axis=-1)
    lengths = np.maximum(np.linalg.norm(size, axis=-1) if count <= _FEW else spread, least_length)
    rows = np.linalg.norm(errors, axis=-1) / lengths
    return float(max(rows.max(), (errors / np.maximum(size, typical)).max() / _PEAK))


@np.errstate(all="ignore")
def distance(
    actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, position: int = -1
) -> float:
    """How many times as far apart two outputs are as rounding may take them.

    It is infinite for another shape, and for a NaN or an infinity out of place.
    """
    if _of_another_form(actual, expected, tolerance):
        return math.inf
    if not is_float(expected):
        wrong = np.asarray(actual != expected)
        return 2 + 8 * float(wrong.mean()) if wrong.any() else 0
    errors = _errors(actual, expected)
    if not errors.any() or np.isinf(errors).any():
        return math.inf if errors.any() else 0
    beyond = np.where(errors > 0, errors / tolerance.allowed(expected, position), 0)
    plain = min(float(beyond.max()), 1e30)
    if not tolerance.is_default:
        return plain
    is_mask = (np.abs(expected.astype(np.float64)) >= MASK) & (beyond <= 1)
    errors = np.atleast_1d(np.where(is_mask, 0, errors))
    drift = 0.0
    for index, size in tolerance.bands(expected, position):
        is_probability = position in tolerance.probabilities and size.max() <= 1
        least_scale = max(tolerance.least_scale, _PROBABILITY * is_probability)
        band = np.copysign(size, np.atleast_1d(expected.astype(np.float64))[index])
        drift = max(drift, _drift(errors[index], band, least_scale))
    return min(plain, drift / tolerance.bounds(expected).drift)


def distance_of_all(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: Tolerance
) -> float:
    pairs = enumerate(zip(actual, expected, strict=True))
    return max((distance(*pair, tolerance.at(n), n) for n, pair in pairs), default=0)


def _is_within(
    actual: np.ndarray, expected: np.ndarray, allowed: Any, plain: np.ndarray, others: list[Any]
) -> bool:
    if any(each.shape != expected.shape for each in (plain, *others)):
        return False
    if is_float(expected):
        moves = np.array([_errors(each, plain) for each in others])
        moves = np.atleast_1d(np.where(np.isfinite(moves), moves, 0).max(0))
        for index, _ in Tolerance().bands(expected, -1):
            moves[index] = moves[index].max()
        allowed = allowed + _MARGIN * moves.reshape(expected.shape)
    unstable = np.any([wrong_elements(each, plain, allowed) for each in others], 0)
    return not (wrong_elements(actual, expected, allowed) & ~unstable).any()


def is_rounding(
    actual: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    tolerance: Tolerance,
    roundings: Callable[[], Sequence[Sequence[np.ndarray]]],
) -> bool:
    """Whether the outputs match, or the reference's own move about as far under other rounding.

    Args:
        roundings: Gives the reference's outputs as they are, and then under other roundings.
    """
    wrong = compare_all(actual, expected, tolerance)
    # A NaN or an infinity on one side is never rounding.
    if not (wrong and tolerance.is_default and all(m.kind == "value" for m in wrong.values())):
        return not wrong
    plain, *others = roundings()
    return all(
        _is_within(
            *(actual[n], expected[n], tolerance.at(n).allowed(expected[n], n)),
            *(plain[n], [each[n] for each in others]),
        )
        for n in wrong
    )


def has_numbers(output: np.ndarray) -> bool:
    return bool(output.size) and not (is_float(output) and np.isnan(output).all())


def is_void(outputs: Sequence[np.ndarray]) -> bool:
    """Whether there is nothing to compare, but for a count of 0 beside what is empty."""
    filled = list(filter(has_numbers, outputs))
    are_counts = not any(is_float(each) or each.any() for each in filled)
    return not filled or (are_counts and len(filled) < len(outputs))


def wrong_for_a_kernel(actual: np.ndarray, expected: np.ndarray, *, digits: bool) -> np.ndarray:
    """The elements that one operator gets grossly wrong, or with `digits`, in its last ones."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return np.ones(expected.shape, bool)
    if not is_float(expected):
        return wrong_elements(actual, expected, 0)
    info, size = ml_dtypes.finfo(expected.dtype), np.abs(expected.astype(np.float64))
    if not digits:
        return wrong_elements(actual, expected, _GROSS[expected.dtype.name] * (size + 1))
    with np.errstate(all="ignore"):
        unit = 2 ** np.floor(np.log2(size)) * float(info.eps)
    unit = np.maximum(unit, float(info.smallest_subnormal))
    other_zero = (size == 0) & (np.signbit(actual) != np.signbit(expected))
    return wrong_elements(actual, expected, _ACCURATE_ULP * unit) | other_zero
