"""Keep shapes within the reach of the symbolic inference in ONNX Runtime's `quant_pre_process`.

It ignores declared shapes, and works out each node alone.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxscript_nanfix.graphs.building import Builder
from onnxscript_nanfix.graphs.typing import infer_types

INT64 = ir.DataType.INT64
# It reads the axes of a sum, a mean and a product, and loses even the rank behind these.
_REDUCTIONS = {f"Reduce{each}" for each in ("Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")}


def _infer_rank(value: ir.Value | None, opsets: Mapping[str, int], depth: int = 8) -> None:
    """The values inside a guard have no shapes."""
    if value is not None and value.shape is None and depth and (node := value.producer()):
        for each in node.inputs:
            _infer_rank(each, opsets, depth - 1)
        infer_types(node, opsets)


def _kept_axes(node: ir.Node) -> list[int] | None:
    """For each axis of a reduction's result, the operand's, or -1 for a new one of length 1."""
    x, axes, *_ = (*node.inputs, None)
    given = ir.convenience.get_const_tensor(axes) if axes else None
    if x is None or not x.shape or given is None or not given.size:
        return None
    reduced = set(given.numpy() % len(x.shape))
    found = [-1 if axis in reduced else axis for axis in range(len(x.shape))]
    return found if node.attributes.get_int("keepdims", 1) else [a for a in found if a >= 0]


def _restate_shape(node: ir.Node, axes: list[int]) -> None:
    """A Reshape that it can't follow gives it a rank again, and a second one the sizes."""
    build, x, result = Builder(), node.inputs[0], node.outputs[0]
    assert x is not None and x.shape is not None and node.graph is not None
    readers = result.uses()
    sizes = [1 if axis < 0 else x.shape[axis] for axis in axes]
    if all(isinstance(each, int) for each in sizes):
        shape = build.constant(sizes)
    else:
        own = build.op("Concat", INT64, build.op("Shape", INT64, x), build.constant([1]), axis=0)
        shape = build.op("Gather", INT64, own, build.constant(axes))
    flat = build.op("Reshape", result.dtype, result, build.op("Sign", INT64, build.constant([-1])))
    restated = build.op("Reshape", result.dtype, flat, shape, allowzero=1)
    restated.shape = result.shape
    for number, new in enumerate(build.nodes):
        # By its name, a comparison knows that a value lies inside a guard.
        new.outputs[0].name = f"{result.name}_restated{number}"
        new.metadata_props.update(node.metadata_props)
    node.graph.insert_after(node, build.nodes)
    for reader, position in readers:
        reader.replace_input_with(position, restated)


class RestateShapesPass(ir.passes.InPlacePass):
    """For the reductions of guards, which the stock export doesn't have. The runtime merges it."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = [each for each in model.graph.all_nodes() if each.op_type in _REDUCTIONS]
        for node in nodes:
            _infer_rank(node.inputs[0], model.opset_imports)
        found = {
            n: axes for n in nodes if n.outputs[0].uses() and (axes := _kept_axes(n)) is not None
        }
        for node, axes in found.items():
            _restate_shape(node, axes)
        return ir.passes.PassResult(model, bool(found))
