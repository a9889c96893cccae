"""Make random nodes give the same noise in any dtype and on any runtime."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

_RANDOM = set(
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial".split()
)
# In the names of the nodes that make the noise, which the file doesn't have.
ADDED = "__noise"
# How many numbers there are before they repeat. A prime, so that rows don't.
_PERIOD = 65521
_WITH_RANGE = 11
_FLOAT = ir.DataType.FLOAT


def _table(node: ir.Node, number: int) -> np.ndarray:
    random, get = np.random.default_rng(number), node.attributes.get_float
    if "Normal" in node.op_type:
        table = random.normal(get("mean", 0.0), get("scale", 1.0), _PERIOD)
    elif node.op_type == "Multinomial":
        table = random.gumbel(size=_PERIOD)
    else:
        low, high = get("low", 0.0), get("high", 1.0)
        # Clear of the ends, which rounding to 16 bits would reach.
        table = low + (high - low) * random.uniform(0.004, 0.996, _PERIOD)
    return table.astype(np.float32)


def _noise(tape: ir.tape.Tape, node: ir.Node, table: np.ndarray, opset: int) -> ir.Value:
    def constant(value: Any) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.asarray(value))})

    like = node.inputs[0] if node.inputs else None
    if like is None:
        return constant(np.resize(table, list(node.attributes["shape"].as_ints())))
    if opset < _WITH_RANGE:
        if node.op_type == "Multinomial" or like.shape is None or not like.shape.is_static():
            raise ValueError(
                f"The {node.op_type} node {node.name!r} needs opset 11 to be compared."
            )
        return constant(np.resize(table, like.shape.numpy()))
    shape = tape.op("Shape", [like])
    if node.op_type == "Multinomial":
        samples = constant([node.attributes.get_int("sample_size", 1)])
        shape = tape.op("Concat", [samples, shape], {"axis": 0})
    count = tape.op("ReduceProd", [shape], {"keepdims": 0})
    positions = tape.op("Range", [constant(0), count, constant(1)])
    flat = tape.op("Gather", [constant(table), tape.op("Mod", [positions, constant(_PERIOD)])])
    return tape.op("Reshape", [flat, shape])


def _replace(node: ir.Node, number: int, opset: int) -> None:
    tape = ir.tape.Tape()
    result, (output,) = _noise(tape, node, _table(node, number), opset), node.outputs
    if node.op_type == "Bernoulli":
        result = tape.op("Less", [result, tape.op("Cast", node.inputs, {"to": _FLOAT})])
    elif node.op_type == "Multinomial":
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        scores = tape.op("Add", [result, tape.op("Cast", node.inputs, {"to": _FLOAT})])
        result = tape.op("Transpose", [tape.op("ArgMax", [scores], {"axis": 2, "keepdims": 0})])
    _hand_over(
        node, tape, [tape.op("Cast", [result], {"to": output.dtype or _FLOAT}, name=node.name)]
    )


def _hand_over(node: ir.Node, tape: ir.tape.Tape, results: list[ir.Value]) -> None:
    for position, each in enumerate(tape.nodes[:-1]):
        each.name = each.outputs[0].name = f"{node.outputs[0].name}{ADDED}{position}"
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], tape.nodes, node.outputs, results[: len(node.outputs)]
    )


def _replace_dropout(node: ir.Node, number: int, opset: int) -> None:
    tape, (x, ratio, is_training) = ir.tape.Tape(), node.inputs

    def constant(value: float) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.float32(value))})

    given = tape.op("Cast", [ratio], {"to": _FLOAT}) if ratio else constant(0.5)
    share = tape.op("Where", [is_training, given, constant(0)])
    kept = tape.op("Less", [share, _noise(tape, node, _table(node, number), opset)])
    scale = tape.op("Reciprocal", [tape.op("Sub", [constant(1), share])])
    factors = tape.op("Where", [kept, scale, constant(0)])
    factors = tape.op("Cast", [factors], {"to": node.outputs[0].dtype or _FLOAT})
    _hand_over(
        node, tape, [tape.op("Dropout", [tape.op("Mul", [x, factors])], name=node.name), kept]
    )


def _is_random(node: ir.Node) -> bool:
    if node.op_type != "Dropout" or len(node.inputs) < 3 or node.inputs[2] is None:
        return not node.domain and node.op_type in _RANDOM
    is_training = ir.convenience.get_const_tensor(node.inputs[2])
    return not node.domain and (is_training is None or bool(is_training.numpy()))


def seeded(model: ir.Model) -> ir.Model:
    """The model, or if it has random nodes a copy that reads their noise from tables."""
    if not any(map(_is_random, model.graph.all_nodes())):
        return model
    model = model.clone()
    for number, node in enumerate(list(filter(_is_random, model.graph.all_nodes()))):
        replace = _replace_dropout if node.op_type == "Dropout" else _replace
        replace(node, number, model.opset_imports[""])
    common.NameFixPass()(model)
    return model
