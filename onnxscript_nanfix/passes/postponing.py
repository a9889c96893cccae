"""Put one node for each formula whose form a later pass is to choose."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.formulas.shortcuts import POSTPONED, Postponed


def _become(node: ir.Node, offer: Postponed) -> None:
    """In place, since other offers may have its result as an operand."""
    node.domain, node.op_type, node.version = offer.domain, offer.op_type, None
    node.resize_inputs(len(offer.operands))
    for position, operand in enumerate(offer.operands):
        node.replace_input_with(position, operand)
    node.attributes.clear()
    for attribute in ir.convenience.convert_attributes(offer.attributes):
        node.attributes.add(attribute)


class PostponePass(ir.passes.InPlacePass):
    """Takes the nodes that `or_later` has offered, before the captures are joined."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graphs, modified = set(model.graphs()), False
        for node in model.graph.all_nodes():
            offer = node.outputs[0].meta.pop(POSTPONED, None) if node.outputs else None
            # The exporter may have replaced an operand, or copied it out of a function.
            if offer is not None and all(each.graph in graphs for each in offer.operands):
                _become(node, offer)
                modified = True
        if modified:
            common.RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, modified)
