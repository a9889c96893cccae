"""Where values flow, across the borders of If, Loop and Scan."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator

import onnx_ir as ir

from onnxscript_nanfix.graphs.typing import is_control_flow, subgraphs


def carried(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The inputs of a Loop's or a Scan's body, each with the output that is its next value."""
    if not is_control_flow(node) or node.op_type == "If":
        return []
    body = node.attributes["body"].as_graph()
    if node.op_type == "Loop":
        return list(zip(body.inputs[2:], body.outputs[1:], strict=False))
    state = body.inputs[: -node.attributes["num_scan_inputs"].as_int()]
    return list(zip(state, body.outputs, strict=False))


def crossings(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each value that is handed in or out of a node's subgraphs, and what it is called there."""
    for graph in subgraphs(node):
        for sources, targets in ((node.inputs, graph.inputs), (graph.outputs, node.outputs)):
            pairs = zip(reversed(sources), reversed(targets), strict=False)
            yield from ((source, target) for source, target in pairs if source is not None)
    yield from ((result, value) for value, result in carried(node))


class Flows:
    def __init__(self, model: ir.Model) -> None:
        self._after: dict[ir.Value, list[ir.Value]] = collections.defaultdict(list)
        self._before: dict[ir.Value, list[ir.Value]] = collections.defaultdict(list)
        for node in model.graph.all_nodes():
            links = [(x, y) for x in node.inputs if x is not None for y in node.outputs]
            if node.op_type in ("Shape", "Size"):
                continue
            for source, target in crossings(node) if is_control_flow(node) else links:
                self._after[source].append(target)
                self._before[target].append(source)

    @staticmethod
    def _reached(
        start: ir.Value, links: dict[ir.Value, list[ir.Value]], passes: Callable[[ir.Node], bool]
    ) -> set[ir.Value]:
        found, pending = {start}, [start]
        while pending:
            for value in links[pending.pop()]:
                source = value.producer()
                if value not in found and (not source or is_control_flow(source) or passes(source)):
                    found.add(value)
                    pending.append(value)
        return found

    def after(
        self, value: ir.Value, passes: Callable[[ir.Node], bool] = lambda _: True
    ) -> set[ir.Value]:
        """The value, and those that are computed from it by nodes that it `passes`."""
        return self._reached(value, self._after, passes)

    def between(
        self, first: ir.Value, last: ir.Value, passes: Callable[[ir.Node], bool]
    ) -> set[ir.Node]:
        values = self.after(first, passes) & self._reached(last, self._before, passes)
        return {node for value in values if (node := value.producer())}
