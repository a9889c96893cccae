"""What each value of a graph can be, from dtypes, constants and weights.

Nodes are taken to follow the ONNX specification, as they do once they are guarded.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.graphs import weights
from onnxscript_nanfix.graphs.intervals import Arithmetic, Range, anything_in, finite_in, is_whole
from onnxscript_nanfix.graphs.typing import FLOATS, subgraphs
from onnxscript_nanfix.passes.ranges import attention, elementwise, movement, norms, sums
from onnxscript_nanfix.passes.ranges._rule import RULES, Call

__all__ = [
    "ASSUME_FINITE",
    "Ranges",
    "Stored",
    "attention",
    "elementwise",
    "movement",
    "norms",
    "sums",
]

# The metadata of a model whose guards rest on the user's word.
ASSUME_FINITE = "pkg.onnxscript_nanfix.assume_finite"
# The data of a value that no node makes, and whether the user can give it or override it.
Stored = tuple[ir.TensorProtocol | None, bool]


class Ranges:
    """Each value is worked out once, and only if something asks for it.

    Args:
        graph: The main graph, about whose inputs `assume_finite` speaks.
        stored: Finds the data of weights, if the values themselves don't hold it.
    """

    def __init__(
        self,
        graph: ir.Graph,
        *,
        assume_finite: bool = False,
        stored: Callable[[ir.Value], Stored] | None = None,
    ) -> None:
        self._graph, self._assume_finite = graph, assume_finite
        self._stored = stored or (lambda value: (value.const_value, value.is_graph_input()))
        self._known: dict[ir.Value, Range] = {}

    def __getitem__(self, value: ir.Value) -> Range:
        # Without recursion, since a graph can be deeper than the stack.
        pending, entered = [value], set()
        while pending:
            top = pending[-1]
            if top in self._known:
                pending.pop()
            elif (node := top.producer()) is None:
                self._known[top] = self._of_source(top)
            elif top not in entered:
                entered.add(top)
                # Weights wait for the rule, which may do without reading them.
                read = (*node.inputs, *(v for graph in subgraphs(node) for v in graph.outputs))
                made = (each for each in read if each is not None and each.producer())
                pending += made if node.op_type in RULES else ()
            else:
                # Until then anything, which ends the walk in a malformed graph with a cycle.
                self._known[top] = anything_in(top.dtype)
                self._known[top] = self.by_rule(top, self.__getitem__)
        return self._known[value]

    def carry_over(self, old: ir.Value, new: ir.Value) -> None:
        """Keep what is known of a value for the one that takes its place."""
        self._known[new] = self[old]

    def _of_source(self, value: ir.Value) -> Range:
        tensor, is_open = self._stored(value)
        if tensor is not None and not is_open:
            return weights.range_of(tensor)
        dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
        is_assumed = self._assume_finite and is_open and value.graph is self._graph
        if is_assumed and dtype and dtype in FLOATS:
            return finite_in(dtype) | (Range() if tensor is None else weights.range_of(tensor))
        return anything_in(dtype)

    def array(self, value: ir.Value) -> np.ndarray | None:
        """The data of a weight or a constant that the user can't replace."""
        if value.producer() is not None:
            tensor, is_open = ir.convenience.get_const_tensor(value), False
        else:
            tensor, is_open = self._stored(value)
        return None if tensor is None or is_open else weights.array_of(tensor)

    def call(self, node: ir.Node, output: int = 0) -> Call:
        """A node whose result has a dtype, as the rules see it."""
        arithmetic = Arithmetic(node.outputs[output].dtype, not self._assume_finite)  # type: ignore[arg-type]
        return Call(node, arithmetic, self.__getitem__, self.array, output)

    def by_rule(self, value: ir.Value, of: Callable[[ir.Value], Range]) -> Range:
        """That of a node's result, from the ranges that `of` gives its operands."""
        node = value.producer()
        assert node is not None
        if node.op_type == "Constant" and not node.domain:
            tensor = ir.convenience.get_const_tensor(value) if node.attributes else None
            return anything_in(value.dtype) if tensor is None else weights.range_of(tensor)
        rule, dtype = RULES.get(node.op_type), value.dtype
        is_known = dtype in FLOATS or (rule is not None and rule.integers and is_whole(dtype))
        if rule is None or dtype is None or not is_known or node.domain not in rule.domains:
            return anything_in(dtype)
        if node.outputs[0] is not value and not rule.every_output:
            return anything_in(dtype)
        call = dataclasses.replace(self.call(node, node.outputs.index(value)), of=of)
        try:
            return rule.function(call) or anything_in(dtype)
        except (IndexError, TypeError, ValueError):
            # The node is malformed, which it is the runtime's business to say.
            return anything_in(dtype)
