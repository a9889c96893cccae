"""Make a model raise at sizes or values for which it doesn't hold. ONNX has no Assert."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx.reference
import onnx_ir as ir

from onnxscript_nanfix.graphs.joining import Predicate
from onnxscript_nanfix.graphs.typing import declare_size, float_dtype
from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime

BOOL, INT64 = ir.DataType.BOOL, ir.DataType.INT64
# A runtime's error has the name of the node that failed, so that name is the message.
_MESSAGE = re.compile(r"<<This model was not exported for (.*?)>>")
# How the text of a check of values begins.
OF_VALUES = "values "


def refused_sizes(text: str) -> str | None:
    """The condition and the line, if an error or a node's name is that of a check."""
    found = _MESSAGE.search(text)
    return found[1] if found else None


def size_checks(model: ir.Model) -> dict[ir.Node, str]:
    found = {n: refused_sizes(n.name or "") for n in model.graph if n.op_type == "GatherElements"}
    return {node: text for node, text in found.items() if text}


def _reference(model: ir.Model) -> Loaded:
    evaluator = onnx.reference.ReferenceEvaluator(ir.to_proto(model))
    return lambda feeds: evaluator.run(None, dict(feeds))  # type: ignore[return-value]


def _fails(
    model: ir.Model, check: ir.Node, feeds: Feeds, load: Callable[[ir.Model], Loaded]
) -> bool:
    index = check.inputs[1]
    assert index is not None
    part = ir.convenience.extract(model.graph, inputs=list(model.graph.inputs), outputs=[index])
    return bool(load(ir.Model(part, ir_version=model.ir_version))(feeds)[0].any())


def refusal(model: ir.Model, feeds: Feeds) -> str | None:
    """The check of sizes that these inputs fail. Not every runtime's error has its name."""
    checks = (each for each in size_checks(model).items() if not each[1].startswith(OF_VALUES))
    return next((text for node, text in checks if _fails(model, node, feeds, _reference)), None)


def refused_values(model: ir.Model, feeds: Feeds, runtime: Runtime) -> str | None:
    """The same for values. That runs the model up to each check."""
    for node, text in size_checks(model).items():
        with contextlib.suppress(Exception):
            if text.startswith(OF_VALUES) and _fails(model, node, feeds, runtime.load):
                return text
    return None


@dataclasses.dataclass(frozen=True)
class SizeCheck:
    is_refused: Predicate
    # The condition and the line.
    text: str


class CheckSizesPass(ir.passes.InPlacePass):
    """Each check gathers a 1, from beyond its tensor if the sizes are refused.

    The outputs are multiplied by it, so no optimizer can drop it. Of the operators that can fail,
    GatherElements does so on the most runtimes. Where it doesn't, the factor is NaN.

    Args:
        axes: By the position of an input and its axis, a name that ties it to nothing.
        computed: The texts of checks whose failure the model's last outputs tell. Those go.
    """

    def __init__(
        self,
        checks: Sequence[SizeCheck],
        axes: dict[tuple[int, int], str],
        computed: Sequence[str] = (),
    ) -> None:
        self._checks, self._axes, self._computed = checks, axes, computed

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if not (self._checks or self._computed):
            return ir.passes.PassResult(model, False)
        graph = self._graph = model.graph
        for (position, axis), name in self._axes.items():
            declare_size(graph.inputs[position], axis, name)
        one, refusals, texts = self._constant([1], INT64), [], []
        for check in self._checks:
            nodes, is_refused = check.is_refused(graph.inputs)
            graph.extend(nodes)
            refusals.append(is_refused)
            texts.append(check.text)
        refusals += reversed([graph.outputs.pop() for _ in self._computed])
        for is_refused, text in zip(refusals, [*texts, *self._computed], strict=True):
            index = self._op("Cast", INT64, is_refused, to=INT64)
            index = self._op("Reshape", INT64, index, self._constant([1], INT64))
            one = self._op("GatherElements", INT64, one, index)
            one.producer().name = f"<<This model was not exported for {text}>>"  # type: ignore[union-attr]
        one = self._op("Reshape", INT64, one, self._constant([], INT64))
        is_refused = refusals[0]
        for other in refusals[1:]:
            is_refused = self._op("Or", BOOL, is_refused, other)
        self._scale_outputs(one, is_refused)
        return ir.passes.PassResult(model, True)

    def _scale_outputs(self, one: ir.Value, is_refused: ir.Value) -> None:
        outputs, single = self._graph.outputs, ir.DataType.FLOAT
        floats = [position for position, value in enumerate(outputs) if float_dtype(value)]
        if floats:
            one = self._op("Cast", single, one, to=single)
            one = self._op("Where", single, is_refused, self._constant(math.nan, single), one)
        for position in floats or range(len(outputs)):
            old = outputs[position]
            factor = self._op("Cast", old.dtype, one, to=old.dtype)
            new = self._op("And" if old.dtype == BOOL else "Mul", old.dtype, old, factor)
            new.shape, outputs[position] = old.shape, new
            if old.producer() is not None and not old.is_graph_output():
                new.name, old.name = old.name, f"{old.name}_unchecked"

    def _op(self, op_type: str, dtype: Any, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        self._graph.append(node := ir.node(op_type, inputs, attributes))
        node.outputs[0].dtype = dtype
        return node.outputs[0]

    def _constant(self, value: Any, dtype: ir.DataType) -> ir.Value:
        return self._op("Constant", dtype, value=ir.tensor(np.array(value, dtype.numpy())))
