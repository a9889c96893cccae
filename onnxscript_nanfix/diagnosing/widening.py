"""A model in wider floats than its own, as the reference for it."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_nanfix.graphs.retyping import retype
from onnxscript_nanfix.graphs.typing import HALVES, dtypes_of, has_halves
from onnxscript_nanfix.passes.guard import GuardPass
from onnxscript_nanfix.targets import get_target, kernels

FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
# What has a float64 kernel at any opset.
_OLD_DOUBLES = set(
    """Add Sub Mul Div Pow Sqrt Exp Neg Abs MatMul ReduceSum ReduceMean Softmax Cast Identity
    Reshape Transpose Concat""".split()
)
# ONNX Runtime lists a float64 kernel for these, which only raises.
_UNFINISHED = {"LSTM", "GRU", "RNN"}


def _has_doubles(node: ir.Node, opset: int) -> bool:
    if node.domain or node.op_type in _UNFINISHED:
        return False
    is_listed = opset >= 13 and kernels.is_listed(node.op_type)
    return node.op_type in _OLD_DOUBLES or (is_listed and kernels.exists(node.op_type, DOUBLE, 18))


def widened(model: ir.Model) -> ir.Model:
    """A copy whose nodes compute in wider floats, and are guarded.

    That is float32 if the model has 16-bit floats, and otherwise float64 where there is a kernel.
    """
    copy, to_double = model.clone(), not has_halves(model)

    def choose(node: ir.Node) -> ir.DataType | None:
        if DOUBLE in dtypes_of(node):
            return None
        if to_double:
            return DOUBLE if _has_doubles(node, model.opset_imports.get("", 0)) else None
        return None if dtypes_of(node).isdisjoint(HALVES) else FLOAT

    retype(copy, choose, keeps_outputs=False)
    GuardPass(get_target("onnxruntime"), lambda _: False)(copy)
    return copy
