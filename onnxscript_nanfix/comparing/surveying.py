"""Run a model into its subgraphs, to see what its values are and which branches are reached."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import parts, subgraphs
from onnxscript_nanfix.comparing.comparer import is_float
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.comparing.summaries import Summary
from onnxscript_nanfix.graphs.retyping import release
from onnxscript_nanfix.graphs.typing import MOVING, dtypes_of, float_dtype, is_control_flow, reads
from onnxscript_nanfix.runtimes import Feeds, Runtime


def name_apart(model: ir.Model) -> None:
    """Two subgraphs may use one name, and a survey goes by names."""
    graphs = list(model.graphs())
    nodes = [node for graph in graphs for node in graph]
    values = [
        value
        for graph in graphs
        for value in dict.fromkeys(
            (*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs))
        )
    ]
    named: Sequence[ir.Node | ir.Value]
    for named in (nodes, values):
        taken, seen = {each.name for each in named}, set()
        for each in (each for each in named if each.name):
            if each.name in seen:
                name = str(each.name)
                while name in taken:
                    name += "_"
                each.name = name
                taken.add(name)
            seen.add(each.name)


class _Survey:
    def __init__(self, runtime: Runtime, *, summarizes: bool) -> None:
        self._runtime, self._summarizes = runtime, summarizes
        self.found: dict[str, Summary] = {}
        self.reached: set[str | None] = set()

    def _add(self, name: str, array: object) -> None:
        if self._summarizes and isinstance(array, np.ndarray) and is_float(array):
            summary = Summary.of(array)
            self.found[name] = self.found[name] | summary if name in self.found else summary

    def _enter(self, side: Side, node: ir.Node, read: dict[str, Any]) -> None:
        reached = set(self.reached)
        try:
            body, feeds = subgraphs.entered(side, node, read)
            if feeds:
                self.graph(body, feeds, lambda _: None)
        except Exception:
            # Some run only in their place, such as a Scan that takes its shapes from outside.
            self.reached = reached

    def graph(
        self, model: ir.Model, feeds: Sequence[Feeds], progress: Callable[[float], None]
    ) -> None:
        self.reached.update(node.name for node in model.graph)
        for name, value in model.graph.initializers.items() if self._summarizes else ():
            if name not in self.found and float_dtype(value) and value.const_value is not None:
                self._add(name, value.const_value.numpy())
                release(value.const_value)
        for each in feeds:
            for name, array in each.items():
                self._add(name, array)
        constants = (node.outputs[0] for node in model.graph if node.op_type == "Constant")
        names = {*parts.tensors_of(model), *(str(v.name) for v in constants if float_dtype(v))}
        names = names if self._summarizes else set()
        # What each If, Loop and Scan still waits for, on each input.
        flows = {
            node: {str(v.name) for v in reads(node) if v in node.inputs or not v.is_initializer()}
            for node in filter(is_control_flow, model.graph)
        }
        read: dict[tuple[int, ir.Node], dict[str, Any]] = collections.defaultdict(dict)
        wanted = names.union(*flows.values())
        for done, (position, name, array) in enumerate(
            parts.watch(model, feeds, self._runtime, wanted), 1
        ):
            if name in names:
                self._add(name, array)
            for node in (each for each in flows if name in flows[each]):
                read[position, node][name] = array
                if len(read[position, node]) == len(flows[node]):
                    side = Side(model, self._runtime, feeds[position])
                    self._enter(side, node, {**side.feeds, **read.pop((position, node))})
            progress(done / (len(wanted) * len(feeds)))


def summarize(
    model: ir.Model,
    feeds: Sequence[Feeds],
    runtime: Runtime,
    progress: Callable[[float], None] = lambda _: None,
) -> tuple[dict[str, Summary], set[str | None]]:
    """By name, over all the inputs together. Also gives the names of the nodes that were run."""
    survey = _Survey(runtime, summarizes=True)
    survey.graph(model, feeds, progress)
    return survey.found, survey.reached


def unreached(graph: ir.Graph, reached: Collection[str | None]) -> list[str]:
    """The subgraphs that compute with floats, and that no input has led into."""
    found = []
    for node in graph:
        for name, each in node.attributes.items():
            if each.type != ir.AttributeType.GRAPH:
                continue
            inner = each.as_graph()
            if any(n.name in reached for n in inner):
                found += unreached(inner, reached)
            elif any(dtypes_of(n) and n.op_type not in MOVING for n in inner.all_nodes()):
                found.append(f"{name} of {node.op_type} {node.name!r}")
    return found


def branches_left_out(model: ir.Model, feeds: Sequence[Feeds], runtime: Runtime) -> list[str]:
    if not any(map(is_control_flow, model.graph)):
        return []
    name_apart(model := model.clone())
    survey = _Survey(runtime, summarizes=False)
    # The runtime may lack a kernel, and then no branch after it is seen to be reached.
    with contextlib.suppress(Exception):
        survey.graph(model, feeds, lambda _: None)
    return unreached(model.graph, survey.reached)
