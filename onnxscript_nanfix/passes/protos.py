"""Walking a ModelProto, and the dtypes of its values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

Body = onnx.GraphProto | onnx.FunctionProto
# The dtype of each value of a graph, and the same for each of its subgraphs in order.
Dtypes = tuple[dict[str, int], list["Dtypes"]]

# Of subgraphs and function calls together. Protobuf itself stops parsing at 32 subgraphs.
MAX_NESTING = 30


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"The model's subgraphs or functions nest more than {MAX_NESTING} deep.")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def bodies(roots: Iterable[Body], depth: int = 0) -> Iterator[Body]:
    """These graphs or functions, and every graph inside them."""
    for body in roots:
        check_nesting(depth)
        yield body
        inner = [graph for node in body.node for graph in subgraphs(node)]
        yield from bodies(inner, depth + 1)


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The weights and the attributes whose data lies in another file."""
    for body in bodies([model.graph, *model.functions]):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        tensors = [tensor for each in attributes for tensor in (each.t, *each.tensors)]
        if isinstance(body, onnx.GraphProto):
            tensors += body.initializer
            tensors += [
                part for each in body.sparse_initializer for part in (each.values, each.indices)
            ]
        yield from (each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL)


def _dtypes(graph: onnx.GraphProto) -> Dtypes:
    described = (*graph.input, *graph.value_info, *graph.output)
    dtypes = {
        v.name: v.type.tensor_type.elem_type for v in described if v.type.tensor_type.elem_type
    }
    dtypes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return dtypes, [_dtypes(inner) for node in graph.node for inner in subgraphs(node)]


def infer_dtypes(
    model: onnx.ModelProto,
    nodes: Iterable[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    hints: Iterable[onnx.ValueInfoProto],
    opsets: Iterable[onnx.OperatorSetIdProto],
) -> Dtypes:
    """Run ONNX's type inference on some nodes of a model, without copying its weights."""
    probe = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=opsets,
        functions=model.functions,
        graph=onnx.GraphProto(node=nodes, input=inputs, value_info=hints),
    )
    try:
        return _dtypes(onnx.shape_inference.infer_shapes(probe).graph)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return _dtypes(probe.graph)
