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
from onnxscript_nanfix.comparing.comparer import Tolerance, is_rounding

# How far other rounding may move a value.
_JITTER_ULP = 2


def _jitter(seed: int) -> Callable[[Node, Any], Any]:
    """Moves computed values by a few ULP, as other rounding would."""
    generator = torch.Generator().manual_seed(seed)

    def alter(node: Node, value: Any) -> Any:
        is_computed = node.op == "call_function" and not getattr(node.target, "is_view", False)
        if not (is_computed and torch.is_tensor(value) and value.is_floating_point()):
            return value
        steps = torch.randint(-_JITTER_ULP, _JITTER_ULP + 1, value.shape, generator=generator)
        moved = value * (1 + steps.to(value) * torch.finfo(value.dtype).eps)
        return torch.where(moved.isfinite(), moved, value)

    return alter


@dataclasses.dataclass
class Rounding:
    """Judges the outputs for one input. The jittered runs are made once, when first needed."""

    programs: Programs
    call: Call
    tolerance: Tolerance

    @functools.cached_property
    def _runs(self) -> list[list[np.ndarray]]:
        run = functools.partial(Run, self.programs.any, self.call)
        return [each.outputs for each in (run(), run(_jitter(0)), run(_jitter(1)))]

    def explains(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> bool:
        """Whether eager's own outputs move about as far when its values are jittered."""
        try:
            return is_rounding(actual, expected, self.tolerance, lambda: self._runs)
        except Unplaceable:
            return False
