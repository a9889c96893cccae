"""Estimate the time of a graph on ONNX Runtime's CUDA provider, from its shapes alone.

The costs were fitted to 76 ratios of times on an H100. Half of the estimates were within 5%, and
nine in ten within 20%. They know none of the runtime's own fusions, underrate BatchNormalization,
and say nothing of a form that wasn't timed.
"""

import collections
import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

# In milliseconds. Bytes, elements and operations are counted in billions.
COSTS = {
    "host nodes": 0.00255,
    "launches": 0.00528,
    "bytes": 0.282,
    "elements": 0.262,
    "16-bit products": 0.000971,
    "32-bit products": 0.00274,
    "16-bit convolutions": 0.00643,
    "32-bit convolutions": 0.00905,
    "flash attention": 0.00297,
    "fused attention": 0.0107,
    "unfused attention": 0.0963,
    "quick reductions": 4.7,
    "slow reductions": 6.54,
    "slow launches": 0.0168,
}
_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_PICKING = ("Gather", "GatherElements", "GatherND", "Slice")
# A value up to this size is computed, since it may be a shape.
_SMALL = 64


class UnknownShape(Exception):
    """It follows from values, as behind the router of a mixture of experts."""


class _Run:
    """The shapes of a model's values for one set of input shapes, and the small values."""

    def __init__(self, model, shapes):
        self._opsets = [onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()]
        self._opset, self._types, self._arrays = model.opset_imports[""], {}, {}
        self._varying = set(model.graph.inputs)
        for value in model.graph.inputs:
            self._declare(value, value.dtype, shapes[value.name])
        for graph in model.graphs():
            for value in graph.initializers.values():
                tensor = value.const_value
                self._declare(value, tensor.dtype, tensor.shape.numpy())
                if tensor.size <= _SMALL and value not in self._varying:
                    self._arrays[value] = tensor.numpy()

    def _declare(self, value, dtype, shape):
        self._types[value] = onnx.helper.make_tensor_type_proto(dtype, shape)

    def _keep(self, value, array):
        self._arrays[value] = array
        self._declare(value, ir.DataType.from_numpy(array.dtype), array.shape)

    def shape(self, value):
        return [dim.dim_value for dim in self._types[value].tensor_type.shape.dim]

    def item_size(self, value):
        return ir.DataType(self._types[value].tensor_type.elem_type).itemsize

    def _infer(self, node, inputs, outputs):
        proto, schema = ir.to_proto(node), onnx.defs.get_schema(node.op_type, self._opset)
        known = {x.name: self._arrays[x] for x in inputs if x in self._arrays}
        tensors = {name: onnx.numpy_helper.from_array(x) for name, x in known.items()}
        given = {x.name: self._types[x] for x in inputs}
        found = onnx.shape_inference.infer_node_outputs(
            schema, proto, given, tensors, opset_imports=self._opsets
        )
        self._types |= {y: found[y.name] for y in outputs}
        dims = (dim for y in outputs for dim in self._types[y].tensor_type.shape.dim)
        if not all(dim.HasField("dim_value") for dim in dims):
            raise UnknownShape(node.op_type)
        is_small = all(math.prod(self.shape(y)) <= _SMALL for y in outputs)
        if node.op_type == "Shape":
            start, end = (node.attributes.get_int(name) for name in ("start", "end"))
            self._keep(outputs[0], np.array(self.shape(inputs[0])[start:end], np.int64))
        elif is_small and len(known) == len(given):
            results = ReferenceEvaluator(proto, opsets={"": self._opset}).run(None, known)
            for value, array in zip(outputs, results, strict=False):
                self._keep(value, np.asarray(array))

    def nodes(self, graph):
        """Those that run in each call, with their inputs, outputs and whether on the host."""
        for node in graph:
            inputs, outputs = (
                [x for x in xs if x and x.name] for xs in (node.inputs, node.outputs)
            )
            if node.op_type == "If":
                yield from self._branch(node)
                continue
            self._infer(node, inputs, outputs)
            if not self._varying.isdisjoint(inputs):
                self._varying.update(outputs)
                yield node, inputs, outputs, outputs[0] in self._arrays or node.op_type in _VIEWS

    def _branch(self, node):
        """A condition on values is taken to hold."""
        holds = self._arrays.get(node.inputs[0], np.array(True)).item()
        branch = node.attributes["then_branch" if holds else "else_branch"].as_graph()
        yield from self.nodes(branch)
        for inner, outer in zip(branch.outputs, node.outputs, strict=True):
            self._types[outer] = self._types[inner]
            self._varying.add(outer)
            if inner in self._arrays:
                self._arrays[outer] = self._arrays[inner]


def _attention_route(is_narrow, is_masked, keys):
    if is_masked:
        # A mask over 197 keys was slow. The provider's source asks for a multiple of 4.
        return "unfused" if keys % 4 else "fused"
    return "flash" if is_narrow else "fused"


def _work(run, node, inputs, outputs):
    first, result = run.shape(inputs[0]), run.shape(outputs[0])
    written, is_narrow = math.prod(result), run.item_size(inputs[0]) == 2
    moved = (outputs if node.op_type in _PICKING else inputs) + outputs
    large = {"bytes": sum(math.prod(run.shape(x)) * run.item_size(x) for x in moved)}
    bits, counted = "16-bit" if is_narrow else "32-bit", {"launches": 1}
    if node.op_type in ("MatMul", "Gemm"):
        large[f"{bits} products"] = 2 * written * first[-1]
    elif node.op_type == "Conv":
        large[f"{bits} convolutions"] = 2 * written * math.prod(run.shape(inputs[1])[1:])
    elif node.op_type == "Attention":
        keys = run.shape(inputs[1])[-2]
        route = _attention_route(is_narrow, len(inputs) > 3, keys)
        large[f"{route} attention"] = 4 * written * keys
    elif node.op_type in ("ReduceSum", "ReduceMean") and result[-1:] != first[-1:]:
        large["quick reductions"] = math.prod(first)
    elif node.op_type.startswith(("Reduce", "Arg")):
        large["slow reductions"], counted["slow launches"] = math.prod(first), 1
    else:
        large["elements"] = written
    return counted | {kind: amount / 1e9 for kind, amount in large.items()}


def milliseconds(model, shapes):
    """By operator, for an `ir.Model` and the shapes of its inputs by name."""
    run, found = _Run(model, shapes), collections.Counter()
    with np.errstate(all="ignore"):
        for node, inputs, outputs, is_hosted in run.nodes(model.graph):
            if is_hosted:
                found["host nodes"] += COSTS["host nodes"]
            else:
                work = _work(run, node, inputs, outputs)
                found[node.op_type] += sum(COSTS[kind] * amount for kind, amount in work.items())
    return found
