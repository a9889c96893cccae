"""The order of equal elements, which torch leaves unspecified unless a sort is stable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxscript_nanfix.capture.calls import named_arguments, packet_name
from onnxscript_nanfix.capture.inputs import to_array
from onnxscript_nanfix.comparing.ties import chosen_scores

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
    ours, eagers = (chosen_scores(x, each, axis) for each in (actual, expected))
    if ours is None or eagers is None:
        return False
    return bool(((ours == eagers) | ((ours != ours) & (eagers != eagers))).all())
