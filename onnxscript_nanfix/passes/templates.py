"""Trace a formula into nodes of a given opset: the door through which `repair` reaches it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnxscript import evaluator

from onnxscript_nanfix.formulas.tracing import Tracer, op
from onnxscript_nanfix.targets import Target


def _operator(op_type: str, *, reflected: bool = False) -> Any:
    return lambda a, b: getattr(op, op_type)(*((b, a) if reflected else (a, b)))


class _Value(ir.Value):
    """A value with the operators that torch's tracer gives its own."""

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __lt__, __gt__ = _operator("Div"), _operator("Less"), _operator("Greater")

    def __neg__(self) -> Any:
        return op.Neg(self)


class _Recorder:
    """Formulas are written in opset 18. This records them in the model's own."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self.nodes: list[ir.Node] = []

    def eval(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        own = onnx.defs.get_schema(schema.name, self._opset)
        inputs = list(args)
        # An attribute that the older operator lacks is left out while it has its default, 0.
        attributes = {
            k: v for k, v in kwargs.items() if v or (k in own.attributes and v is not None)
        }
        if "axes" in own.attributes and len(inputs) > 1 and (axes := inputs.pop()) is not None:
            attributes["axes"] = axes.producer().attributes["value"].as_tensor().numpy().tolist()
        while inputs and inputs[-1] is None:
            inputs.pop()
        outputs = [_Value() for _ in own.outputs]
        self.nodes.append(ir.node(schema.name, inputs, attributes, outputs=outputs))
        return outputs[0] if len(outputs) == 1 else outputs


@dataclasses.dataclass(frozen=True)
class Template:
    """Nodes that read "in0", "in1", ... and write "out0", "out1", ..."""

    nodes: list[onnx.NodeProto]
    # Whether the formula came to nothing but the node itself.
    is_unchanged: bool


def _call(op_type: str, inputs: list[Any], attributes: dict[str, Any], opset: int) -> Any:
    """Call an operator of an older opset through its opset 18 form."""
    if "axes" in attributes:
        axes = attributes.pop("axes")
        inputs.append(op.Constant(value=ir.tensor(axes, dtype=ir.DataType.INT64)) if axes else None)
    if op_type in ("Softmax", "LogSoftmax") and opset < 13:
        # These took all axes from `axis` on as one.
        rows = op.Flatten(inputs[0], axis=attributes.get("axis", 1))
        return op.Reshape(getattr(op, op_type)(rows, axis=1), op.Shape(inputs[0]))
    return getattr(op, op_type)(*inputs, **attributes)


def operand_count(node: onnx.NodeProto) -> int:
    """How many of a node's inputs have its dtype. The others are axes."""
    return 1 if node.op_type.startswith("Reduce") else len(node.input)


def trace(node: onnx.NodeProto, dtype: ir.DataType, opset: int, target: Target) -> Template:
    """The nodes that stand in for one whose operands have the given dtype."""
    inputs: list[Any] = []
    for position, name in enumerate(node.input):
        kind = ir.TensorType(dtype if position < operand_count(node) else ir.DataType.INT64)
        inputs.append(_Value(name=f"in{position}", type=kind) if name else None)
    attributes = {each.name: ir.serde.deserialize_attribute(each).value for each in node.attribute}

    recorder = _Recorder(opset)
    tracer: Any = Tracer(recorder, opset=opset, target=target, exact=False)
    with evaluator.default_as(tracer):
        results = _call(node.op_type, list(inputs), attributes, opset)
        results = [results] if isinstance(results, ir.Value) else results
        for position, (name, result) in enumerate(zip(node.output, results, strict=False)):
            if name:
                (op.Identity(result) if result.name else result).name = f"out{position}"

    nodes = _needed(recorder.nodes)
    is_unchanged = len(nodes) == 1 and nodes[0].op_type == node.op_type
    return Template([ir.serde.serialize_node(each) for each in nodes], is_unchanged)


def _needed(nodes: list[ir.Node]) -> list[ir.Node]:
    """Those that the named values depend on, with a name for each value that is read."""
    needed = []
    for number, node in reversed(list(enumerate(nodes))):
        if any(value.name for value in node.outputs):
            needed.append(node)
            for position, value in enumerate(node.inputs):
                if value is not None and not value.name:
                    value.name = f"{number}_{position}"
            # Only the outputs after the last one that is read can be left out.
            last = max(i for i, value in enumerate(node.outputs) if value.name)
            for position, value in enumerate(node.outputs):
                value.name = value.name or ("" if position > last else f"{number}_unread{position}")
    return needed[::-1]
