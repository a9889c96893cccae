"""Show what a long export is at. torch's own lines come only at its end."""

from __future__ import annotations

import time

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.branching.space import Space
from onnxscript_nanfix.branching.tree import Region
from onnxscript_nanfix.exporting import wording

# In seconds. A shorter export says nothing.
PATIENCE = 3.0


class Progress:
    def __init__(self, verbose: bool | None) -> None:
        self._is_verbose, self._start = verbose is not False, time.monotonic()

    def __call__(self, step: str) -> None:
        if self._is_verbose and (elapsed := time.monotonic() - self._start) >= PATIENCE:
            print(printable(f"[onnxscript_nanfix] {elapsed:.0f} s: {step}"), flush=True)

    def of_a_branch(self, space: Space, step: str, number: int, region: Region) -> None:
        place = f", for {wording.of_a_check(region[-1:], space.labels)}" if region else ""
        self(f"{step} branch {number}{place}")
