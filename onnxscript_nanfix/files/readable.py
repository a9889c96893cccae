"""What a ModelProto can hold and its IR can't: sparse tensors, and the types of maps."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.files import protos

# A map is read as a sequence whose denotation has this, and then the true type.
_HIDDEN = "hidden:"
# In a model's `meta`, the names that its nodes have in the file. The IR makes up any other.
NODE_NAMES = "onnxscript_nanfix.node_names"


def _is_unreadable(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _is_unreadable(getattr(kind, field).elem_type)
    return field in ("map_type", "opaque_type")


def hide(kind: onnx.TypeProto) -> onnx.TypeProto:
    if _is_unreadable(kind):
        text = base64.b64encode(kind.SerializeToString()).decode()
        kind.Clear()
        kind.sequence_type.elem_type.tensor_type.elem_type = onnx.TensorProto.STRING
        kind.denotation = _HIDDEN + text
    return kind


def reveal(kind: onnx.TypeProto) -> onnx.TypeProto:
    if kind.denotation.startswith(_HIDDEN):
        kind.ParseFromString(base64.b64decode(kind.denotation.removeprefix(_HIDDEN)))
    return kind


def types(*roots: protos.Body) -> Iterator[onnx.TypeProto]:
    for body in protos.bodies(roots):
        ends = (*body.input, *body.output) if isinstance(body, onnx.GraphProto) else ()
        yield from (each.type for each in (*ends, *body.value_info))


def _dense(sparse: onnx.SparseTensorProto, folder: str) -> onnx.TensorProto:
    values, indices = (
        ir.serde.deserialize_tensor(each, folder).numpy()
        for each in (sparse.values, sparse.indices)
    )
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim > 1:
        indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
    dense.put(indices, values)
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _sparse_constants(body: protos.Body) -> Iterator[onnx.AttributeProto]:
    return (each for node in body.node for each in node.attribute if each.name == "sparse_value")


def _named(body: protos.Body) -> Iterator[Any]:
    is_graph = isinstance(body, onnx.GraphProto)
    ends = (body, *body.input, *body.output, *body.initializer) if is_graph else ()
    return itertools.chain(ends, body.value_info, body.node)


def with_names_as_text(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a copy with escapes in each name that is not UTF-8, and so comes as bytes."""

    def text(name: str | bytes) -> str:
        return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name

    def parts(proto: onnx.ModelProto) -> list[Any]:
        return [x for body in protos.bodies([proto.graph, *proto.functions]) for x in _named(body)]

    nodes = [each for each in parts(model) if isinstance(each, onnx.NodeProto)]
    names = [*(each.name for each in parts(model)), *(x for node in nodes for x in node.output)]
    if not any(isinstance(each, bytes) for each in names):
        return model
    model = protos.copy_of(model)
    for each in parts(model):
        each.name = text(each.name)
        for operands in (each.input, each.output) if isinstance(each, onnx.NodeProto) else ():
            operands[:] = list(map(text, operands))
    return model


def from_proto(model: onnx.ModelProto, folder: str = "") -> ir.Model:
    """With dense tensors. `folder` is where the external data lies."""
    has_sparse = any(
        getattr(body, "sparse_initializer", None) or any(_sparse_constants(body))
        for body in protos.bodies([model.graph, *model.functions])
    )
    if has_sparse or any(map(_is_unreadable, types(model.graph, *model.functions))):
        model = protos.copy_of(model)
        for kind in types(model.graph, *model.functions):
            hide(kind)
        for body in protos.bodies([model.graph, *model.functions]):
            for each in _sparse_constants(body):
                dense = _dense(each.sparse_tensor, folder)
                each.CopyFrom(onnx.helper.make_attribute("value", dense))
            if isinstance(body, onnx.GraphProto):
                body.initializer.extend(_dense(each, folder) for each in body.sparse_initializer)
                del body.sparse_initializer[:]
    result = ir.from_proto(model)
    bodies = protos.bodies([model.graph, *model.functions])
    result.meta[NODE_NAMES] = {node.name for body in bodies for node in body.node}
    for graph in (result.graph, *(each.graph for each in result.functions.values())):
        if folder:
            ir.external_data.set_base_dir(graph, folder)
    return result


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    for kind in types(proto.graph, *proto.functions):
        reveal(kind)
    return proto


def with_weights(model: ir.Model) -> onnx.ModelProto:
    """With all its weights inside."""
    return to_proto(ir.external_data.load_to_model(model.clone()))
