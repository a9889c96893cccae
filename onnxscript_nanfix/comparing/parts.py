"""Run a graph in parts, so that neither all its weights nor all its values are in memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.graphs.retyping import release
from onnxscript_nanfix.graphs.typing import reads
from onnxscript_nanfix.runtimes import Feeds, Runtime
from onnxscript_nanfix.runtimes.strict import Strict

_PART_BYTES = 1 << 28
_WATCHED_NODES = 32


@dataclasses.dataclass(frozen=True)
class Part:
    nodes: list[ir.Node]
    # The input that it ran on, by position, and by name all that the part has read or computed.
    run: int
    values: dict[str, Any]


def _weight(value: ir.Value) -> ir.TensorProtocol | None:
    return value.const_value if value.is_initializer() else None


def _split(graph: ir.Graph, most_nodes: int) -> Iterator[list[ir.Node]]:
    part: list[ir.Node] = []
    size = 0
    for node in graph:
        own = sum(tensor.nbytes for value in reads(node) if (tensor := _weight(value)) is not None)
        # A value whose type is unknown can't be the input of a later part.
        is_typed = all(v.type or not v.uses() for each in part[-8:] for v in each.outputs)
        if part and is_typed and (len(part) >= most_nodes or size + own > _PART_BYTES):
            yield part
            part, size = [], 0
        part.append(node)
        size += own
    yield part


def _load(
    model: ir.Model, nodes: list[ir.Node], outputs: list[ir.Value], fed: Any, runtime: Runtime
) -> Any:
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in reads(node) if value not in made)
    inputs = [value for value in read if value.name in fed]
    weights = [value for value in read if value.name not in fed]
    view = ir.GraphView(
        inputs,
        outputs,
        nodes=nodes,
        initializers=weights,
        opset_imports=model.opset_imports,
        name="part",
    )
    proto = ir.serde.serialize_model(ir.Model(view, ir_version=max(model.ir_version, 4)))  # type: ignore[arg-type]
    for value in weights:
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            stored = next(each for each in proto.graph.initializer if each.name == value.name)
            stored.ClearField("external_data")
            stored.data_location, stored.raw_data = stored.DEFAULT, tensor.tobytes()
            release(tensor)
    # A declared size may be stale, and a size with one name may differ between values.
    for each in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if each.type.HasField("tensor_type") and isinstance(runtime, Strict):
            each.type.tensor_type.ClearField("shape")
    return runtime.load(proto), [value.name for value in inputs]


def watch(
    model: ir.Model, feeds: Sequence[Feeds], runtime: Runtime, *, every_value: bool = True
) -> Iterator[Part]:
    """Each part on each input. The last parts hold the model's outputs."""
    graph, live = model.graph, [dict(each) for each in feeds]
    parts = list(_split(graph, _WATCHED_NODES if every_value else len(graph)))
    last_read = {v.name: i for i, nodes in enumerate(parts) for node in nodes for v in reads(node)}
    last_read |= {value.name: len(parts) for value in graph.outputs}
    for value in (each for each in graph.outputs if (_weight(each)) is not None):
        for each in live:
            each.setdefault(str(value.name), value.const_value.numpy())  # type: ignore[union-attr]
    for number, nodes in enumerate(parts):
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if last_read.get(value.name, -1) > number or (every_value and value.name and value.type)
        ]
        run, inputs = (
            _load(model, nodes, outputs, live[0], runtime) if outputs else (lambda _: [], [])
        )
        for position, values in enumerate(live):
            results: Any = run({name: values[name] for name in inputs})
            values = values | {str(v.name): each for v, each in zip(outputs, results, strict=True)}
            yield Part(nodes, position, values)
            live[position] = {k: v for k, v in values.items() if last_read.get(k, -1) > number}
        del run


def outputs_of(model: ir.Model, feeds: Sequence[Feeds], runtime: Runtime) -> list[list[Any]]:
    last = {part.run: part.values for part in watch(model, feeds, runtime, every_value=False)}
    return [[values[str(each.name)] for each in model.graph.outputs] for values in last.values()]
