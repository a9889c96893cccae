"""An exported program: where its nodes came from, and running it with some values replaced."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.capture import eager_kernels
from onnxscript_nanfix.capture.calls import is_pointwise, mutates
from onnxscript_nanfix.capture.inputs import Call, to_array
from onnxscript_nanfix.capture.programs import arguments, user_outputs
from onnxscript_nanfix.checking.capturing import Unplaceable


def producer(node: Node) -> Node:
    """The operator that computed a value, which for one of several results is not its node."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def is_elementwise(node: Node) -> bool:
    """Whether a node sums nothing: it is pointwise, or only makes or moves values."""
    moves = getattr(node.target, "is_view", False) or node.target is operator.getitem
    return moves or is_pointwise(node.target) or not any(map(is_tensor, node.all_input_nodes))


class Run(torch.fx.Interpreter):
    """One run of a program in eager, with every value kept.

    `alter` gets each node and its value, and returns the value to go on with.
    """

    def __init__(
        self,
        program: torch.export.ExportedProgram,
        call: Call,
        alter: Callable[[Node, Any], Any] = lambda _, value: value,
    ) -> None:
        super().__init__(program.graph_module, garbage_collect_values=False)
        self._alter = alter
        self.values: dict[Node, Any] = {}
        # A program that is not yet functional may write to its inputs and to its own values.
        self._mutates = any(mutates(node.target) for node in program.graph.nodes)
        state = {**program.state_dict, **program.constants}
        # The program takes its keywords in the order that it was exported with.
        order = list((program.example_inputs or ((), {}))[1])
        keywords = {key: call.kwargs[key] for key in order if key in call.kwargs} | call.kwargs
        inputs = arguments(program, Call(call.label, call.args, keywords).leaves, state)
        try:
            with torch.no_grad(), eager_kernels.fast_products(inputs):
                self.run(*map(self._private, inputs), enable_io_processing=False)
        except (RuntimeError, IndexError, AssertionError) as error:
            raise Unplaceable(
                f"torch's program rejects this input ({first_line(error)})"
            ) from error
        self.outputs = [to_array(self.values[node]) for node in user_outputs(program)]

    def _private(self, value: Any) -> Any:
        return value.clone() if self._mutates and torch.is_tensor(value) else value

    def run_node(self, n: Node) -> Any:
        value = self._alter(n, super().run_node(n))
        self.values[n] = self._private(value)
        return value
