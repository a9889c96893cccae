"""Spell out the overflows that happen inside a GPU's float16 kernels, so that a CPU shows them.

Both were measured on ONNX Runtime's CUDA provider.
"""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.graphs.building import Builder
from onnxscript_nanfix.graphs.typing import float_dtype

_HALF, _FLOAT, _BOOL = ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.BOOL
_INT64 = ir.DataType.INT64
# From here on, a number rounds to infinity.
_BEYOND = 65520.0
_WITH_WHERE = 9


def sums_in_its_dtype(mean: ir.Node) -> bool:
    """It does over the leading or the trailing axes. An axis of length 1 doesn't count."""
    x, given = (*mean.inputs, None)[:2]
    tensor = None if given is None else ir.convenience.get_const_tensor(given)
    axes = mean.attributes.get_ints("axes") if tensor is None else tensor.numpy().ravel().tolist()
    if x is None or not (x.shape and axes):
        return True
    reduced = [axis % len(x.shape) for axis in axes]
    kept = [n for n, size in enumerate(x.shape) if isinstance(size, int) and size > 1]
    return not (kept and kept[0] < min(reduced) and max(reduced) < kept[-1])


def _count(build: Builder, x: ir.Value) -> ir.Value:
    return build.cast(build.op("Size", _INT64, x), _FLOAT)


def _mean(build: Builder, node: ir.Node) -> ir.Value:
    """Its sum and its count are each rounded to float16 before the division."""
    x = node.inputs[0]
    assert x is not None
    mean = build.cast(build.op("ReduceMean", _HALF, *node.inputs, **node.attributes), _FLOAT)
    count = build.op("Div", _FLOAT, _count(build, x), _count(build, mean))
    total = build.op("Mul", _FLOAT, mean, count)
    larger = build.op("Max", _FLOAT, build.op("Abs", _FLOAT, total), count)
    fits = build.op("Less", _BOOL, larger, build.constant(_BEYOND, _FLOAT))
    quotient = build.op("Div", _HALF, build.cast(total, _HALF), build.cast(count, _HALF))
    return build.cast(build.op("Where", _FLOAT, fits, mean, build.cast(quotient, _FLOAT)), _HALF)


def _instance_norm(build: Builder, node: ir.Node) -> ir.Value:
    """With a batch above 1, its variance is rounded to float16. An infinite one leaves the bias."""
    x, scale, bias = (each for each in node.inputs if each is not None)
    wide = build.cast(x, _FLOAT)
    deviation = build.op("Sub", _FLOAT, wide, build.op("GlobalAveragePool", _FLOAT, wide))
    variance = build.op("GlobalAveragePool", _FLOAT, build.op("Mul", _FLOAT, deviation, deviation))
    batch = build.op("Gather", _INT64, build.op("Shape", _INT64, x), build.constant(0))
    is_single = build.op("Less", _BOOL, batch, build.constant(2))
    fits = build.op("Less", _BOOL, variance, build.constant(_BEYOND, _FLOAT))
    kept = build.op("Mul", _HALF, x, build.cast(build.op("Or", _BOOL, fits, is_single), _HALF))
    return build.op(node.op_type, _HALF, kept, scale, bias, **node.attributes)


def spell_out(model: ir.Model) -> None:
    """In place, in a model whose values are typed."""
    if model.opset_imports.get("", 0) < _WITH_WHERE:
        return
    for node in list(model.graph.all_nodes()):
        if node.domain or not node.inputs or float_dtype(node.inputs[0]) != _HALF:
            continue
        build = Builder()
        if node.op_type == "ReduceMean" and sums_in_its_dtype(node):
            result = _mean(build, node)
        elif node.op_type == "InstanceNormalization":
            result = _instance_norm(build, node)
        else:
            continue
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], build.nodes, node.outputs, [result]
        )
    common.NameFixPass()(model)
