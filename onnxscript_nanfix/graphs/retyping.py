"""Have nodes compute in other floats than they were declared with."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from onnxscript_nanfix.graphs.signatures import signature
from onnxscript_nanfix.graphs.typing import FLOATS, float_dtype, is_control_flow, subgraphs

Choice = Callable[[ir.Node], "ir.DataType | None"]
# These read a float in whatever dtype it comes.
_INDIFFERENT = ("Cast", "Shape", "Size")
_SMALL = 64
# The attribute without which an operator gives float32.
_FLOAT_BY_DEFAULT = {
    **dict.fromkeys(("RandomNormal", "RandomUniform"), "dtype"),
    **dict.fromkeys(
        ("HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"), "output_datatype"
    ),
}


def release(tensor: ir.TensorProtocol) -> None:
    """Give back the memory that reading a tensor from its file has taken."""
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()


def _converted(tensor: ir.TensorProtocol, dtype: ir.DataType, name: str | None = None) -> ir.Tensor:
    with np.errstate(over="ignore"):
        result = ir.Tensor(tensor.numpy().astype(dtype.numpy()), dtype, name=name)
    release(tensor)
    return result


def weight_in(tensor: ir.TensorProtocol, dtype: ir.DataType, name: str) -> ir.LazyTensor:
    """It is converted whenever it is read, and so takes no memory."""
    make = functools.partial(_converted, tensor, dtype)
    return ir.LazyTensor(make, dtype, ir.Shape(tensor.shape.numpy()), name=name)


def takes(node: ir.Node, dtype: ir.DataType, opsets: dict[str, int]) -> tuple[set[int], set[int]]:
    """The positions of the inputs and of the outputs that the specification allows in a dtype."""
    values = (*node.inputs, *node.outputs)
    is_of_tensors = all(isinstance(v.type, ir.TensorType) for v in values if v and v.name)
    if node.op_type == "BitCast" or not is_of_tensors:
        return set(), set()
    if (found := signature(node, opsets)) is None:
        return set(range(len(node.inputs))), set(range(len(node.outputs)))
    free = {variable for variable in found.allowed if found.allows(variable, dtype)}
    # The mean and the deviation of a norm have the dtype of its stash_type.
    free -= {"U"} if node.op_type.endswith("LayerNormalization") else set()
    inputs, outputs = (
        {position for position, variable in enumerate(variables) if variable in free}
        for variables in (found.inputs, found.outputs)
    )
    return inputs, outputs


def put_after(value: ir.Value, op_type: str, dtype: ir.DataType, name: str) -> ir.Value:
    """The result of a new Cast or Identity, which stands right behind the value's own node."""
    attributes = {"to": dtype} if op_type == "Cast" else {}
    node = ir.node(op_type, [value], attributes, name=f"node_{name}")
    (result,), graph = node.outputs, value.graph
    result.name, result.dtype, result.shape = name, dtype, value.shape
    assert graph is not None
    if source := value.producer():
        source.append(node)
    elif len(graph):
        graph[0].prepend(node)
    else:
        graph.append(node)
    return result


