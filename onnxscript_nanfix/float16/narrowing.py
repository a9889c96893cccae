"""Rewriting a model between float32 and float16, with no cast that does nothing."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.float16.planning import FLOAT, HALF
from onnxscript_nanfix.graphs.retyping import put_after, retype, weight_in
from onnxscript_nanfix.graphs.typing import HALVES, dtypes_of, float_dtype, subgraphs
from onnxscript_nanfix.passes.guard import GuardPass
from onnxscript_nanfix.targets import get_target

_WIDENED = {*HALVES, FLOAT}


def _cast_source(node: ir.Node | None) -> ir.Value | None:
    """The operand of a cast between floats."""
    is_cast = node is not None and node.op_type == "Cast" and not node.domain
    is_of_floats = node and is_cast and all(map(float_dtype, (*node.inputs, *node.outputs)))
    return node.inputs[0] if node and is_of_floats else None


def _as_identity(node: ir.Node) -> None:
    node.op_type = "Identity"
    node.attributes.clear()


def _drop_idle_casts(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if (source := _cast_source(node)) and source.dtype == node.outputs[0].dtype:
            _as_identity(node)
    common.IdentityEliminationPass()(model)


def in_float32(model: ir.Model) -> None:
    """Widen a model of 16-bit floats in place."""
    retype(
        model, lambda n: FLOAT if dtypes_of(n) & {*HALVES} and dtypes_of(n) <= _WIDENED else None
    )
    # A bfloat16 weight is stored anew, in the dtype that its readers end up with.
    for value in (each for graph in model.graphs() for each in graph.initializers.values()):
        is_inner = not (value.is_graph_input() or value.is_graph_output())
        is_cast = all(map(_cast_source, value.consumers()))
        tensor = value.const_value
        if tensor is not None and tensor.dtype == ir.DataType.BFLOAT16 and is_inner and is_cast:
            value.const_value = weight_in(tensor, FLOAT, str(value.name))
            value.type = ir.TensorType(FLOAT)
    _drop_idle_casts(model)


def _cast_after(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    return put_after(value, "Cast", dtype, f"{value.name}_as_{dtype.short_name()}")


def _give_as_half(value: ir.Value) -> None:
    """Its readers still get float32."""
    readers, wide = list(value.uses()), _cast_after(value, FLOAT)
    value.type = ir.TensorType(HALF)
    for reader, position in readers:
        reader.replace_input_with(position, wide)
    outputs = value.graph.outputs  # type: ignore[union-attr]
    if value in outputs:
        outputs[:] = [wide if each is value else each for each in outputs]
        wide.name, value.name = value.name, wide.name


def _narrow_ends(graph: ir.Graph, names: Collection[str]) -> None:
    for value in (each for each in graph.inputs if each.name in names):
        _give_as_half(value)
    for position, value in enumerate(list(graph.outputs)):
        if value.name in names and value.dtype == FLOAT:
            narrow = graph.outputs[position] = _cast_after(value, HALF)
            narrow.name, value.name = value.name, narrow.name


def _narrow_branches(node: ir.Node) -> None:
    """An If hands on in float16 what both its branches have in float16."""
    for position, value in enumerate(node.outputs):
        results = [graph.outputs[position] for graph in subgraphs(node)]
        sources = [_cast_source(each.producer()) for each in results]
        is_alone = all(not x.uses() and x.graph.outputs.count(x) == 1 for x in results)  # type: ignore[union-attr]
        if value.dtype == FLOAT and is_alone and all(x and x.dtype == HALF for x in sources):
            for each in results:
                _as_identity(each.producer())  # type: ignore[arg-type]
                each.type = ir.TensorType(HALF)
            _give_as_half(value)


def _without_pairs(graph: ir.Graph) -> None:
    """Read a float16 value itself, where it was cast up only to be cast down again."""
    for node in graph:
        for inner in subgraphs(node):
            _without_pairs(inner)
        if node.op_type == "If" and not node.domain:
            _narrow_branches(node)
        wide = _cast_source(node)
        if (source := wide and _cast_source(wide.producer())) and source.dtype == HALF:
            node.replace_input_with(0, source)


def _drop_unread_casts(model: ir.Model) -> None:
    for node in reversed(list(model.graph.all_nodes())):
        is_read = any(each.uses() or each.is_graph_output() for each in node.outputs)
        if node.graph is not None and _cast_source(node) and not is_read:
            node.graph.remove(node, safe=True)


def narrowed(model: ir.Model, names: Collection[str | None], ends: Collection[str]) -> ir.Model:
    """A copy with these nodes, and these of its inputs and outputs, in float16."""
    copy, target = model.clone(), get_target("onnxruntime")
    chosen = {node for node in copy.graph.all_nodes() if node.name in names}
    retype(copy, lambda node: HALF if node in chosen else None)
    _narrow_ends(copy.graph, ends)
    _without_pairs(copy.graph)
    _drop_idle_casts(copy)
    _drop_unread_casts(copy)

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
