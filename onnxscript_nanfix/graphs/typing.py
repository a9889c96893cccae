"""The types of values that a file leaves undeclared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.files import readable
from onnxscript_nanfix.graphs.signatures import signature

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOATS = (*HALVES, ir.DataType.FLOAT, ir.DataType.DOUBLE)
# The operators that compute nothing.
MOVING = set(
    """Cast Identity Reshape Flatten Squeeze Unsqueeze Transpose Concat Slice Split Expand Tile Pad
    Trilu Gather GatherElements ScatterND Constant ConstantOfShape Shape Size""".split()
)
# The commonest operators whose result has the float of their first operand. Asking ONNX is slow.
_LIKE_THE_FIRST = set(
    """Add Sub Mul Div Pow Neg Sqrt Exp Erf Tanh Sigmoid Relu Softmax MatMul Gemm Conv ReduceMean
    LayerNormalization Identity Reshape Transpose Concat Slice Gather Unsqueeze""".split()
)


def joined(a: ir.DataType, b: ir.DataType) -> ir.DataType:
    """The dtype of an operation on two tensors, by torch's rule."""
    if a == b or kind(a) != kind(b):
        return max(a, b, key=kind)
    if a.is_floating_point():
        wider = max(a, b, key=lambda dtype: dtype.bitwidth)
        return ir.DataType.FLOAT if a.bitwidth == b.bitwidth else wider
    return ir.DataType.from_numpy(np.promote_types(a.numpy(), b.numpy()))


def kind(dtype: ir.DataType) -> int:
    return 0 if dtype == ir.DataType.BOOL else 2 if dtype.is_floating_point() else 1


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def share_dtypes(sources: Sequence[ir.Value | None], values: Sequence[ir.Value]) -> None:
    """Type values like others. The two lists are aligned at their ends, as a Loop's are."""
    for source, value in zip(reversed(sources), reversed(values), strict=False):
        if source is not None and value.type is None:
            value.type = source.type


def declare_size(value: ir.Value, axis: int, name: str | None) -> None:
    assert value.shape is not None
    value.shape = ir.Shape([*value.shape[:axis], name, *value.shape[axis + 1 :]])


def _infer_by_onnx(node: ir.Node, opsets: Mapping[str, int]) -> None:
    given = [value for value in node.inputs if value is not None]
    if all(value.type for value in node.outputs) or not all(value.type for value in given):
        return
    types = {
        str(value.name): readable.reveal(ir.serde.serialize_value(value).type) for value in given
    }
    with contextlib.suppress(
        onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError
    ):
        schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 0), node.domain)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types)
        for value in node.outputs:
            if value.type is None and value.name in found:
                value.type = ir.serde.deserialize_type_proto_for_type(
                    readable.hide(found[value.name])
                )


def is_control_flow(node: ir.Node) -> bool:
    return not node.domain and node.op_type in ("If", "Loop", "Scan")


def float_dtype(value: ir.Value | None) -> ir.DataType | None:
    """The dtype of a tensor of floats, and None for any other value."""
    is_tensor = value is not None and isinstance(value.type, ir.TensorType)
    return value.dtype if value is not None and is_tensor and value.dtype in FLOATS else None


def dtypes_of(node: ir.Node) -> set[ir.DataType | None]:
    """The floats that a node reads and writes."""
    return set(map(float_dtype, (*node.inputs, *node.outputs))) - {None}


def has_halves(model: ir.Model) -> bool:
    return any(not dtypes_of(node).isdisjoint(HALVES) for node in model.graph.all_nodes())


def is_plain_tensor(value: ir.Value) -> bool:
    """Whether a runtime can hand it over as an array. One of unknown type counts as such."""
    if not isinstance(value.type, ir.TensorType):
        return value.type is None
    return not any(word in value.type.dtype.name for word in ("INT4", "INT2", "FLOAT4", "FLOAT8"))


