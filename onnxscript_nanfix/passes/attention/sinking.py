"""Move the product that zeroes attention's dead rows behind the merging of its heads.

Other tools fuse attention only if nothing stands between its last MatMul and that merging.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_nanfix.formulas.attention.plain import ROW_FACTOR
from onnxscript_nanfix.passes.operands import only_reader


def _sink(product: ir.Node) -> None:
    """From [batch, heads, rows, width] to [batch, rows, heads * width]."""
    transpose = only_reader(product.outputs[0], "Transpose")
    merge = transpose and only_reader(transpose.outputs[0], "Reshape")
    if not (
        transpose and merge and list(transpose.attributes.get_ints("perm", ())) == [0, 2, 1, 3]
    ):
        return
    output, factor = product.inputs
    before, after = transpose.outputs[0].shape, merge.outputs[0].shape
    if before is None or after is None or factor is None or factor.shape is None:
        return
    rows = before.dims[:2]
    if len(after) != 3 or after.dims[:2] != rows or any(map(before.is_unknown_dim, (0, 1))):
        return
    # A factor of a lower rank has no axis for the heads.
    if len(factor.shape) > 2 and factor.shape[-3] != 1:
        return

    nodes, merged = [], merge.outputs[0]
    if len(factor.shape) > 2:
        nodes.append(ir.node("Constant", [], {"value": ir.tensor([-3], ir.DataType.INT64)}))
        nodes.append(ir.node("Squeeze", [factor, nodes[0].outputs[0]]))
        factor = nodes[1].outputs[0]
    inner = ir.node("Reshape", merge.inputs, merge.attributes)
    moved = ir.node("Mul", [inner.outputs[0], factor])
    inner.outputs[0].type, inner.outputs[0].shape = merged.type, merged.shape
    for node in (inner, *nodes, moved):
        node.metadata_props.update(merge.metadata_props)
    assert output is not None and merge.graph is not None
    output.shape = output.shape or product.outputs[0].shape
    transpose.replace_input_with(0, output)
    ir.convenience.replace_nodes_and_values(
        merge.graph, merge, [merge, product], [inner, *nodes, moved], [merged], moved.outputs
    )


class SinkRowFactorsPass(ir.passes.InPlacePass):
    """Moves each marked product that only the merging of the heads reads."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        products = [node for node in model.graph.all_nodes() if node.meta.get(ROW_FACTOR)]
        for node in products:
            _sink(node)
        return ir.passes.PassResult(model, any(node.graph is None for node in products))
