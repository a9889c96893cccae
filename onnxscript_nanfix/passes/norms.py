"""Tell a hand-written layer or RMS norm from what only has its outline."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxscript_nanfix.graphs.typing import FLOATS
from onnxscript_nanfix.passes.operands import given_axes, made_by, only_reader, small_constant
from onnxscript_nanfix.passes.stock_rules import constant

_WIDENING = ir.DataType.FLOAT16, ir.DataType.FLOAT


def _source(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes a value, casts aside, if it has one of these operators."""
    node = None if value is None else value.producer()
    if node is not None and node.op_type == "Cast":
        return _source(node.inputs[0], *op_types)
    return node if node is not None and node.op_type in op_types else None


def _readers(value: ir.Value, op_type: str) -> Iterator[tuple[ir.Node, ir.Value | None]]:
    """Those with this operator, casts aside, each with its other operand."""
    for reader, position in value.uses():
        if reader.op_type == "Cast":
            yield from _readers(reader.outputs[0], op_type)
        elif reader.op_type == op_type:
            yield reader, reader.inputs[1 - position]


def _normalized_shape(mean: ir.Node) -> list[object] | None:
    """The lengths that a mean is over, if they are the last ones and it keeps their axes."""
    shape = mean.inputs[0].shape if mean.inputs[0] else None
    axes, keeps_axes = given_axes(mean), mean.attributes.get_int("keepdims", 1) != 0
    if not (shape and axes and keeps_axes):
        return None
    first = len(shape) - len(axes)
    is_trailing = sorted(axis % len(shape) for axis in axes) == list(range(first, len(shape)))
    return list(shape[first:]) if is_trailing else None


def _is_single(value: ir.Value | None) -> bool:
    """Whether it is one number, and no float64: a fused kernel has only float32's digits."""
    number = constant(value)
    return number is not None and not number.ndim and number.dtype != np.float64


class _Outline(NamedTuple):
    """Of x / sqrt(mean(x ** p) + epsilon)."""

    power: ir.Node
    mean: ir.Node
    total: ir.Node
    epsilon: ir.Value | None
    quotients: list[ir.Node]


def _outline(root: ir.Node) -> _Outline | None:
    total = _source(root.inputs[0], "Add")
    sides = [total.inputs, total.inputs[::-1]] if total else []
    mean, epsilon = next(
        ((node, other) for own, other in sides if (node := _source(own, "ReduceMean"))),
        (None, None),
    )
    power = mean and _source(mean.inputs[0], "Pow", "Mul")
    quotients = [reader for reader, _ in _readers(root.outputs[0], "Div")]
    if not (total and mean and power and quotients):
        return None
    return _Outline(power, mean, total, epsilon, quotients)


def _origin(value: ir.Value | None) -> tuple[int, ...]:
    """What is the same for two values that differ only in casts, or repeat one subtraction."""
    node = None if value is None else value.producer()
    if node is not None and node.op_type == "Cast":
        return _origin(node.inputs[0])
    # By identity, since torch's values trace a comparison.
    return tuple(map(id, node.inputs if node is not None and node.op_type == "Sub" else [value]))


def _fused_scale(root: ir.Node) -> ir.Value | None:
    """The weights of the norm that a Sqrt sits in, if ONNX Runtime makes one node of that."""
    if root.op_type != "Sqrt" or (found := _outline(root)) is None:
        return None
    power, mean, total, epsilon, (quotient, *_) = found
    inner = (node.outputs[0] for node in (power, mean, total, root, quotient))
    if any(len(value.uses()) != 1 or value.is_graph_output() for value in inner):
        return None
    exponent = constant(power.inputs[1]) if power.op_type == "Pow" else None
    if exponent is None or exponent.tolist() != 2:
        return None
    scale = next((other for _, other in _readers(quotient.outputs[0], "Mul")), None)
    if scale is None or (scale.producer() and not _source(scale, "Constant")):
        return None
    if _origin(quotient.inputs[0]) != _origin(power.inputs[0]):
        return None
    if all(isinstance(size, int) for size in _normalized_shape(mean) or [None]):
        return None if is_false_norm(root) else scale
    # A file may leave its shapes open.
    is_plain = given_axes(mean) == [-1] and mean.attributes.get_int("keepdims", 1) != 0
    is_vector = scale.shape is not None and len(scale.shape) == 1
    return scale if is_plain and is_vector and _is_single(epsilon) else None


