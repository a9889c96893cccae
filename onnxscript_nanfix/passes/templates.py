"""Trace the cure of a node into operators of the model's own opset."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.formulas.tracing import (
    NUMBER,
    Tensor,
    bound_dtypes,
    immune,
    known_lengths,
    op,
    whole_numbers_of,
)
from onnxscript_nanfix.guards._declaration import possible
from onnxscript_nanfix.guards._tracer import (
    FAR_BELOW,
    GuardingTracer,
    can_be_far_below,
    is_an_input,
)
from onnxscript_nanfix.passes.ranges import Ranges
from onnxscript_nanfix.targets import Target

# The first with float comparisons, negative axes, and bounds and counts as inputs.
OLDEST_OPSET = 11


class Inexpressible(Exception):
    """The model's opset lacks something that a cure needs."""


class Recorder:
    """Formulas are written in opset 18. This records them in another."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self.nodes: list[ir.Node] = []

    def eval(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not onnx.defs.has(schema.name, self._opset):
            raise Inexpressible(f"its cure needs {schema.name}, which opset {self._opset} lacks")
        own, inputs = onnx.defs.get_schema(schema.name, self._opset), list(args)
        allowed = {each.type_param_str: each.allowed_type_strs for each in own.type_constraints}
        for variable, dtype in bound_dtypes(own, args).items():
            if f"tensor({dtype.name.lower()})" not in allowed.get(variable, [variable]):
                needed = f"{schema.name} in {dtype.numpy()}"
                raise Inexpressible(f"its cure needs {needed}, which opset {self._opset} lacks")
        # An attribute that the older operator lacks is left out while it has its default, 0.
        attributes = {
            k: v for k, v in kwargs.items() if v or (k in own.attributes and v is not None)
        }
        has_old_axes = "axes" in own.attributes and len(inputs) > own.max_input
        if has_old_axes and (axes := inputs.pop()) is not None:
            attributes["axes"] = whole_numbers_of(axes)
        while inputs and inputs[-1] is None:
            inputs.pop()
        outputs = [Tensor() for _ in own.outputs]
        self.nodes.append(ir.node(schema.name, inputs, attributes, outputs=outputs))
        return outputs[0] if len(outputs) == 1 else outputs


@dataclasses.dataclass(frozen=True)
class Operand:
    """All that a cure may know of an input, so that alike nodes share one trace."""

    dtype: ir.DataType | None
    shape: tuple[int | None, ...] | None
    # As text, which tells the two zeros apart.
    number: str | None
    # Such as axes.
    whole_numbers: tuple[int, ...] | None
    can_be_far_below: bool
    is_an_input: bool

    @classmethod
    def of(cls, value: ir.Value, ranges: Ranges | None) -> Operand:
        tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
        number = None
        if tensor is not None and tensor.dtype.is_floating_point() and len(tensor.shape) == 0:
            number = None if isinstance(tensor, ir.ExternalTensor) else str(float(tensor.numpy()))
        shape, whole = known_lengths(value), None if tensor is None else whole_numbers_of(value)
        # Only what a node makes is asked after, so that no weight is read for this.
        is_above = ranges and value.producer() and ranges[value].at_least(FAR_BELOW)
        return cls(
            value.dtype,
            None if shape is None else tuple(shape),
            number,
            None if whole is None else tuple(whole),
            can_be_far_below(value) and not is_above,
            is_an_input(value),
        )

    def tensor(self) -> Tensor:
        x = Tensor(
            type=None if self.dtype is None else ir.TensorType(self.dtype),
            shape=None if self.shape is None else ir.Shape(self.shape),
        )
        if self.whole_numbers is not None:
            x.const_value = ir.tensor(np.array(self.whole_numbers, np.int64))
        x.meta[NUMBER] = self.number and float(self.number)
        x.meta[can_be_far_below.__name__] = self.can_be_far_below
        x.meta[is_an_input.__name__] = self.is_an_input
        return x


@dataclasses.dataclass(frozen=True)
class Template:
    # From the node's inputs to its outputs, less those left out. None if the node can stay.
    graph: ir.Graph | None
    # Why a symptom remains, if one does.
    reason: str | None = None
    # The names of the cures that were applied to the node itself, the outermost first.
    cures: tuple[str, ...] = ()


def _call(op_type: str, inputs: list[Any], attributes: dict[str, Any], opset: int) -> Any:
    """Call an operator of an older opset through its opset 18 form."""
    if "axes" in attributes and op_type != "Resize":
        axes = attributes.pop("axes")
        inputs.append(op.Constant(value=ir.tensor(axes, dtype=ir.DataType.INT64)) if axes else None)
    if op_type in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        # These took all axes from `axis` on as one.
        rows = op.Flatten(inputs[0], axis=attributes.get("axis", 1))
        return op.Reshape(getattr(op, op_type)(rows, axis=1), op.Shape(inputs[0]))
    return getattr(op, op_type)(*inputs, **attributes)


def shown(node: ir.Node, operands: Sequence[Operand | None], symptoms: set[str]) -> set[str]:
    """Those of the symptoms that the node's attributes and operands allow."""
    inputs = [each.tensor() if each else None for each in operands]
    attributes = {name: each.value for name, each in node.attributes.items()}
    return possible(node.op_type, symptoms, inputs, attributes)


def trace(
    node: ir.Node,
    operands: Sequence[Operand | None],
    harmless: set[str],
    absent: set[str],
    *,
    opset: int,
    target: Target,
    exact: bool,
    seen: bool,
) -> Template:
    """`harmless` symptoms are marked on the new nodes. Those that are `absent` here are not."""
    inputs = [each.tensor() if each else None for each in operands]
    attributes = {name: each.value for name, each in node.attributes.items()}
    tracer = GuardingTracer(Recorder(opset), opset=opset, target=target, exact=exact)
    tracer.bfloat16_operators = lambda: [node.op_type]
    # The cure of a sum may be made of others that are as long.
    tracer.seen = [node.op_type, "ReduceSum"] if seen else []
    tracer.absent = {node.op_type: absent}
    try:
        with tracer.active(), immune(node.op_type, " ".join(harmless)):
            results = _call(node.op_type, list(inputs), attributes, opset)
            results = [results] if isinstance(results, ir.Value) else results
            wanted = [new for old, new in zip(node.outputs, results, strict=False) if old.name]
            outputs = [op.Identity(each) if each in inputs else each for each in wanted]
    except Inexpressible as error:
        return Template(None, str(error))
    given = [each for each in inputs if each is not None]
    graph = ir.Graph(given, outputs, nodes=tracer.recorder.nodes, opset_imports={"": opset})
    common.RemoveUnusedNodesPass()(ir.Model(graph, ir_version=onnx.IR_VERSION))
    left = [f"{' or '.join(sorted(found))} in {name}" for name, found in tracer.uncured.items()]
    reason = f"nothing cures the target's symptom {', '.join(left)}" if left else None
    own = tuple(dict.fromkeys(cure for name, cure in tracer.cures if name == node.op_type))
    return Template(graph if tracer.cures else None, reason, own)
