"""The inputs on which a witness is tried."""

from __future__ import annotations

import itertools

import numpy as np

from onnxscript_nanfix.formulas.basics import INF, NAN
from onnxscript_nanfix.guards._declaration import Witness, Y

# Below, at and above the vector widths, which are 4 to 64 elements.
_LENGTHS = (3, 16, 67)
_VALUES = (NAN, INF, -INF, 0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -3.0, 0.25, 7.0, -20.0, 100.0, -100.0)


def _rows(length: int) -> np.ndarray:
    """A NaN at every position, rows with infinities, and some large values."""
    places = np.arange(length)
    base = np.round(np.sin(places * 1.7 + 1) * 3 * 64) / 64
    rows = [np.where(places == position, NAN, base) for position in places]
    rows += [np.full(length, fill) for fill in (NAN, INF, -INF, 0.25)]
    rows += [np.where(base > 0, *pair) for pair in ((INF, base), (base, -INF), (INF, -INF))]
    rows += [np.where(base > 0, INF, NAN), base, np.resize(_VALUES[3:][::-1], length)]
    return np.array([rows])


def _pairs() -> list[list[np.ndarray]]:
    grid = np.array(list(itertools.product(_VALUES, repeat=2))).T
    return [[each.reshape(1, -1, 15) for each in grid]]


def operands(witness: Witness) -> list[list[np.ndarray]]:
    """X, and Y if the witness has one, for each of several nodes."""
    if witness.x is not None and not callable(witness.x):
        is_whole = any(each.is_integer() for each in witness.dtypes or ())
        return [[np.asarray(witness.x, np.int64 if is_whole else np.float64)]]
    # A tensor that is shorter than any vector takes a kernel's scalar path.
    short = np.array([[[NAN, INF, -INF]]])
    if any(each is Y for each in witness.inputs):
        one = np.ones_like(short)
        return [*_pairs(), [short, one], [one, short]]
    with np.errstate(all="ignore"):
        return [[witness.x(x) if witness.x else x] for x in (*map(_rows, _LENGTHS), short)]


def with_only(kind: str, x: np.ndarray) -> np.ndarray:
    """With 1 in place of the special values that are not of this kind."""
    unwanted = {"finite": ~np.isfinite(x), "nan": np.isinf(x), "inf": np.isnan(x), "both": False}
    return np.where(unwanted[kind], 1, x)
