"""Short forms, which `export()` takes in place of a formula where the operands' ranges allow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxscript_nanfix.formulas.tracing import Tensor, op, tracer

SHORTCUT = "pkg.onnxscript_nanfix.shortcut"
POSTPONED = "pkg.onnxscript_nanfix.postponed"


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


@dataclasses.dataclass(frozen=True)
class Postponed:
    """A node that stands for a formula, for which a pass of its own finds the best form."""

    operands: Sequence[Tensor]
    domain: str
    op_type: str
    attributes: Mapping[str, Any]


def or_later(
    result: Tensor, operator: tuple[str, str], attributes: Mapping[str, Any], *operands: Tensor
) -> Tensor:
    """The result, with a note of the node that may stand for it while the graph is optimized."""
    result = op.Identity(result)
    result.meta[POSTPONED] = Postponed(operands, *operator, attributes)
    return result