class _Retyping:
    def __init__(self, model: ir.Model, choose: Choice, *, rounds: bool) -> None:
        self._model, self._rounds = model, rounds
        graphs = list(model.graphs())
        self._chosen = {node: choose(node) for graph in graphs for node in graph}
        self._declared = {
            value: dtype
            for graph in graphs
            for value in (
                *graph.inputs,
                *graph.initializers.values(),
                *(v for n in graph for v in n.outputs),
            )
            if (dtype := float_dtype(value))
        }
        self._free = {n: takes(n, d, model.opset_imports) for n, d in self._chosen.items() if d}
        self._names = {value.name for value in self._declared}
        self._forms: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def _name(self, value: ir.Value, dtype: ir.DataType) -> str:
        """The model may have been retyped before."""
        name = f"{value.name}_{dtype.short_name()}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _after(self, value: ir.Value, op_type: str, dtype: ir.DataType) -> ir.Value:
        return put_after(value, op_type, dtype, self._name(value, dtype))

    def _form(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """The value in a dtype, made once for all its readers."""
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._forms:
            tensor = None if value.is_graph_input() or value.producer() else value.const_value
            if tensor is not None and (
                dtype.bitwidth < tensor.dtype.bitwidth or tensor.size <= _SMALL
            ):
                name = self._name(value, dtype)
                lazy = weight_in(tensor, dtype, name)
                form = ir.Value(
                    name=name, type=ir.TensorType(dtype), shape=value.shape, const_value=lazy
                )
                self._model.graph.register_initializer(form)
            else:
                form = self._after(value, "Cast", dtype)
            self._forms[value, dtype] = form
        return self._forms[value, dtype]

    def _set_output(self, node: ir.Node, value: ir.Value, dtype: ir.DataType) -> None:
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype", "output_dtype") and attribute.value in FLOATS:
                node.attributes[name] = ir.AttrInt64(name, dtype)
            elif name == "value" and attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(
                    name, _converted(attribute.as_tensor(), dtype)
                )
            elif name in ("value_float", "value_floats"):
                array = np.array(node.attributes.pop(name).value, np.float32)
                node.attributes["value"] = ir.AttrTensor(
                    "value", _converted(ir.tensor(array), dtype)
                )
        if node.op_type == "ConstantOfShape" and "value" not in node.attributes:
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(np.zeros(1, dtype.numpy())))
        if attribute_name := _FLOAT_BY_DEFAULT.get(node.op_type):
            node.attributes[attribute_name] = ir.AttrInt64(attribute_name, dtype)
        # A new type, since copies of a model share theirs.
        value.type, value.const_value = ir.TensorType(dtype), None

    def _round(self, value: ir.Value) -> None:
        """Through the declared dtype. The Identity keeps a runtime from dropping the two casts."""
        readers, declared = list(value.uses()), self._declared[value]
        rounded = self._after(self._after(value, "Cast", declared), "Identity", declared)
        self._declared[rounded], self._forms[value, declared] = declared, rounded
        for reader, position in readers:
            reader.replace_input_with(position, rounded)

    def graph(self, graph: ir.Graph, outputs: ir.DataType | None, *, keeps_outputs: bool) -> None:
        for node in [node for node in graph if node in self._chosen]:
            dtype = self._chosen[node]
            inputs, results = self._free.get(node, ((), ()))
            for position, value in enumerate(node.inputs):
                if value in self._declared and (node.domain or node.op_type not in _INDIFFERENT):
                    wanted = dtype if dtype and position in inputs else self._declared[value]
                    node.replace_input_with(position, self._form(value, wanted))
            for inner in subgraphs(node):
                carried = dtype if results and is_control_flow(node) else None
                for value in (each for each in inner.inputs if carried and each in self._declared):
                    value.type = ir.TensorType(carried or self._declared[value])
                self.graph(inner, carried, keeps_outputs=True)
            for position, value in enumerate(node.outputs):
                if dtype and position in results and self._declared.get(value, dtype) != dtype:
                    self._set_output(node, value, dtype)
                    if self._rounds and value.name:
                        self._round(value)
        for position, value in enumerate(list(graph.outputs)):
            if keeps_outputs and value in self._declared:
                form = graph.outputs[position] = self._form(value, outputs or self._declared[value])
                if form is not value and value.producer() and not value.is_graph_output():
                    # The output keeps its name.
                    form.name, value.name = value.name, f"{value.name}_inner"
                    form.metadata_props.update(value.metadata_props)


def retype(
    model: ir.Model, choose: Choice, *, keeps_outputs: bool = True, rounds: bool = False
) -> None:
    """In place. `choose` gives each node's float, or None to leave it. The inputs keep their types.

    Args:
        keeps_outputs: Whether the outputs are cast back to their declared dtypes.
        rounds: Whether every result is rounded to its declared dtype before anything reads it.
    """
    _Retyping(model, choose, rounds=rounds).graph(model.graph, None, keeps_outputs=keeps_outputs)
    captured = {value for node in model.graph.all_nodes() for value in node.inputs}
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value in captured or value.is_graph_input() or value.is_graph_output()):
                del graph.initializers[name]
    common.NameFixPass()(model)
