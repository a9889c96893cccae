"""The order of equal elements, which torch leaves unspecified unless a sort is stable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxscript_nanfix.capture.calls import named_arguments, packet_name
from onnxscript_nanfix.capture.inputs import to_array

RANKINGS = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode")


def differ_only_in_ties(
    operator: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    actual: np.ndarray,
    expected: np.ndarray,
) -> bool:
    """Whether two results for an operator's indices point at equal values, each at its own."""
    if packet_name(operator) not in RANKINGS or actual.dtype != np.int64:
        return False
    given = named_arguments(operator, args, kwargs)
    x, axis = np.atleast_1d(to_array(args[0])), given.get("dim")
    if given.get("stable") or axis is None or actual.shape != expected.shape:
        return False
    if not ((actual >= 0) & (actual < x.shape[axis])).all():
        return False
    actual, expected = (
        i if i.ndim == x.ndim else np.expand_dims(i, axis) for i in (actual, expected)
    )
    ours, eagers = (np.take_along_axis(x, each, axis) for each in (actual, expected))
    same = (ours == eagers) | ((ours != ours) & (eagers != eagers))
    return bool(same.all() and np.diff(np.sort(actual, axis), axis=axis).all())
