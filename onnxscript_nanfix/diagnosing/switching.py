"""An int8 model in which the quantization of each value can be switched off.

A quantized value becomes a float that counts the same steps. With its switch off, that is neither
rounded nor saturated. A weight is switched by feeding the float original's in its place.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.comparing.sides import quantizes
from onnxscript_nanfix.diagnosing import operators
from onnxscript_nanfix.diagnosing.operators import as_float, constant, literal
from onnxscript_nanfix.graphs.typing import MOVING, flattened
from onnxscript_nanfix.runtimes import Feeds, Loaded
from onnxscript_nanfix.runtimes.strict import Strict

_FLOAT = ir.TensorType(ir.DataType.FLOAT)
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
_INTEGER_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
# These take steps as floats just as well.
_CARRYING = MOVING | {"MaxPool", "Resize", "ArgMax", "Relu", "Clip", "Where"}
# How ONNX Runtime's quantizer goes on, from onnxruntime/quantization/registry.py. The first have
# their operands and results quantized. The others have their result quantized if their operand is.
_LEADING = set(
    """Conv ConvTranspose Gemm MatMul Add Mul LeakyRelu Sigmoid GlobalAveragePool Split Pad Concat
    Softmax Where ArgMax InstanceNormalization LayerNormalization BatchNormalization
    CumSum""".split()
)
_FOLLOWING = set(
    """Reshape Transpose Squeeze Unsqueeze Flatten Resize MaxPool AveragePool Slice Gather
    GatherElements TopK Relu Clip""".split()
)
_SUFFIX = "_quantized"
_WITH_AXIS = 13


@dataclasses.dataclass(eq=False)
class Point:
    """A value or a weight that is quantized."""

    # What turns it on and off.
    on: Feeds
    off: Feeds
    # The node that its cost is put down to.
    node: str
    # It is quantized unless all of these are excluded.
    owners: frozenset[str]
    # It is also quantized with this other one, unless the node between them is excluded.
    follows: Point | None = None


def _is_dequantized(value: ir.Value | None) -> bool:
    source = value and value.producer()
    return bool(source and source.op_type == "DequantizeLinear")


def _readers(quantized: ir.Value) -> Iterator[ir.Node]:
    """The nodes that compute with a quantized value."""
    for node, _ in quantized.uses():
        if node.op_type == "DequantizeLinear":
            yield from (use.node for use in node.outputs[0].uses())
        elif node.op_type in _INTEGER_PRODUCTS:
            yield node
        elif node.op_type in _CARRYING and node.outputs[0].dtype in _BYTES:
            yield from (each for value in node.outputs for each in _readers(value))


def _name(node: ir.Node) -> str:
    """As in the float original."""
    name = str(node.name)
    return name.removesuffix("_quant") if node.op_type in _INTEGER_PRODUCTS else name


def _leads(node: ir.Node) -> bool:
    is_quantized = node.op_type in _LEADING and any(map(_is_dequantized, node.inputs))
    return is_quantized or node.op_type in _INTEGER_PRODUCTS


def _folded_clip(node: ir.Node, original: Mapping[str, ir.Value]) -> tuple[float, float]:
    """In steps. The quantizer deletes a Relu or a Clip whose work the saturation does."""
    scale, zero = (constant(each) for each in [*node.inputs, None][1:3])
    if scale is None or zero is None or zero.item() != np.iinfo(zero.dtype).min:
        return -np.inf, np.inf
    x: Any = node.inputs[0]
    source = original.get(x.name, x).producer()
    if source is None or (x.name in original and source.op_type not in ("Relu", "Clip")):
        return -np.inf, np.inf
    ends = np.iinfo(zero.dtype)
    top = scale.item() * (ends.max - ends.min)
    return ends.min, ends.max if np.isclose(top, [1, 6], 1e-6, 0).any() else np.inf


def unswitched(model: ir.Model) -> list[str]:
    """The operators of a model whose quantization has no switch."""
    known = {*operators.LAYOUTS, *_INTEGER_PRODUCTS}
    kinds = {node.op_type for node in model.graph.all_nodes() if quantizes(node)}
    return sorted(each for each in kinds - known if not each.endswith("uantizeLinear"))


class Switchable:
    """By default `model` runs with every switch off, and with the int8 file's weights."""

    def __init__(self, model: ir.Model, original: ir.Model | None) -> None:
        model = model.clone()
        operators.spell_out(model)
        self.model = flattened(model)
        self.points: list[Point] = []
        self._by_value: dict[ir.Value, Point] = {}
        self._floated: set[ir.Value] = set()
        nodes = list(self.model.graph.all_nodes())
        switches = {node: self._add_point(node) for node in nodes if self._quantizes(node)}
        self._original = ir.convenience.create_value_mapping(original.graph) if original else {}
        self._switch_weights()
        # Before opset 13 these have no axis, and so are computed by hand.
        is_old = self.model.opset_imports.get("", 0) < _WITH_AXIS
        spelt = {node for node in nodes if is_old and node.op_type == "DequantizeLinear"}
        for node in nodes:
            if node in switches:
                self._quantize(node, switches[node])
            elif node in spelt or not self._floated.isdisjoint(node.inputs):
                self._read_steps(node)
        for graph in self.model.graphs():
            for position, value in enumerate(graph.outputs):
                if value in self._floated:
                    graph.outputs[position] = self._as_declared(value)
        common.NameFixPass()(self.model)

    def _quantizes(self, node: ir.Node) -> bool:
        if node.op_type != "QuantizeLinear":
            return node.op_type == "DynamicQuantizeLinear"
        scale, is_weight = constant(node.inputs[1]), constant(node.inputs[0]) is not None
        is_plain = scale is not None and scale.size == 1 and scale.dtype == np.float32
        return is_plain and not is_weight and node.outputs[0].dtype in (*_BYTES, None)

    def _input(self, name: str, default: np.ndarray) -> ir.Value:
        tensor = ir.tensor(default, name=name)
        value = ir.Value(
            name=name,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(default.shape),
            const_value=tensor,
        )
        self.model.graph.inputs.append(value)
        self.model.graph.register_initializer(value)
        self.model.ir_version = max(self.model.ir_version, 4)
        return value

    def _add_point(self, node: ir.Node) -> ir.Value:
        source, readers = node.inputs[0].producer(), list(_readers(node.outputs[0]))  # type: ignore[union-attr]
        is_static = node.op_type == "QuantizeLinear"
        owners = list(filter(_leads, [source, *readers] if source and is_static else readers))
        follows = None
        if source and source.op_type in _FOLLOWING and _is_dequantized(source.inputs[0]):
            follows = self._by_value.get(source.inputs[0].producer().inputs[0])  # type: ignore[union-attr,arg-type]
        if not (owners or follows):
            owners = [each for each in (source, *readers) if each] or [node]
        name = f"switch:{node.outputs[0].name}"
        point = Point(
            {name: np.array(True)},
            {},
            _name(source if follows and source else owners[0]),
            frozenset(map(_name, owners)),
            follows,
        )
        self.points.append(point)
        self._by_value[node.outputs[0]] = point
        return self._input(name, np.array(False))

    def _switch_weights(self) -> None:
        """ONNX Runtime's quantizer calls a weight's parts NAME_quantized and NAME_scale."""
        ours, theirs = ir.convenience.create_value_mapping(self.model.graph), self._original
        for name, value in ours.items():
            stem, steps = name.removesuffix(_SUFFIX), constant(value)
            # It makes a MatMul of a Gemm, with a transposed weight under a new name.
            own = theirs.get(stem) or theirs.get(re.sub(r"_Transposed(_?\d+)?$", "", stem))
            weight, scale = constant(own), constant(ours.get(f"{stem}_scale"))
            zero = constant(ours.get(f"{stem}_zero_point"))
            if stem == name or steps is None or weight is None or scale is None or zero is None:
                continue
            exact = _in_steps(weight, scale, zero, steps)
            readers = list(_users(value))
            if exact is None or not readers:
                continue
            given = self._input(f"switch:{name}", steps.astype(np.float32))
            given.meta["declared"] = value.dtype
            value.replace_all_uses_with(given)
            self._floated.add(given)
            owners = frozenset(map(_name, readers))
            self.points.append(Point({}, {str(given.name): exact}, _name(readers[0]), owners))

    def _hand_on(self, node: ir.Node, tape: ir.tape.Tape, result: ir.Value) -> None:
        """After a node that stays. The readers of its first result get this one instead."""
        old = node.outputs[0]
        for reader, position in list(old.uses()):
            if reader not in tape.nodes:
                reader.replace_input_with(position, result)
        result.type, result.meta["declared"] = _FLOAT, old.dtype
        node.append(tape.nodes)
        self._floated.add(result)

    def _quantize(self, node: ir.Node, switch: ir.Value) -> None:
        tape, x = ir.tape.Tape(), node.inputs[0]
        is_static = node.op_type == "QuantizeLinear"
        if not is_static:
            node.resize_outputs(3)
        scale, zero = [*node.inputs, None][1:3] if is_static else node.outputs[1:]
        steps = tape.op("Div", [x, scale])
        steps = tape.op("Add", [steps, as_float(tape, zero)]) if zero else steps
        low, high = _folded_clip(node, self._original) if is_static else (-np.inf, np.inf)
        for op_type, bound in (("Max", low), ("Min", high)):
            if np.isfinite(bound):
                steps = tape.op(op_type, [steps, literal(tape, np.float32(bound))])
        self._hand_on(
            node, tape, tape.op("Where", [switch, as_float(tape, node.outputs[0]), steps])
        )

    def _as_declared(self, value: ir.Value) -> ir.Value:
        """For what takes only integers. They are rounded and saturated whatever the switch says."""
        tape, dtype = ir.tape.Tape(), value.meta.get("declared") or ir.DataType.INT8
        one, zero = literal(tape, np.float32(1)), literal(tape, np.zeros((), dtype.numpy()))
        result = tape.op("QuantizeLinear", [value, one, zero])
        result.dtype = dtype
        if source := value.producer():
            source.append(tape.nodes)
        else:
            self.model.graph[0].prepend(tape.nodes)
        return result

    def _read_steps(self, node: ir.Node) -> None:
        tape, inputs = ir.tape.Tape(), [*node.inputs, None, None]

        def centred(x: Any, zero: Any, axis: int) -> ir.Value:
            x = as_float(tape, x)
            return (
                tape.op("Sub", [x, as_float(tape, _along(tape, zero, node, axis))]) if zero else x
            )

        if node.op_type == "DequantizeLinear":
            axis = node.attributes.get_int("axis", 1)
            scale = _along(tape, inputs[1], node, axis)
            operators.replace(
                node, tape, tape.op("Mul", [centred(inputs[0], inputs[2], axis), scale])
            )
        elif node.op_type in _INTEGER_PRODUCTS:
            operands = [centred(inputs[n], inputs[n + 2], -1) for n in (0, 1)]
            result = tape.op(_INTEGER_PRODUCTS[node.op_type], operands, dict(node.attributes))
            declared = node.outputs[0].dtype
            operators.replace(node, tape, result)
            result.type, result.meta["declared"] = _FLOAT, declared
            self._floated.add(result)
        elif node.op_type in _CARRYING or node.op_type == "Add":
            self._carry(node, tape)
        else:
            for position, value in enumerate(node.inputs):
                if value is not None and value in self._floated:
                    node.replace_input_with(position, self._as_declared(value))

    def _carry(self, node: ir.Node, tape: ir.tape.Tape) -> None:
        steps = (*_BYTES, ir.DataType.INT32) if node.op_type == "Add" else _BYTES
        for position, value in enumerate(node.inputs):
            if value is not None and value.dtype in steps:
                node.replace_input_with(position, as_float(tape, value))
        node.prepend(tape.nodes)
        for value in node.outputs:
            if value.dtype in steps and node.op_type != "Cast":
                value.meta["declared"], value.type = value.dtype, _FLOAT
                self._floated.add(value)

    def active(self, excluded: Collection[str]) -> list[Point]:
        """The points that the quantizer leaves if these nodes are excluded."""
        found: dict[Point, None] = {}
        for point in self.points:
            is_handed_on = point.follows in found and point.node not in excluded
            if is_handed_on or not point.owners.issubset(excluded):
                found[point] = None
        return list(found)

    @functools.cached_property
    def _loaded(self) -> Loaded:
        return Strict().load(self.model)

    def run(self, feeds: Feeds, active: Collection[Point]) -> list[Any]:
        switches: dict[str, np.ndarray] = {}
        for point in self.points:
            switches |= point.on if point in active else point.off
        return self._loaded({**feeds, **switches})


