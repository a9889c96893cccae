"""The runs of a subgraph inside an If, a Loop or a Scan, each as a side of its own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.comparing import parts
from onnxscript_nanfix.comparing.sides import Side
from onnxscript_nanfix.graphs.typing import reads
from onnxscript_nanfix.runtimes import Feeds, Loaded

_MOST_ITERATIONS = 256


class _Body:
    """A subgraph as a model, which takes what it captures as inputs or as weights."""

    def __init__(self, outer: Side, node: ir.Node, attribute: str, read: Mapping[str, Any]) -> None:
        graph = node.attributes[attribute].as_graph().clone(allow_outer_scope_values=True)
        self._runtime, self._inputs = outer.runtime, list(graph.inputs)
        self._captured: dict[str, Any] = {}
        inner_nodes = set(graph.all_nodes())
        for value in reads(node):
            uses = [use for use in value.uses() if use.node in inner_nodes]
            if not uses:
                continue
            own = ir.Value(name=value.name, type=value.type)
            for reader, position in uses:
                reader.replace_input_with(position, own)
            weight = None if value.name in outer.feeds else ir.convenience.get_const_tensor(value)
            if weight is None:
                graph.inputs.append(own)
                self._captured[str(value.name)] = parts.fitting(read[str(value.name)], value)
            else:
                own.const_value = weight
                graph.register_initializer(own)
        graph.opset_imports.update(outer.model.opset_imports)
        self.model = ir.Model(graph, ir_version=outer.model.ir_version)

    @functools.cached_property
    def _loaded(self) -> Loaded:
        return self._runtime.load(self.model)

    def results(self, arguments: Sequence[Any]) -> list[Any]:
        feeds = self.side(arguments).feeds
        return self._loaded(feeds)

    def side(self, arguments: Sequence[Any]) -> Side:
        given = zip(self._inputs, arguments, strict=True)
        feeds = {str(value.name): parts.fitting(each, value) for value, each in given}
        feeds |= self._captured
        for value in self.model.graph.inputs:
            # The declared shape need not hold in every iteration.
            if isinstance(array := feeds[str(value.name)], np.ndarray):
                value.shape = ir.Shape([None] * array.ndim)
        return Side(self.model, self._runtime, feeds)


def _slices(node: ir.Node, operands: Sequence[Any]) -> list[np.ndarray]:
    """The scanned inputs, with the steps along their first axis."""
    count = node.attributes["num_scan_inputs"].as_int()
    axes = node.attributes.get_ints("scan_input_axes", [0] * count)
    directions = node.attributes.get_ints("scan_input_directions", [0] * count)
    return [
        np.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1]
        for x, axis, is_reversed in zip(operands[-count:], axes, directions, strict=True)
    ]


def _arguments(node: ir.Node, operands: list[Any], body: _Body) -> Iterator[list[Any]]:
    """Those of each iteration."""
    if node.op_type == "If":
        yield []
    elif node.op_type == "Scan":
        scanned = _slices(node, operands)
        state = operands[: -len(scanned)]
        for step in zip(*scanned, strict=True):
            yield (arguments := [*state, *map(np.array, step)])
            state = body.results(arguments)[: len(state)]
    else:
        count, condition, *state = operands
        goes_on = np.array(True) if condition is None else condition
        for number in itertools.count() if count is None else range(count.item()):
            if condition is not None and not goes_on.all():
                return
            yield (arguments := [np.array(number, np.int64), goes_on, *state])
            goes_on, *state = body.results(arguments)[: 1 + len(state)]


def _operands(node: ir.Node, read: Mapping[str, Any]) -> list[Any]:
    return [value and read[str(value.name)] for value in node.inputs]


def _attribute(node: ir.Node, operands: Sequence[Any]) -> str:
    if node.op_type != "If":
        return "body"
    return "then_branch" if operands[0].all() else "else_branch"


def entered(side: Side, node: ir.Node, read: Mapping[str, Any]) -> tuple[ir.Model, list[Feeds]]:
    """The subgraph that a node runs on what it reads, and the inputs of its first iterations."""
    operands = _operands(node, read)
    body = _Body(side, node, _attribute(node, operands), read)
    steps = itertools.islice(_arguments(node, operands, body), _MOST_ITERATIONS)
    return body.model, [body.side(each).feeds for each in steps]


def runs(
    candidate: Side, reference: Side, node: ir.Node, other: ir.Node, planted: Mapping[str, Any]
) -> Iterator[tuple[Side, Side]]:
    """Both forms of a node's subgraph on what the candidate has in each of its first iterations.

    Args:
        planted: The candidate's values, by their names in the reference.
    """
    names, other_names = ([str(value.name) for value in reads(each)] for each in (node, other))
    ours = dict(zip(names, candidate.planted(names, candidate.trace), strict=True))
    theirs = dict(zip(other_names, reference.planted(other_names, planted), strict=True))
    operands = _operands(node, ours)
    attribute = _attribute(node, operands)
    body = _Body(candidate, node, attribute, ours)
    other_body = _Body(reference, other, attribute, theirs)
    for arguments in itertools.islice(_arguments(node, operands, body), _MOST_ITERATIONS):
        yield body.side(arguments), other_body.side(arguments)
