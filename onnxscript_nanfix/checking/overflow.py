"""Where eager overflows a 16-bit float."""

from __future__ import annotations

import torch
from torch.fx import Node

from onnxscript_nanfix.capture.calls import pytree
from onnxscript_nanfix.checking.program import Run


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.double() if x.is_floating_point() else x


def first_overflow(run: Run) -> Node | None:
    """The first operator with an infinity where the same operands give a number in float64."""
    for node, value in run.values.items():
        is_half = torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16)
        if not (is_half and node.op == "call_function" and value.isinf().any()):
            continue
        operands = torch.fx.map_arg((node.args, node.kwargs), run.values.__getitem__)
        operands = pytree.tree_map_only(torch.Tensor, _widened, operands)
        args, kwargs = pytree.tree_map(lambda a: torch.float64 if a is value.dtype else a, operands)  # noqa: B023
        if (value.isinf() & node.target(*args, **kwargs).isfinite()).any():  # type: ignore[operator]
            return node
    return None
