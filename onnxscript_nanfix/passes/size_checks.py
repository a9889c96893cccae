"""Make a model raise at sizes or values for which it doesn't hold. ONNX has no Assert."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, MutableSequence, Sequence

import onnx.reference
import onnx_ir as ir

from onnxscript_nanfix.graphs.building import Builder, one_or_raise, steps_unless
from onnxscript_nanfix.graphs.typing import declare_size, float_dtype
from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime

BOOL, INT64 = ir.DataType.BOOL, ir.DataType.INT64
# A runtime's error has the name of the node that failed, so that name is the message.
_MESSAGE = re.compile(r"<<This model was not exported for (.*?)>>")
# Behind the message, in the name of a check's second node.
_SECOND = ".split"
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


def is_split(check: ir.Node) -> bool:
    """Whether it has the second half that raises on a GPU. Older files have only the gather."""
    assert check.graph is not None
    text = refused_sizes(check.name or "")
    return any(n.op_type == "Split" and refused_sizes(n.name or "") == text for n in check.graph)


def with_split(check: ir.Node) -> list[ir.Node]:
    """The nodes that replace such a gather. The last has its result."""
    build, (one, index) = Builder(), check.inputs
    assert index is not None
    gathered = build.op("GatherElements", INT64, one, index)
    build.nodes[0].name = check.name
    build.op("Mul", INT64, gathered, one_or_raise(build, index, f"{check.name}{_SECOND}"))
    return build.nodes


def add_checks(graph: ir.Graph, refusals: Sequence[ir.Value], texts: Sequence[str]) -> None:
    """Each check gathers a 1, from beyond its tensor if its refusal is true.

    A GPU's gather doesn't raise, so each also splits a 1 off a tensor that is then too short. The
    outputs are multiplied by both, so no optimizer can drop them. Where neither raises, the factor
    is NaN.
    """
    build = Builder()
    one, pieces = build.constant([1]), []
    for is_refused, text in zip(refusals, texts, strict=True):
        message = f"<<This model was not exported for {text}>>"
        index = build.op("Cast", INT64, is_refused, to=INT64)
        index = build.op("Reshape", INT64, index, build.constant([1]))
        one = build.op("GatherElements", INT64, one, index)
        build.nodes[-1].name = message
        pieces.append(one_or_raise(build, index, f"{message}{_SECOND}"))
    # The gathers stay on the host, and reach the device only as the length of a range. A copy
    # would rule out CUDA graphs.
    is_refused = functools.reduce(functools.partial(build.op, "Or", BOOL), refusals)
    missed = build.op("Sub", INT64, build.constant([1]), one)
    fails = build.op("Max", INT64, missed, build.cast(is_refused, INT64))
    one = build.op("ReduceSum", INT64, steps_unless(build, fails))
    for piece in pieces:
        one = build.op("Mul", INT64, one, piece)
    _scale_outputs(build, graph.outputs, build.op("Reshape", INT64, one, build.constant([])))
    graph.extend(build.nodes)


class CheckSizesPass(ir.passes.InPlacePass):
    """Gives the main graph its checks.

    Args:
        refused: Writes, from the model's inputs, the nodes and the truth of each check of sizes.
        texts: The condition and the line of each.
        axes: By the position of an input and its axis, a name that ties it to nothing.
        computed: The texts of checks whose failure the model's last outputs tell. Those go.
    """

    def __init__(
        self,
        refused: Callable[[Sequence[ir.Value]], tuple[list[ir.Node], list[ir.Value]]],
        texts: Sequence[str],
        axes: dict[tuple[int, int], str],
        computed: Sequence[str] = (),
    ) -> None:
        self._refused, self._texts, self._axes, self._computed = refused, texts, axes, computed

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if not (self._texts or self._computed):
            return ir.passes.PassResult(model, False)
        graph = model.graph
        for (position, axis), name in self._axes.items():
            declare_size(graph.inputs[position], axis, name)
        nodes, refusals = self._refused(graph.inputs)
        graph.extend(nodes)
        refusals += reversed([graph.outputs.pop() for _ in self._computed])
        add_checks(graph, refusals, [*self._texts, *self._computed])
        return ir.passes.PassResult(model, True)


def _scale_outputs(build: Builder, outputs: MutableSequence[ir.Value], one: ir.Value) -> None:
    """`one` is 0 where the model is refused."""
    floats = [position for position, value in enumerate(outputs) if float_dtype(value)]
    if floats:
        single = ir.DataType.FLOAT
        holds = build.op("Equal", BOOL, one, build.constant(1))
        one = build.op("Where", single, holds, *(build.constant(x, single) for x in (1, math.nan)))
    factors = functools.cache(functools.partial(build.cast, one))
    for position in floats or range(len(outputs)):
        old = outputs[position]
        factor = factors(old.dtype)
        new = build.op("And" if old.dtype == BOOL else "Mul", old.dtype, old, factor)
        new.shape, outputs[position] = old.shape, new
        if old.producer() is not None and not old.is_graph_output():
            new.name, old.name = old.name, f"{old.name}_unchecked"
