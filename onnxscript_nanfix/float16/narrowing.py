"""Rewriting a model between float32 and float16, with no cast that does nothing."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.float16.planning import FLOAT, HALF
from onnxscript_nanfix.graphs.retyping import retype
from onnxscript_nanfix.graphs.typing import dtypes_of, float_dtype, subgraphs
from onnxscript_nanfix.passes.guard import GuardPass
from onnxscript_nanfix.targets import get_target


def _drop_idle_casts(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        source = node.inputs[0] if node.op_type == "Cast" and not node.domain else None
        if source is not None and float_dtype(source) and source.dtype == node.outputs[0].dtype:
            node.op_type = "Identity"
            node.attributes.clear()
    common.IdentityEliminationPass()(model)


def in_float32(model: ir.Model) -> set[str | None]:
    """Widen a float16 model in place. Gives the nodes that were in float32 beside its float16."""
    given = {n.name for n in model.graph if FLOAT in dtypes_of(n) and n.op_type != "Cast"}
    if not any(HALF in dtypes_of(node) for node in model.graph):
        return set()
    is_main = set(model.graph).__contains__
    retype(
        model,
        lambda n: (
            FLOAT
            if is_main(n) and HALF in dtypes_of(n) and not any(subgraphs(n)) and not n.domain
            else None
        ),
    )
    _drop_idle_casts(model)
    return given


def _without_pairs(model: ir.Model) -> None:
    """Read a float16 value itself, where it was cast up only to be cast down again."""
    for node in model.graph:
        source = node.inputs[0].producer() if node.op_type == "Cast" and node.inputs[0] else None
        if (
            source
            and source.op_type == "Cast"
            and float_dtype(source.inputs[0]) == HALF
            and float_dtype(source.outputs[0])
        ):
            node.replace_input_with(0, source.inputs[0])
    _drop_idle_casts(model)
    for node in reversed(model.graph):
        if node.op_type == "Cast" and not (
            node.outputs[0].uses() or node.outputs[0].is_graph_output()
        ):
            model.graph.remove(node, safe=True)


def narrowed(model: ir.Model, nodes: Collection[ir.Node]) -> ir.Model:
    copy, names, target = model.clone(), {node.name for node in nodes}, get_target("onnxruntime")
    chosen = {node for node in copy.graph if node.name in names}
    retype(copy, lambda node: HALF if node in chosen else None)
    _without_pairs(copy)

    def has_a_new_fault(node: ir.Node) -> bool:
        return node in chosen and bool(
            target.symptoms(node.op_type, HALF) - target.symptoms(node.op_type, FLOAT)
        )

    GuardPass(target, lambda node: False if has_a_new_fault(node) else None)(copy)
    for value in list(copy.graph.initializers.values()):
        # A weight that is left in one dtype keeps its name.
        name = str(value.name).removesuffix(f"_{HALF.short_name()}")
        if name in model.graph.initializers and name not in copy.graph.initializers:
            value.name = name
    return copy
