"""Check a finished model with ONNX's checker and strict inference, without copying its weights."""

from __future__ import annotations

import collections
import re

import onnx
import onnx_ir as ir

from onnxscript_nanfix.files import protos
from onnxscript_nanfix.graphs.weights import has_data
from onnxscript_nanfix.targets import kernels

_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_SMALL = 64
_RUNTIMES_OWN = "pkg.onnxscript_nanfix.runtime"


class Invalid(Exception):
    def __init__(self, message: str, node: ir.Node | None) -> None:
        super().__init__(message)
        self.node = node


def _probe(model: ir.Model) -> onnx.ModelProto:
    """The model with its weights as inputs."""
    graph, inputs = model.graph, list(model.graph.inputs)
    everything = list(graph.initializers.values())
    large = [v for v in everything if not has_data(v.const_value) or v.const_value.size > _SMALL]  # type: ignore[union-attr]
    try:
        for value in large:
            if value.const_value is not None:
                value.dtype, value.shape = (
                    value.const_value.dtype,
                    ir.Shape(value.const_value.shape.numpy()),
                )
            del graph.initializers[str(value.name)]
        graph.inputs.extend(value for value in large if value not in inputs)
        return ir.to_proto(model)
    finally:
        # One by one, since deleting a slice leaves the values marked as inputs.
        while len(graph.inputs) > len(inputs):
            graph.inputs.pop()
        graph.initializers.clear()
        for value in everything:
            graph.initializers.add(value)


def _checkable(probe: onnx.ModelProto) -> onnx.ModelProto:
    """Without two things that runtimes take, and at which the checker would stop looking.

    Those are an unknown rank, and the runtime's own operators in the standard domain.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(probe)
    for value in (*copy.graph.input, *copy.graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()
    copy.opset_import.add(domain=_RUNTIMES_OWN, version=1)
    for body in protos.bodies([copy.graph, *copy.functions]):
        for node in body.node:
            if not node.domain and node.op_type in kernels.OWN_OPERATORS:
                node.domain = _RUNTIMES_OWN
    return copy


def _malformed(probe: onnx.ModelProto) -> str | None:
    try:
        onnx.checker.check_model(_checkable(probe))
    except onnx.checker.ValidationError as error:
        return str(error)
    return None


def _mistyped(probe: onnx.ModelProto) -> str | None:
    try:
        onnx.shape_inference.infer_shapes(probe, check_type=True, strict_mode=True)
    except _ERRORS as error:
        return str(error)
    return None


def _problem(model: ir.Model) -> str | None:
    probe = _probe(model)
    return _malformed(probe) or _mistyped(probe)


def new_problem(before: onnx.ModelProto, after: onnx.ModelProto) -> str | None:
    """One that a change has caused. Many files that run have others from the start."""
    for probe in (before, after):
        probe.graph.name = probe.graph.name or "graph"
    for test in (_malformed, _mistyped):
        if (problem := test(after)) and not test(before):
            return " ".join(problem.split())
    return None


def _named_node(model: ir.Model, message: str) -> ir.Node | None:
    names = re.findall(r"(?:node name: |Name: |Node\s?\(|Node:)([^\s),]+)", message)
    nodes = {node.name: node for node in model.graph.all_nodes()}
    return next((nodes[name] for name in names if name in nodes), None)


def validate(model: ir.Model) -> Invalid | None:
    """Raise `Invalid` for a model that can't load. Returns the conflict of one that can.

    Where ONNX infers another shape than torch declared, runtimes go on, so the declarations go.
    """
    if (first := _problem(model)) is None:
        return None
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        is_kept = value.is_graph_output() and value.shape is not None
        value.shape = ir.Shape([None] * len(value.shape or ())) if is_kept else None
    if _problem(model) is not None:
        for value in (each for each in model.graph.outputs if each.producer()):
            value.shape = None
        if (last := _problem(model)) is not None:
            raise Invalid(last, _named_node(model, last))
    return Invalid(first, _named_node(model, first))


def without_a_kernel(model: ir.Model) -> dict[ir.DataType, list[str]]:
    """By dtype, the operators that ONNX Runtime's CPU provider can't run."""
    found, opset = collections.defaultdict(set), model.opset_imports.get("", 0)
    for node in model.graph.all_nodes():
        operand = node.inputs[node.op_type == "Where"] if node.inputs and not node.domain else None
        kind = None if operand is None else operand.type
        if isinstance(kind, ir.TensorType) and not kernels.exists(node.op_type, kind.dtype, opset):
            found[kind.dtype].add(node.op_type)
    return {dtype: sorted(op_types) for dtype, op_types in found.items()}
