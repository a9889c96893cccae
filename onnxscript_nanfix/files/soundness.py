"""Refuse a model that no runtime can run: a cycle, an input from nowhere, or short data."""

from __future__ import annotations

import heapq
import math

import onnx
import onnx_ir as ir

from onnxscript_nanfix.files import protos


def _title(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"


def _given(body: protos.Body) -> set[str]:
    if isinstance(body, onnx.FunctionProto):
        return set(body.input)
    sparse = (each.values for each in body.sparse_initializer)
    return {each.name for each in (*body.input, *body.initializer, *sparse)}


def _outputs(body: protos.Body) -> list[str]:
    return [each if isinstance(each, str) else each.name for each in body.output]


def _reads(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs take from outside."""
    found = set(node.input)
    for graph in protos.subgraphs(node):
        read = set(_outputs(graph)).union(*map(_reads, graph.node))
        found |= read - _given(graph) - {name for each in graph.node for name in each.output}
    return found - {""}


def order(body: protos.Body) -> list[int]:
    """The positions of the nodes, each after those that it reads, and else as they stand."""
    nodes = list(body.node)
    makers = {name: position for position, node in enumerate(nodes) for name in node.output}
    awaited = [{makers[name] for name in _reads(node) if name in makers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for position, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(position)
    ready, found = [position for position, sources in enumerate(awaited) if not sources], []
    while ready:
        found.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            awaited[reader].remove(done)
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    if len(found) < len(nodes):
        stuck = next(node for node, sources in zip(nodes, awaited, strict=True) if sources)
        raise ValueError(f"its graph has a cycle, at or before the {_title(stuck)}")
    return found


def _check_values(root: protos.Body) -> None:
    known = _given(root) | {name for node in root.node for name in node.output}
    for node in root.node:
        if missing := _reads(node) - known:
            raise ValueError(f"the {_title(node)} reads {min(missing)!r}, which nothing gives")
    if missing := set(_outputs(root)) - known - {""}:
        raise ValueError(f"nothing gives its output {min(missing)!r}")


def _is_short(tensor: onnx.TensorProto) -> bool:
    count, dtype = math.prod(tensor.dims), ir.DataType(tensor.data_type)
    if dtype == ir.DataType.STRING:
        return len(tensor.string_data) < count
    size = -(-count * dtype.bitwidth // 8)
    if tensor.data_location == tensor.EXTERNAL:
        return protos.data_span(tensor)[2] < size
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) < size
    # An entry holds a number, half a complex one, or a byte of packed ones.
    entries = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
    return entries < min(size, count * (1 + dtype.name.startswith("COMPLEX")))


def check(model: onnx.ModelProto, what: str = "The model") -> None:
    bodies = list(protos.bodies([model.graph, *model.functions]))
    try:
        for root in (model.graph, *model.functions):
            _check_values(root)
        for body in bodies:
            order(body)
        for tensor in (each for each in protos.tensors(model) if each.data_type):
            if _is_short(tensor):
                shape = list(tensor.dims)
                raise ValueError(f"the tensor {tensor.name!r} has too little data for {shape}")
    except ValueError as error:
        raise ValueError(f"{what} is malformed: {error}.") from None