def _infer_from_signature(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Where ONNX can't infer it, a result is typed like an operand of its variable."""
    found = signature(node, opsets)
    if found is None or (found.is_standard and not node.domain):
        return
    known = {name: v.type for name, v in zip(found.inputs, node.inputs, strict=False) if v}
    if node.op_type == "QGemm":
        known["TY"] = known.get("TYZ", known["T"])
    for variable, value in zip(found.outputs, node.outputs, strict=True):
        dtype = found.only_dtype(variable)
        value.type = value.type or (ir.TensorType(dtype) if dtype else known.get(variable))


def infer_types(node: ir.Node, opsets: Mapping[str, int]) -> None:
    first = node.inputs[0] if node.inputs else None
    if node.op_type in _LIKE_THE_FIRST and not node.domain and float_dtype(first):
        node.outputs[0].type = node.outputs[0].type or ir.TensorType(first.dtype)  # type: ignore[union-attr,arg-type]
    _infer_by_onnx(node, opsets)
    if not all(value.type for value in node.outputs):
        _infer_from_signature(node, opsets)


def _infer_graph(graph: ir.Graph, opsets: Mapping[str, int]) -> None:
    for node in graph:
        for inner in subgraphs(node):
            share_dtypes(node.inputs if is_control_flow(node) else (), inner.inputs)
            _infer_graph(inner, opsets)
            share_dtypes(inner.outputs if is_control_flow(node) else (), node.outputs)
        infer_types(node, opsets)


def _sorted_copy(model: ir.Model) -> ir.Model:
    """Converters append their casts out of order, which runtimes put up with, but no copy does."""
    orders = {graph: list(graph) for graph in model.graphs()}
    model.graph.sort()
    try:
        return model.clone()
    finally:
        for graph, nodes in orders.items():
            if list(graph) != nodes:
                graph.remove(nodes)
                graph.extend(nodes)


def flattened(model: onnx.ModelProto | ir.Model) -> ir.Model:
    """A copy with its functions inlined and its values typed. It shares the weights."""
    copy = readable.from_proto(model) if isinstance(model, onnx.ModelProto) else _sorted_copy(model)
    if isinstance(model, onnx.ModelProto):
        copy.graph.sort()
    ir.passes.Sequential(common.InlinePass(), common.NameFixPass())(copy)
    for value in (value for graph in copy.graphs() for value in graph.initializers.values()):
        if value.const_value is not None and not value.is_graph_input():
            value.dtype, value.shape = (
                value.const_value.dtype,
                ir.Shape(value.const_value.shape.numpy()),
            )
    _infer_graph(copy.graph, copy.opset_imports)
    return copy


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the values of its own graph that its subgraphs capture."""
    inner = (each for graph in subgraphs(node) for each in graph.all_nodes())
    used = (value for each in (node, *inner) for value in each.inputs if value is not None)
    return list(dict.fromkeys(value for value in used if value.graph is node.graph))


def last_length(value: ir.Value | None, depth: int = 6) -> int | None:
    """That of a value's last axis, also where ONNX's inference has lost the rank at a Reshape.

    An operand's last length other than 1 is that of an elementwise result, as with a bias.
    """
    if value is not None and value.shape is not None and len(value.shape):
        length = value.shape[-1]
        if isinstance(length, int) and length >= 0:
            return length
    node = None if value is None else value.producer()
    if node is None or node.domain or not depth:
        return None
    if node.op_type == "MatMul":
        weights = node.inputs[-1]
        return last_length(weights, 0) if weights and len(weights.shape or ()) > 1 else None
    if node.op_type not in ("Add", "Sub", "Mul", "Div", "Pow", "Cast"):
        return None
    lengths = (last_length(each, depth - 1) for each in node.inputs)
    return next((each for each in lengths if each not in (None, 1)), None)


def are_equal(a: int | ir.SymbolicDim, b: int | ir.SymbolicDim) -> bool:
    """Whether two lengths are known to be. A sum of sizes may have its terms in any order."""
    if isinstance(a, int) or isinstance(b, int):
        return isinstance(a, int) and a == b and a >= 0
    if a.value is None or b.value is None:
        return False
    terms = [str(each.value).split(" + ") for each in (a, b)]
    are_sums = all(term.isalnum() or term.isidentifier() for each in terms for term in each)
    return sorted(terms[0]) == sorted(terms[1]) if are_sums else a.value == b.value
