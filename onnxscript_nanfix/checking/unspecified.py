"""Values that vary with eager's kernel, so that ONNX may have either."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch.export import ExportedProgram
from torch.fx import Node

from onnxscript_nanfix.capture import eager_kernels
from onnxscript_nanfix.capture.inputs import Call, to_array
from onnxscript_nanfix.checking.capturing import Unplaceable
from onnxscript_nanfix.checking.program import Run
from onnxscript_nanfix.comparing.comparer import Tolerance, own_rounding, wrong_elements


def as_usual(actual: np.ndarray, usual: np.ndarray, plain: np.ndarray, allowed: Any) -> np.ndarray:
    """With eager's usual answer wherever it has that of the plain kernels."""
    if actual.dtype != plain.dtype or not actual.shape == usual.shape == plain.shape:
        return actual
    return np.where(wrong_elements(actual, plain, allowed), actual, usual)


class PlainKernels:
    """What they give in a program, beside its usual run. Each run is made when first needed."""

    def __init__(
        self, program: ExportedProgram, call: Call, usual: Run, anchors: Collection[Node]
    ) -> None:
        self._program, self._call, self._usual, self._anchors = program, call, usual, anchors

    @functools.cached_property
    def _own_values(self) -> dict[Node, Any]:
        """Of each anchor, from the usual values of those before it."""
        found = {}

        def note(node: Node, value: Any) -> Any:
            if node not in self._anchors:
                return value
            found[node] = value
            return self._usual.values[node]

        with contextlib.suppress(Unplaceable), eager_kernels.plain():
            Run(self._program, self._call, note)
        return found

    def as_usual(self, anchor: Node, actual: np.ndarray) -> np.ndarray:
        if anchor not in self._own_values:
            return actual
        usual, plain = to_array(self._usual.values[anchor]), to_array(self._own_values[anchor])
        return as_usual(actual, usual, plain, own_rounding(plain, sums=False, rtol=None))

    def give_nan_where_wrong(
        self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: Tolerance
    ) -> bool:
        """A fused attention may give zeros for a score of inf, and so hide eager's NaN."""
        with eager_kernels.plain():
            outputs = Run(self._program, self._call).outputs
        return all(
            a.shape == e.shape == p.shape
            and not (wrong_elements(a, e, tolerance.allowed(e)) & (p == p)).any()
            for a, e, p in zip(actual, expected, outputs, strict=True)
        )
