"""Walking a ModelProto, which can hold more than its IR can."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TypeVar

import onnx
import onnx_ir as ir

Body = onnx.GraphProto | onnx.FunctionProto
_Model = TypeVar("_Model", onnx.ModelProto, ir.Model)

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


def copy_of(model: object, function: str) -> onnx.ModelProto:
    if isinstance(model, ir.Model):
        return ir.to_proto(model)
    if not isinstance(model, onnx.ModelProto):
        kind = type(model).__name__
        raise TypeError(f"{function} takes a ModelProto or an ir.Model, not {kind}.")
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def data_folder(model: onnx.ModelProto | ir.Model) -> str:
    """Where its external data lies. A ModelProto doesn't know."""
    graphs = model.graphs() if isinstance(model, ir.Model) else ()
    weights = (value.const_value for graph in graphs for value in graph.initializers.values())
    return next((str(w.base_dir) for w in weights if isinstance(w, ir.ExternalTensor)), "")


def like(original: _Model, result: onnx.ModelProto) -> _Model:
    """A result as the type of model that it was made from."""
    if isinstance(original, onnx.ModelProto):
        return result
    model = ir.from_proto(result)
    if folder := data_folder(original):
        ir.external_data.set_base_dir(model.graph, folder)
    return model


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