def _users(weight: ir.Value) -> Iterator[ir.Node]:
    """The nodes that compute with a weight, past its dequantization."""
    for node, _ in weight.uses():
        yield from _users(node.outputs[0]) if node.op_type == "DequantizeLinear" else [node]


def _along(tape: ir.tape.Tape, value: Any, node: ir.Node, axis: int) -> ir.Value:
    """A scale or a zero point, shaped to go along an axis of the node's quantized operand."""
    array, shape = constant(value), node.inputs[node.op_type != "DequantizeLinear"].shape  # type: ignore[union-attr]
    if array is None or shape is None:
        return value
    axis = 0 if node.op_type == "ConvInteger" else axis
    sizes = (
        [-1 if n == axis % len(shape) else 1 for n in range(len(shape))] if array.size > 1 else []
    )
    return literal(tape, array.reshape(sizes))


def _in_steps(
    weight: np.ndarray, scale: np.ndarray, zero: np.ndarray, steps: np.ndarray
) -> np.ndarray | None:
    """The float weight on the grid of its quantized form, if it rounds to that."""
    found = []
    for form in (each for each in (weight, weight.T) if each.shape == steps.shape):
        for axis in range(max(form.ndim, 1)):
            shape = [-1 if n == axis else 1 for n in range(form.ndim)]
            if scale.size in (1, *form.shape[axis : axis + 1]):
                found.append(
                    np.asarray(form / scale.reshape(shape) + zero.reshape(shape), np.float32)
                )
    # Beside an outlier most steps are 0, and so fit a square weight either way round.
    exact = min(found, key=lambda each: np.abs(each - steps).sum(), default=None)
    return exact if exact is not None and np.median(np.abs(exact - steps)) <= 0.5 else None
