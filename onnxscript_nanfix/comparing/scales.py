"""The bands of a tensor that live at different scales, such as a detector's boxes and scores."""

from __future__ import annotations

import numpy as np

# The factor between the magnitudes of two bands.
_GAP = 16
# How rarely chance may leave such a gap among few numbers.
_CHANCE = 1e-4
# Below this share of the largest magnitude, a band may be the reference's own rounding.
_NOISE = 1e-6

Band = tuple[np.ndarray, ...]


def _lower_band(size: np.ndarray, axis: int, *, has_probabilities: bool) -> np.ndarray | None:
    """Which positions along an axis lie below its first clear gap in magnitude."""
    others = tuple(each for each in range(size.ndim) if each != axis)
    counts = np.count_nonzero(size, others)
    tops = size.max(others)
    known = np.flatnonzero(tops > _NOISE * tops.max())
    order = known[np.argsort(tops[known])]
    below, above = tops[order[:-1]], tops[order[1:]]
    # Numbers that span many magnitudes, as gated states do, leave wide gaps among their smallest.
    spans, roots = tops.max() / above, 1 / np.cumsum(counts[order[:-1]])
    gaps = np.maximum(_GAP * spans ** (2 * roots), _CHANCE**-roots)
    if has_probabilities:
        gaps = np.where(below <= 1, _GAP, gaps)
    borders = np.flatnonzero(above > gaps * below)
    return tops <= below[borders[0]] if borders.size else None


def bands(size: np.ndarray, *, has_probabilities: bool) -> list[Band]:
    """Split finite magnitudes into bands, each as its positions along every axis."""
    for axis in reversed(range(size.ndim)):
        lower = _lower_band(size, axis, has_probabilities=has_probabilities)
        if lower is None:
            continue
        found = []
        for chosen in map(np.flatnonzero, (lower, ~lower)):
            for band in bands(size.take(chosen, axis), has_probabilities=has_probabilities):
                found.append((*band[:axis], chosen[band[axis]], *band[axis + 1 :]))
        return found
    return [tuple(map(np.arange, size.shape))]
