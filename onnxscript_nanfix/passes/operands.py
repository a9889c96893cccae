"""The small constants that a node is given, and its neighbours."""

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


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The node that alone reads a value, as its first operand and in the same graph."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].idx != 0:
        return None
    node = uses[0].node
    return (
        node if not node.domain and node.op_type in op_types and node.graph is value.graph else None
    )
