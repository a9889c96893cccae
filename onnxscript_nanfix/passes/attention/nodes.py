"""What the passes on attention ask of a node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.attention.problem import FIRST_OPSET, PLACEHOLDER


def is_placeholder(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == PLACEHOLDER


def _is_plain(node: ir.Node) -> bool:
    """Whether it has no cache of its own, and gives nothing but its result."""
    others = (each for each in node.outputs[1:] if each.uses() or each.is_graph_output())
    return not any(node.inputs[4:]) and not any(others) and all(node.inputs[:3])


def attentions(model: ir.Model) -> list[ir.Node]:
    """The placeholders, and the plain Attention nodes."""
    has_node = model.opset_imports.get("", 0) >= FIRST_OPSET
    return [
        node
        for node in model.graph.all_nodes()
        if is_placeholder(node)
        or (has_node and (node.domain, node.op_type) == ("", "Attention") and _is_plain(node))
    ]


def operands(node: ir.Node) -> Sequence[Any]:
    """q, k, v, and the mask or None."""
    return (*node.inputs, None)[:4]


def put_before(
    node: ir.Node, op_type: str, x: ir.Value, dims: Iterable[Any], *numbers: Any, **attributes: Any
) -> ir.Value:
    """A new node of x and some constant integers, whose result has these lengths."""
    constants = [
        ir.node("Constant", [], {"value": ir.tensor(each, ir.DataType.INT64)}) for each in numbers
    ]
    new = ir.node(op_type, [x, *(each.outputs[0] for each in constants)], attributes)
    new.outputs[0].type, new.outputs[0].shape = x.type, ir.Shape(dims)
    new.metadata_props.update(p for p in node.metadata_props.items() if "pkg.torch" in p[0])
    node.prepend([*constants, new])
    return new.outputs[0]
