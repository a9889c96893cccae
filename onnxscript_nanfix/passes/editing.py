"""Bring into a protobuf what passes have changed in a view of it, and leave the rest as it is."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from onnxscript_nanfix.files import protos
from onnxscript_nanfix.graphs.typing import subgraphs


def _paired(body: onnx.GraphProto, view: ir.Graph) -> Iterator[tuple[onnx.GraphProto, ir.Graph]]:
    """The inner graphs first."""
    for proto, node in zip(body.node, view, strict=True):
        for pair in zip(protos.subgraphs(proto), subgraphs(node), strict=False):
            yield from _paired(*pair)
    yield body, view


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _state(node: ir.Node) -> tuple[object, ...]:
    return [value and value.name for value in node.inputs], list(node.attributes)


class Edit:
    """Make it before the passes run. They may add and remove nodes, and change a node's inputs."""

    def __init__(self, graph: onnx.GraphProto, view: ir.Graph) -> None:
        self._pairs = list(_paired(graph, view))
        self._protos = {
            node: proto
            for body, own in self._pairs
            for node, proto in zip(own, body.node, strict=True)
        }
        self._states = {node: _state(node) for node in self._protos}
        values = [x for _, own in self._pairs for x in (*own.inputs, *own.initializers.values())]
        values += [value for node in self._protos for value in node.outputs]
        self._taken = {value.name for value in values} | {node.name for node in self._protos}
        # What nothing read before is not ours to remove.
        self._idle = {value for value in values if not _is_read(value)}
        self._results = {value.name for node in self._protos for value in node.outputs}
        self._weights = {value.name: value for value in values if value.producer() is None}

    def _name(self, node: ir.Node, present: set[str | None]) -> None:
        """A value that has taken over the name of another keeps it."""
        names = (f"edit_{number}" for number in itertools.count(len(self._taken)))
        node.name = next(name for name in names if name not in self._taken)
        self._taken.add(node.name)
        if node.outputs[0].name not in self._results - present:
            node.outputs[0].name = node.name

    def write(self) -> list[ir.Node]:
        """Gives the nodes that were changed and are still there."""
        for _, view in self._pairs:
            for node in reversed(list(view)):
                if not any(map(_is_read, node.outputs)) and node.outputs[0] not in self._idle:
                    view.remove(node, safe=True)
        kept = [node for node in self._protos if node.graph is not None]
        present = {value.name for node in kept for value in node.outputs}
        for node in (node for _, view in self._pairs for node in view if node not in self._protos):
            self._name(node, present)
        changed = [node for node in kept if _state(node) != self._states[node]]
        same = {node: self._protos[node] for node in kept if node not in changed}

        for body, view in self._pairs:
            holder = onnx.GraphProto()
            holder.node.extend(same[node] if node in same else ir.to_proto(node) for node in view)
            stale = self._results - {y.name for node in same for y in node.outputs}
            unread = {n for n, x in self._weights.items() if not (_is_read(x) or x in self._idle)}
            unread -= {each.name for each in body.input}
            del body.node[:]
            body.node.extend(holder.node)
            for field, names in ((body.value_info, stale | unread), (body.initializer, unread)):
                for position in reversed(range(len(field))):
                    if field[position].name in names:
                        del field[position]
        return changed
