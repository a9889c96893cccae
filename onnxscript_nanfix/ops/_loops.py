"""A Loop node, for the few operators whose number of steps lies in the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxscript_nanfix.capture import torchlib
from onnxscript_nanfix.formulas.basics import cast
from onnxscript_nanfix.formulas.tracing import BOOL, INT64, Tensor, op, tracer


def _typed(dtype: ir.DataType, shape: ir.Shape | None = None) -> Tensor:
    return Tensor(type=ir.TensorType(dtype), shape=shape)


def loop(
    name: str,
    count: Tensor,
    step: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    goes_on: Callable[..., Tensor] | None = None,
) -> list[Tensor]:
    """`state = step(number, *state)`, `count` times or until `goes_on(*state)` is false.

    Args:
        name: Begins the names inside the loop, which no value outside may have.
    """
    current, outer = tracer(), tracer().recorder
    number, running = _typed(INT64, ir.Shape([])), _typed(BOOL, ir.Shape([]))
    before = [_typed(each.dtype) for each in state]
    current.recorder = inner = torchlib.scratch_recorder(outer)
    try:
        after = step(number, *before)
        results = [op.Identity(each) for each in (goes_on(*after) if goes_on else running, *after)]
    finally:
        current.recorder = outer
    inputs = [number, running, *before]
    for position, value in enumerate([*inputs, *(x for node in inner.nodes for x in node.outputs)]):
        value.name = f"{name}_loop_{position}"
    body = ir.Graph(inputs, results, nodes=inner.nodes, name=name)
    lasts = [_typed(each.dtype) for each in state]
    operands = [count, cast(True, BOOL), *state]
    attributes = [ir.AttrGraph("body", body)]
    outer.nodes.append(
        ir.Node("", "Loop", operands, attributes, outputs=lasts, version=current.opset)
    )
    return lasts
