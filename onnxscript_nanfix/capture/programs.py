"""Reading an exported program and the nodes of its FX graph."""

from __future__ import annotations

import inspect
import types
from typing import Any

import onnx_ir as ir
import torch
from torch.fx import Node
from torch.onnx._internal.exporter import _core

from onnxscript_nanfix._upstream import required, unsupported
from onnxscript_nanfix.capture.calls import is_pointwise

# How torch.export names the inputs that hold parameters, buffers and constants.
WEIGHT_PREFIXES = ("p_", "b_", "c_")


@required()
def onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    return _core.torch_dtype_to_onnx_dtype(dtype)


def value_of(argument: Any) -> Any:
    """The fake tensor or the size that a node gives. Any other argument is its own value."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def size_in_example(size: Any) -> int | None:
    """None for a size that depends on the data."""
    return size if isinstance(size, int) else size.node.hint


def is_never_negative(argument: Any) -> bool:
    """Whether a size is a constant, or a sum of products, with no negative term."""
    size = value_of(argument)
    if not isinstance(size, torch.SymInt):
        return isinstance(size, int) and size >= 0
    return bool(size.node.expr.is_nonnegative) and "-" not in str(size.node.expr)


def is_promotion(node: Node) -> bool:
    """Whether the exporter inserted this node to give an operand the dtype of its operator."""
    if not node.name.startswith(("convert_element_type_default", "scalar_tensor_default")):
        return False
    # The same kind of cast rounds a widened reduction back, and that one is part of the model.
    source = node.all_input_nodes[0] if node.all_input_nodes else None
    widened = source.all_input_nodes[0] if source is not None and source.all_input_nodes else None
    return not (
        source is not None
        and widened is not None
        and widened.name.startswith("convert_element_type_default")
        and not is_pointwise(source.target)
        and widened.all_input_nodes[0].meta["val"].dtype == node.meta["val"].dtype
    )


def is_weight(node: Node) -> bool:
    return node.op == "placeholder" and node.name.startswith(WEIGHT_PREFIXES)


def origin(node: Node) -> tuple[str, str]:
    """The name and the operator of the captured node that a decomposed one came from."""
    found, sources = (node.name, str(node.target)), node.meta.get("from_node")
    while sources:
        if sources[0].target.startswith("aten."):
            found = sources[0].name, sources[0].target
        sources = sources[0].from_node
    return found


def _exporters_variable(name: str, kind: Any) -> Any:
    """From the exporter's function that has called a table's entry, with only the arguments."""
    code, frame = _core._handle_call_function_node_with_lowering.__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is None or not isinstance(frame.f_locals.get(name), kind):
        raise unsupported(f"the `{name}` that the exporter is translating")
    return frame.f_locals[name]


def node_in_translation() -> Node:
    return _exporters_variable("node", Node)


def is_translating_a_branch() -> bool:
    return isinstance(_exporters_variable("graph_like", ir.Graph | ir.Function), ir.Function)


def axis_ranges(program: torch.export.ExportedProgram) -> dict[tuple[int, int], Any]:
    """By the position of an input and by its axis, the `min` and `max` of a dynamic size."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = (each for each in program.graph_signature.input_specs if each.kind.name == "USER_INPUT")
    found = {}
    for position, spec in enumerate(specs):
        for axis, size in enumerate(getattr(value_of(nodes[spec.arg.name]), "shape", ())):
            if not isinstance(size, int) and (
                ends := program.range_constraints.get(size.node.expr)
            ):
                found[position, axis] = types.SimpleNamespace(
                    min=max(ends.lower, 1), max=ends.upper
                )
    return found


def specialized_sizes(program: torch.export.ExportedProgram) -> dict[str, int]:
    """The symbols that torch has fixed at one size, but left in the shapes."""
    ranges = program.range_constraints.items()
    return {str(symbol): int(ends.lower) for symbol, ends in ranges if ends.lower == ends.upper}
