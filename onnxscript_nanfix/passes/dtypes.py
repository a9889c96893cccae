"""Mend nodes whose dtypes ONNX or the runtime doesn't take, by casts that change no value."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir

from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, HALVES, INT64, variables
from onnxscript_nanfix.graphs.typing import infer_types, is_control_flow, joined
from onnxscript_nanfix.targets import Target

_INT32, _UINT64 = ir.DataType.INT32, ir.DataType.UINT64
# On a wider integer these give the same result, once it has wrapped back. As a boolean, a sum is
# "or" and a product "and".
_WRAPPING = set(
    """Add Sub Mul Neg Sum MatMul Einsum CumSum ReduceSum ReduceProd ScatterElements ScatterND Where
    Pad Trilu Tile Expand Equal NonZero EyeLike BitwiseAnd BitwiseOr BitwiseXor""".split()
)
# These give nothing larger than they get, so a float that holds the operands will do.
_ORDERING = set(
    """Abs Sign Relu Clip Max Min ReduceMax ReduceMin ArgMax ArgMin TopK MaxPool Less Greater
    LessOrEqual GreaterOrEqual Unique NonZero Trilu Pad Where DepthToSpace SpaceToDepth""".split()
)


def _stand_ins(op_type: str, dtype: ir.DataType) -> Iterator[ir.DataType]:
    if dtype.is_floating_point():
        return
    if op_type in _WRAPPING | _ORDERING | {"Div", "Mod", "Pow", "Range"}:
        if dtype.bitwidth < 32:
            yield _INT32
        if dtype != _UINT64 or op_type in _WRAPPING:
            yield INT64
    if op_type in _ORDERING and dtype.bitwidth < 32:
        yield FLOAT
    if op_type in _ORDERING and dtype.bitwidth < 64:
        yield DOUBLE


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": dtype})
    node.outputs[0].dtype, node.outputs[0].shape = dtype, value.shape
    return node


def _compute_in(
    node: ir.Node, dtype: ir.DataType, inputs: Sequence[int], outputs: Sequence[ir.Value]
) -> None:
    for position in inputs:
        if (value := node.inputs[position]) is not None and value.dtype != dtype:
            node.prepend(cast := _cast(value, dtype))
            node.replace_input_with(position, cast.outputs[0])
    for value in outputs:
        if value.dtype not in (None, dtype):
            node.append(cast := _cast(value, value.dtype))
            result, readers = cast.outputs[0], [use for use in value.uses() if use.node is not cast]
            result.name, value.name = value.name, f"{value.name}_as_{dtype.short_name()}"
            value.type = ir.TensorType(dtype)
            result.metadata_props.update(value.metadata_props)
            for reader, position in readers:
                reader.replace_input_with(position, result)
            graph = node.graph
            for position, output in enumerate(graph.outputs if graph is not None else ()):
                if output is value and graph is not None:
                    graph.outputs[position] = result


def _mend(node: ir.Node, schema: onnx.defs.OpSchema, opset: int, target: Target) -> bool:
    formals = variables(schema, node.inputs)
    principal = formals[node.op_type == "Where"]
    positions = [i for i, v in enumerate(node.inputs) if v is not None and formals[i] == principal]
    types = [getattr(node.inputs[position], "type", None) for position in positions]
    if not types or not all(isinstance(each, ir.TensorType) for each in types):
        return False
    results = [formal.type_str for formal in schema.outputs] * len(node.outputs)
    outputs = [
        value for value, name in zip(node.outputs, results, strict=False) if name == principal
    ]
    found = [each.dtype for each in types if each] + [v.dtype for v in outputs if v.dtype]
    dtype = functools.reduce(joined, found)

    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}

    def is_valid(option: ir.DataType) -> bool:
        return f"tensor({option.name.lower()})" in allowed.get(principal, [principal])

    def works(option: ir.DataType) -> bool:
        return is_valid(option) and target.has_kernel(node.op_type, option, opset)

    if dtype in HALVES and not is_valid(dtype) and is_valid(FLOAT):
        dtype = FLOAT
    elif not works(dtype):
        dtype = next(filter(works, _stand_ins(node.op_type, dtype)), dtype)
    if set(found) == {dtype}:
        return False
    for value in outputs:
        value.dtype = value.dtype or functools.reduce(joined, found)
    _compute_in(node, dtype, positions, outputs)
    return True


def _mend_indices(node: ir.Node, schema: onnx.defs.OpSchema) -> bool:
    """Indices, shapes and axes may come in any integer dtype, and ONNX takes int64."""
    formals = zip(node.inputs, variables(schema, node.inputs), strict=False)
    wrong = [
        position
        for position, (value, formal) in enumerate(formals)
        if value is not None and value.dtype is not None and value.dtype.is_integer()
        if (formal == "tensor(int64)" and value.dtype != INT64)
        or (formal == "Tind" and value.dtype not in (_INT32, INT64))
    ]
    _compute_in(node, INT64, wrong, ())
    return bool(wrong)


class MendDtypesPass(ir.passes.InPlacePass):
    """Casts around each node whose dtypes the specification or the target's kernels don't take."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        changed, opset = False, model.opset_imports.get("", 0)
        for node in list(model.graph.all_nodes()):
            is_known = not node.domain and onnx.defs.has(node.op_type, opset)
            if is_known and node.inputs and not is_control_flow(node):
                schema = onnx.defs.get_schema(node.op_type, opset)
                changed |= _mend_indices(node, schema) | _mend(node, schema, opset, self._target)
            infer_types(node, model.opset_imports)
        return ir.passes.PassResult(model, changed)


class MendSplitsPass(ir.passes.InPlacePass):
    """The same for a split into a sequence. It comes after the optimizer, which unpacks most."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        changed, opset = False, model.opset_imports.get("", 0)
        for node in [each for each in model.graph.all_nodes() if each.op_type == "SplitToSequence"]:
            dtype, (pieces,) = getattr(node.inputs[0], "dtype", None), node.outputs
            if dtype is None or dtype.is_floating_point() or pieces.is_graph_output():
                continue
            is_unpacked = all(each.op_type == "SequenceAt" for each in pieces.consumers())
            if is_unpacked and not self._target.has_kernel(node.op_type, dtype, opset):
                _compute_in(node, INT64, [0], ())
                pieces.type = ir.SequenceType(ir.TensorType(INT64))
                for reader in pieces.consumers():
                    reader.outputs[0].type = ir.TensorType(dtype)
                    _compute_in(reader, INT64, (), reader.outputs)
                changed = True
        return ir.passes.PassResult(model, changed)
