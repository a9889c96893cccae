"""Quantized operators, spelt out as DequantizeLinear, a float operator and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

_FLOAT = ir.DataType.FLOAT
_UNARY = ("Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool", "Softmax")
# By operator: the float one, where its operands' triples start, and where the result's scale is.
LAYOUTS: dict[str, tuple[str, Sequence[int], int]] = {
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    "QLinearAdd": ("Add", (0, 3), 6),
    "QLinearMul": ("Mul", (0, 3), 6),
    "QGemm": ("Gemm", (0, 3), 7),
    "QLinearConcat": ("Concat", (), 0),
    **{f"QLinear{name}": (name, (0,), 3) for name in _UNARY},
}
_BIASES = {"QLinearConv": 8, "QGemm": 6}


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def literal(tape: ir.tape.Tape, array: Any) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.asarray(array))})


def as_float(tape: ir.tape.Tape, value: ir.Value) -> ir.Value:
    return tape.op("Cast", [value], {"to": _FLOAT})


def _spelt_out(tape: ir.tape.Tape, node: ir.Node) -> ir.Value:
    op_type, starts, last = LAYOUTS[node.op_type]
    inputs: list[Any] = [*node.inputs, *[None] * 9]
    attributes = {n: a for n, a in node.attributes.items() if n not in ("channels_last", "opset")}
    is_by_row = op_type == "Conv" or node.attributes.get_int("transB") == 1
    operands = [
        tape.op("DequantizeLinear", inputs[start : start + 3], {"axis": 0 if is_by_row else -1})
        for start in starts or range(2, len(node.inputs), 3)
    ]
    if node.op_type in _BIASES and (bias := inputs[_BIASES[node.op_type]]):
        scale = tape.op("Mul", [inputs[1], inputs[4]])
        operands.append(tape.op("Mul", [as_float(tape, bias), scale]))
        if "alpha" in attributes:
            attributes["beta"] = ir.AttrFloat32("beta", attributes["alpha"].value)
    result = tape.op(op_type, operands, attributes, name=str(node.name).removesuffix("_quant"))
    if inputs[last] is None:
        return result
    return tape.op("QuantizeLinear", [result, *inputs[last : last + 2]])


def replace(node: ir.Node, tape: ir.tape.Tape, result: ir.Value) -> None:
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], tape.nodes, node.outputs[:1], [result]
    )


def spell_out(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.op_type in LAYOUTS and not node.attributes.get_int("channels_last", 0):
            tape = ir.tape.Tape()
            replace(node, tape, _spelt_out(tape, node))
