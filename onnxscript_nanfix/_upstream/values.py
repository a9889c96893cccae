"""What the exporter records about the values and nodes that it makes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from onnxscript_nanfix._upstream.programs import (
    WEIGHT_PREFIXES,
    onnx_dtype,
    origin,
    parse_fx_node,
    source_line,
)
from onnxscript_nanfix._upstream.shape_rules import correct_ranks_after, size_in_example

if TYPE_CHECKING:
    import onnx_ir as ir
    import torch


def fx_node(value: ir.Value) -> torch.fx.Node | None:
    """The node of the exported program that an argument of a translation came from."""
    producer = value.producer()
    node = (value if producer is None else producer).meta.get("node")
    if node is None or not isinstance(node.meta.get("val"), list | tuple):
        return node
    # One of several results has the name of the node that picks it.
    return next((each for each in node.users if each.name == value.name), node)


def is_never_negative(size: ir.Value) -> bool:
    """Whether a size is a constant, or a sum of products, with no negative term."""
    node = fx_node(size)
    if node is None:
        return (size.meta.get("pkg.onnxscript_nanfix.number") or 0) > 0
    expression = getattr(getattr(node.meta.get("val"), "node", None), "expr", None)
    return expression is not None and bool(expression.is_nonnegative) and "-" not in str(expression)


def most_results_of_readers(value: ir.Value) -> int:
    """How many results an operator that reads this value has at most in the exported program."""
    node = fx_node(value)
    results = (each.meta.get("val") for each in (node.users if node else ()))
    return max((len(each) for each in results if isinstance(each, list | tuple)), default=1)


def einsum_dtype(equation: str, operands: Sequence[ir.Value]) -> ir.DataType | None:
    """The dtype that the exported program has for this contraction."""
    nodes = list(map(fx_node, operands))
    readers = nodes[0].users if nodes[0] else ()
    found = (each.meta["val"].dtype for each in readers if each.args[:2] == (equation, nodes))
    return next(map(onnx_dtype, found), None)


def came_from(value: ir.Value, function: str) -> bool:
    """Whether a value is a step in the decomposition of a torch function."""
    node = fx_node(value)
    return node is not None and function in f"{node.meta.get('torch_fn')} {origin(node)[1]}"


def is_model_input(value: ir.Value) -> bool:
    """Whether a value is, while tracing, an input of the model and none of its weights."""
    # Weights are graph inputs too at this stage.
    return (
        value.is_graph_input()
        and value.graph is not None
        and value.graph.name == "main_graph"
        and not str(value.name).startswith(WEIGHT_PREFIXES)
    )


def _traced_shape(value: ir.Value) -> Sequence[Any]:
    return getattr(node.meta.get("val") if (node := fx_node(value)) else None, "shape", ())


def is_one_in_example(value: ir.Value, axis: int) -> bool:
    """Whether an axis, be it dynamic, has a length of 1 in the example."""
    shape = _traced_shape(value)
    return bool(shape) and size_in_example(shape[axis]) == 1


def correct_ranks_of_readers(value: ir.Value) -> None:
    if (node := fx_node(value)) is not None and not isinstance(node.meta["val"], list | tuple):
        correct_ranks_after(node)


def fix_specialized_axes(program: torch.onnx.ONNXProgram) -> None:
    """Declare the size of an input's axis that torch has specialized, but left a symbol for."""
    assert program.exported_program is not None
    ranges = program.exported_program.range_constraints.items()
    fixed = {str(symbol): int(ends.lower) for symbol, ends in ranges if ends.lower == ends.upper}
    for value in program.model.graph.inputs:
        for axis, symbol in enumerate(map(str, _traced_shape(value))):
            if symbol in fixed and value.shape is not None:
                value.shape = value.shape.copy()
                value.shape[axis] = fixed[symbol]


def recorded_fx_node(node: ir.Node) -> tuple[str, str] | None:
    return parse_fx_node(node.metadata_props.get("pkg.torch.onnx.fx_node"))


def lost_output_dtypes(program: torch.onnx.ONNXProgram) -> dict[int, ir.DataType]:
    """By position, the outputs that lose their cast when a 16-bit reduction comes last."""
    assert program.exported_program is not None
    returned: Any = program.exported_program.graph.output_node().args[0]
    specs = program.exported_program.graph_signature.output_specs
    # The signature still names the node before the cast, where the graph returns the cast.
    dtypes = {
        spec.arg.name: onnx_dtype(node.meta["val"].dtype)
        for spec, node in zip(specs, returned, strict=True)
        if hasattr(node, "meta") and node.name != spec.arg.name
    }
    sources = enumerate(map(fx_node, program.model.graph.outputs))
    return {i: dtypes[node.name] for i, node in sources if node and node.name in dtypes}


def recorded_source(node: ir.Node) -> str | None:
    return source_line(node.metadata_props.get("pkg.torch.onnx.stack_trace"))
