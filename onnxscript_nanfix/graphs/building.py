"""Writing a few nodes by hand, and the ones that make a model raise. ONNX has no Assert."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

INT64 = ir.DataType.INT64


class Builder:
    """Collects typed nodes."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def op(self, op_type: str, dtype: Any, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        self.nodes.append(node := ir.node(op_type, inputs, attributes))
        if dtype is not None:
            node.outputs[0].dtype = dtype
        return node.outputs[0]

    def constant(self, value: Any, dtype: ir.DataType = INT64) -> ir.Value:
        return self.op("Constant", dtype, value=ir.tensor(np.array(value, dtype.numpy())))

    def cast(self, x: ir.Value, dtype: Any) -> ir.Value:
        return x if x.dtype == dtype else self.op("Cast", dtype, x, to=dtype)


def steps_unless(build: Builder, fails: ir.Value) -> ir.Value:
    """The int64 vector [0, 1], which lacks its 1 if the int64 `fails` is above 0."""
    flag = build.op("Reshape", INT64, fails, build.constant([]))
    end = build.op("Sub", INT64, build.constant(2), flag)
    return build.op("Range", INT64, build.constant(0), end, build.constant(1))


def one_or_raise(build: Builder, fails: ir.Value, message: str) -> ir.Value:
    """A vector of one int64 1, or an error that has the message if the int64 `fails` is 1.

    It splits a range that is then too short. A GPU's kernel can't raise, but shapes are checked on
    the host. tract and TVM load no node whose shape input is computed, and they do load this.
    """
    steps = steps_unless(build, fails)
    split = ir.node("Split", [steps, build.constant([1, 1])], num_outputs=2, name=message)
    build.nodes.append(split)
    for piece in split.outputs:
        piece.dtype = INT64
    return split.outputs[1]
