"""Short forms, which `export()` takes in place of a formula where the operands' ranges allow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from onnxscript_nanfix.formulas.tracing import Tensor, tracer

SHORTCUT = "pkg.onnxscript_nanfix.shortcut"


@dataclasses.dataclass(frozen=True)
class Shortcut:
    operands: Sequence[Tensor]
    # From the operands' ranges to a formula of the operands, or to None if none will do.
    choose: Callable[..., Callable[..., Tensor] | None]
    exact: bool


def or_shorter(
    result: Tensor, choose: Callable[..., Callable[..., Tensor] | None], *operands: Tensor
) -> Tensor:
    """The result, with a note of how else it can be had."""
    result.meta[SHORTCUT] = Shortcut(operands, choose, tracer().exact)
    return result
