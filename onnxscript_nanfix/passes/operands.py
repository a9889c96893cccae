"""The small constants that a node is given."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_nanfix.passes.stock_rules import constant


def small_constant(value: ir.Value | None, most: int = 1) -> list[float] | None:
    """Its size is looked at first, so that no weight is read."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size > most or isinstance(tensor, ir.ExternalTensor):
        return None
    array = constant(value)
    return None if array is None else array.reshape(-1).tolist()


def given_axes(node: ir.Node) -> list[int] | None:
    """Those of a reduction in any opset, or None if they are computed."""
    if len(node.inputs) < 2 or node.inputs[1] is None:
        return list(node.attributes.get_ints("axes", ()))
    axes = small_constant(node.inputs[1], 64)
    return None if axes is None else [int(each) for each in axes]
