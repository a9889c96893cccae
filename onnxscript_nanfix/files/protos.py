"""Walking a ModelProto, which can hold more than its IR can."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

Body = onnx.GraphProto | onnx.FunctionProto

# Of subgraphs and function calls together. Protobuf itself stops parsing at 32 subgraphs.
MAX_NESTING = 30
_SMALL = 16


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


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The weights, and the tensors among the attributes."""
    for body in bodies([model.graph, *model.functions]):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        sparse = [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
        yield from (each.t for each in attributes if each.HasField("t"))
        yield from (tensor for each in attributes for tensor in each.tensors)
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            sparse += body.sparse_initializer
        yield from (part for each in sparse for part in (each.values, each.indices))


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (each for each in tensors(model) if each.data_location == onnx.TensorProto.EXTERNAL)


def data_span(tensor: onnx.TensorProto) -> tuple[str, int, int]:
    """The file, the offset and the length of an external tensor's data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset, length = (entries.get(key) or "0" for key in ("offset", "length"))
    if not (entries.get("location") and offset.isdecimal() and length.isdecimal()):
        raise ValueError(f"The tensor {tensor.name!r} has no valid reference to its external data.")
    bits = math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth
    return entries["location"], int(offset), int(length) or -(-bits // 8)


def copy_of(model: object) -> onnx.ModelProto:
    if isinstance(model, ir.Model):
        return ir.to_proto(model)
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"onnx_model must be a model or a path, not {type(model).__name__}.")
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def data_folder(model: onnx.ModelProto | ir.Model) -> str:
    """Where its external data lies. A ModelProto doesn't know."""
    graphs = list(model.graphs()) if isinstance(model, ir.Model) else []
    weights = [value.const_value for graph in graphs for value in graph.initializers.values()]
    weights += [a.value for graph in graphs for node in graph for a in node.attributes.values()]
    return next((str(w.base_dir) for w in weights if isinstance(w, ir.ExternalTensor)), "")


def take_data_in(model: onnx.ModelProto, folder: str) -> None:
    for tensor in external_tensors(model):
        tensor.raw_data = ir.serde.deserialize_tensor(tensor, folder).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which the weights are inputs. Small constants, such as shapes, stay."""
    graph = model.graph
    probe = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    for field in ("node", "input", "output", "value_info"):
        getattr(probe.graph, field).extend(getattr(graph, field))
    declared = {value.name for value in graph.input}
    sparse = {each.values.name: each for each in graph.sparse_initializer}
    for tensor in (*graph.initializer, *(each.values for each in sparse.values())):
        is_small = math.prod(tensor.dims) <= _SMALL and tensor.name not in sparse
        if is_small and tensor.data_location != tensor.EXTERNAL:
            probe.graph.initializer.append(tensor)
        elif tensor.name not in declared:
            described = onnx.helper.make_tensor_value_info(
                tensor.name, tensor.data_type, sparse.get(tensor.name, tensor).dims
            )
            probe.graph.input.append(described)
    return probe
