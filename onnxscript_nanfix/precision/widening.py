"""A model in wider floats than its own, as the reference for it."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnxscript_nanfix.graphs.retyping import retype
from onnxscript_nanfix.graphs.typing import HALVES, float_dtype, subgraphs
from onnxscript_nanfix.passes.guard import GuardPass
from onnxscript_nanfix.targets import get_target, kernels

FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE


def dtypes_of(node: ir.Node) -> set[ir.DataType | None]:
    return set(map(float_dtype, (*node.inputs, *node.outputs))) - {None}


def has_halves(model: ir.Model) -> bool:
    return any(not dtypes_of(node).isdisjoint(HALVES) for node in model.graph.all_nodes())


def with_inner_nodes(nodes: Collection[ir.Node]) -> set[ir.Node]:
    inner = (each for node in nodes for graph in subgraphs(node) for each in graph.all_nodes())
    return {*nodes, *inner}


def widened(model: ir.Model, first: int = 0) -> ir.Model:
    """A copy whose nodes from the given one on compute in wider floats, and are guarded.

    That is float32 if the model has 16-bit floats, and otherwise float64 where there is a kernel.
    """
    copy, target = model.clone(), get_target("onnxruntime")
    narrow, to_double = with_inner_nodes(list(copy.graph)[:first]), not has_halves(model)

    def choose(node: ir.Node) -> ir.DataType | None:
        if node in narrow or DOUBLE in dtypes_of(node):
            return None
        if not to_double:
            return None if dtypes_of(node).isdisjoint(HALVES) else FLOAT
        is_known = not node.domain and kernels.is_listed(node.op_type)
        has_kernel = is_known and kernels.exists(node.op_type, DOUBLE, 18) and opset >= 13
        return DOUBLE if has_kernel or node.op_type in _OLD_DOUBLES else None

    opset = model.opset_imports.get("", 0)
    retype(copy, choose, keeps_outputs=False)
    GuardPass(target, lambda node: None if node in narrow else False)(copy)
    return copy


# What has a float64 kernel at any opset.
_OLD_DOUBLES = set(
    """Add Sub Mul Div Pow Sqrt Exp Neg Abs MatMul ReduceSum ReduceMean Softmax Cast Identity
    Reshape Transpose Concat""".split()
)
