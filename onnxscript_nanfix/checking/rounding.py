"""Whether a difference in the outputs is rounding that the model magnifies."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.checking.capturing import Programs, Unplaceable
from onnxscript_nanfix.checking.program import Run
from onnxscript_nanfix.comparing.equality import compare_all, wrong_elements
from onnxscript_nanfix.comparing.tolerances import JITTER_MARGIN, JITTER_ULP, Tolerance, is_float


def _jitter(seed: int) -> Callable[[Node, Any], Any]:
    """Moves computed values by a few ULP, as other rounding would."""
    generator = torch.Generator().manual_seed(seed)

    def alter(node: Node, value: Any) -> Any:
        is_computed = node.op == "call_function" and not getattr(node.target, "is_view", False)
        if not (is_computed and torch.is_tensor(value) and value.is_floating_point()):
            return value
        steps = torch.randint(-JITTER_ULP, JITTER_ULP + 1, value.shape, generator=generator)
        moved = value * (1 + steps.to(value) * torch.finfo(value.dtype).eps)
        return torch.where(moved.isfinite(), moved, value)

    return alter


@dataclasses.dataclass
class Rounding:
    """Judges the outputs for one input. The jittered runs are made once, when first needed."""

    programs: Programs
    call: Call
    tolerance: Tolerance
    _runs: list[list[np.ndarray]] | None = None

    def explains(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> bool:
        """Whether eager's own outputs move about as far when its values are jittered."""
        wrong = compare_all(actual, expected, self.tolerance)
        if not wrong:
            return True
        # A NaN or an infinity on one side is never rounding.
        if not self.tolerance.is_default or any(each.kind != "value" for each in wrong.values()):
            return False
        try:
            run = functools.partial(Run, self.programs.any, self.call)
            runs = self._runs or [
                each.outputs for each in (run(), run(_jitter(0)), run(_jitter(1)))
            ]
        except Unplaceable:
            return False
        self._runs = runs
        return all(
            self._is_within(actual[i], expected[i], *(run[i] for run in runs)) for i in wrong
        )

    def _is_within(
        self, actual: np.ndarray, expected: np.ndarray, plain: np.ndarray, *jittered: np.ndarray
    ) -> bool:
        if any(each.shape != expected.shape for each in (plain, *jittered)):
            return False
        allowed: Any = self.tolerance.allowed(expected)
        if is_float(expected):
            with np.errstate(all="ignore"):
                moves = np.abs(np.array(jittered, np.float64) - plain)
            allowed = allowed + JITTER_MARGIN * moves[np.isfinite(moves)].max(initial=0)
        unstable = np.any([wrong_elements(each, plain, allowed) for each in jittered], 0)
        return not (wrong_elements(actual, expected, allowed) & ~unstable).any()