def is_fused(root: ir.Node) -> bool:
    """From ONNX Runtime 1.20 on."""
    return _fused_scale(root) is not None


def _scale_after(mean: ir.Node) -> ir.Value | None:
    """The weights of the fused norm which a mean is part of."""
    node = mean
    for op_type in ("Sub", "Pow", "ReduceMean", "Add", "Sqrt"):
        # The mean of the squares starts halfway.
        readers = node.outputs[0].consumers()
        node = next((each for each in readers if each.op_type == op_type), node)
    return _fused_scale(node)


def is_mean_fused(mean: ir.Node) -> bool:
    return _scale_after(mean) is not None


def width_after(mean: ir.Node) -> int | None:
    """That of the fused norm which a mean is part of, as its weights tell it."""
    scale = _scale_after(mean)
    size = scale.shape[-1] if scale and scale.shape else None
    return size if isinstance(size, int) and size > 1 else None


def is_false_norm(root: ir.Node) -> bool:
    """Whether a Sqrt sits in the outline of a norm, but a fused node would compute otherwise."""
    if (found := _outline(root)) is None:
        return False
    power, mean, _, epsilon, quotients = found
    shape, base = _normalized_shape(mean), power.inputs[0]
    exponent = constant(power.inputs[1])
    is_square = power.inputs[1] is base or (exponent is not None and exponent.tolist() == 2)
    if shape is None or not is_square or not _is_single(epsilon):
        return True
    centring = _source(base, "Sub")
    centre = centring and _source(centring.inputs[1], "ReduceMean")
    if centre and _normalized_shape(centre) != shape:
        return True
    scalings = [pair for each in quotients for pair in _readers(each.outputs[0], "Mul")]
    shifts = [pair for each, _ in scalings for pair in _readers(each.outputs[0], "Add") if centre]
    operands = [operand for _, operand in (*scalings, *shifts)]
    return any(each is None or each.shape is None or list(each.shape) != shape for each in operands)


def _reaches_only_products(value: ir.Value) -> bool:
    """As their rows, in which one NaN is as good as all."""
    for reader, position in value.uses():
        is_product = reader.op_type == "MatMul" and position == 0
        passes_on = reader.op_type in ("Cast", "Mul") and reader.outputs[0].dtype in FLOATS
        if not (is_product or (passes_on and _reaches_only_products(reader.outputs[0]))):
            return False
    return not value.is_graph_output()


def meets_infinity_only_beside_nan(root: ir.Node) -> bool:
    """Whether a Sqrt sits in an RMS norm of float16, whose result goes into products.

    Squares of float16 don't overflow float32. So the mean is infinite only if the row has an
    infinity, which the norm makes NaN, whatever the root is.
    """
    total = _source(root.inputs[0], "Add") if root.op_type == "Sqrt" else None
    mean = total and made_by(total.inputs[0], "ReduceMean")
    power = mean and made_by(mean.inputs[0], "Pow")
    inverse = only_reader(root.outputs[0], "Reciprocal")
    if not (total and mean and power and inverse and len(_normalized_shape(mean) or ()) == 1):
        return False
    x, cast = power.inputs[0], made_by(power.inputs[0], "Cast")
    is_narrow = cast and x and (getattr(cast.inputs[0], "dtype", None), x.dtype) == _WIDENING
    epsilon = small_constant(total.inputs[1])
    if not (is_narrow and small_constant(power.inputs[1]) == [2] and epsilon and epsilon[0] < 1):
        return False
    products = [reader for reader, other in _readers(inverse.outputs[0], "Mul") if other is x]
    is_alone = len(inverse.outputs[0].uses()) == len(products) == 1
    return is_alone and _reaches_only_products(products[0].outputs[0])
