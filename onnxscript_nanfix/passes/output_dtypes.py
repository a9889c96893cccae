"""Cast a model's outputs to the dtypes that they should have."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir


def cast_outputs(graph: ir.Graph, dtypes: Mapping[int, ir.DataType]) -> None:
    for position, dtype in dtypes.items():
        value = graph.outputs[position]
        if dtype != value.dtype:
            node = ir.node("Cast", [value], {"to": dtype})
            result = node.outputs[0]
            result.name, value.name = value.name, f"{value.name}_wide"
            result.dtype, result.shape = dtype, value.shape
            result.metadata_props.update(value.metadata_props)
            graph.append(node)
            graph.outputs[position] = result
