"""One product and one transpose for q, k and v, since launches take most of a decoding step."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.graphs.building import Builder
from onnxscript_nanfix.graphs.typing import are_equal
from onnxscript_nanfix.passes.operands import only_reader
from onnxscript_nanfix.passes.stock_rules import constant

_SWAP = [0, 2, 1, 3]


@dataclasses.dataclass(frozen=True)
class _Projection:
    """From [batch, length, features] to [batch, heads, length, width]."""

    # The product, perhaps the sum with a bias, the reshape and the transpose.
    nodes: list[ir.Node]
    # The matrix, and perhaps the bias.
    weights: list[np.ndarray]
    heads: int
    width: int


def _projection(product: ir.Node) -> _Projection | None:
    add = only_reader(product.outputs[0], "Add")
    split = only_reader((add or product).outputs[0], "Reshape")
    swap = split and only_reader(split.outputs[0], "Transpose")
    if not (split and swap) or list(swap.attributes.get_ints("perm", ())) != _SWAP:
        return None
    x, matrix = product.inputs
    before, after = None if x is None else x.shape, split.outputs[0].shape
    if (
        before is None
        or after is None
        or len(before) != 3
        or not all(map(are_equal, before[:2], after))
    ):
        return None
    # A matrix that another node shares would be stored twice.
    if matrix is None or len(matrix.uses()) > 1:
        return None
    heads, width = after[2:]
    weights: list[Any] = [constant(matrix), *([constant(add.inputs[1])] if add else [])]
    if any(each is None for each in weights) or not (
        isinstance(heads, int) and isinstance(width, int)
    ):
        return None
    if [each.shape for each in weights] != [(before[2], heads * width), (heads * width,)][
        : len(weights)
    ]:
        return None
    return _Projection([product, *([add] if add else []), split, swap], weights, heads, width)


def _merge(group: list[_Projection]) -> None:
    first, build = group[0].nodes[0], Builder()
    y: Any = first.inputs[0]
    batch, length, _ = y.shape
    dtype, heads, width = y.dtype, [each.heads for each in group], group[0].width
    parts = zip(*(each.weights for each in group), strict=True)
    for op_type, arrays in zip(("MatMul", "Add"), parts, strict=False):
        y = build.op(op_type, dtype, y, build.constant(np.concatenate(arrays, -1), dtype))
    y = build.op("Reshape", dtype, y, build.constant([0, 0, sum(heads), width]))
    y.shape = ir.Shape([batch, length, sum(heads), width])
    y = build.op("Transpose", dtype, y, perm=_SWAP)
    split = ir.node("Split", [y, build.constant(heads)], {"axis": 1}, num_outputs=len(group))
    for node in (*build.nodes, split):
        node.metadata_props.update(first.metadata_props)
    old = [node for each in group for node in each.nodes]
    results = [each.nodes[-1].outputs[0] for each in group]
    assert first.graph is not None
    ir.convenience.replace_nodes_and_values(
        first.graph, first, old, [*build.nodes, split], results, split.outputs
    )


class MergeProjectionsPass(ir.passes.InPlacePass):
    """Merges the projections of one tensor into heads of one width, if their weights are stored."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        groups = collections.defaultdict(list)
        for node in model.graph.all_nodes():
            if (node.domain, node.op_type) == ("", "MatMul") and (found := _projection(node)):
                groups[node.graph, node.inputs[0], found.width, len(found.weights)].append(found)
        merged = [group for group in groups.values() if len(group) > 1]
        for group in merged:
            _merge(group)
        return ir.passes.PassResult(model, bool(merged))
