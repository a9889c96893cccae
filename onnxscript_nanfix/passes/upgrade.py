"""Bring an old model to the opset in which the cures can be written."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx import helper, numpy_helper

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.files import protos


def _constant(name: str, array: np.ndarray) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


class _Mending:
    """Of what the converter gets wrong."""

    def __init__(self, original: onnx.ModelProto, converted: onnx.ModelProto, folder: str) -> None:
        with contextlib.suppress(onnx.shape_inference.InferenceError):
            original = onnx.shape_inference.infer_shapes(original)
        self._folder = folder
        self._dtypes: dict[str, int] = {}
        self._constants: dict[str, onnx.TensorProto] = {}
        graphs: list[Any] = list(protos.bodies([original.graph]))
        for graph in graphs:
            described = (*graph.input, *graph.value_info, *graph.output)
            self._dtypes |= {each.name: each.type.tensor_type.elem_type for each in described}
        self._had_resize = {n.output[0] for g in graphs for n in g.node if n.op_type == "Resize"}
        for graph in protos.bodies([converted.graph]):
            inputs = {each.name for each in graph.input}
            self._constants |= {x.name: x for x in graph.initializer if x.name not in inputs}
            constants = (node for node in graph.node if node.op_type == "Constant")
            self._constants |= {node.output[0]: node.attribute[0].t for node in constants}

    def _array(self, name: str) -> np.ndarray | None:
        tensor = self._constants.get(name)
        if tensor is None or (tensor.data_location == tensor.EXTERNAL and not self._folder):
            return None
        return ir.serde.deserialize_tensor(tensor, self._folder).numpy()

    def _resized(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The first Resize took the next pixel along an axis that shrinks, and else the last."""
        (x, region, scales), (y,) = node.input[:3], node.output
        mode = next((each.s for each in node.attribute if each.name == "mode"), b"nearest")

        def resize(inputs: list[str], output: str, rounding: str) -> onnx.NodeProto:
            how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
            name = node.name if output == y else output
            return helper.make_node("Resize", inputs, [output], name, mode=mode, **how)

        known = self._array(scales)
        if (
            mode != b"nearest"
            or y not in self._had_resize
            or (known is not None and known.min() >= 1)
        ):
            return [resize([x, region, scales], y, "floor")]
        if known is not None and known.max() <= 1:
            return [resize([x, region, scales], y, "ceil")]
        one, down, up, shrunk = (f"{y}__{each}" for each in ("one", "down", "up", "shrunk"))
        return [
            _constant(one, np.ones((), np.float32)),
            helper.make_node("Min", [scales, one], [down]),
            helper.make_node("Max", [scales, one], [up]),
            resize([x, region, down], shrunk, "ceil"),
            resize([shrunk, region, up], y, "floor"),
        ]

    def _typed(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The bounds of Clip and the value of Pad come as float32, whatever the operand is."""
        dtype, added = self._dtypes.get(node.input[0]) or self._dtypes.get(node.output[0]), []
        for position in range(1 + (node.op_type == "Pad"), len(node.input)):
            number = self._array(node.input[position])
            if number is not None and dtype and dtype != onnx.TensorProto.FLOAT:
                node.input[position] = f"{node.output[0]}__operand{position}"
                with np.errstate(over="ignore"):
                    number = number.astype(helper.tensor_dtype_to_np_dtype(dtype))
                added.append(_constant(node.input[position], number))
        return [*added, node]

    def graph(self, graph: protos.Body) -> None:
        holder = onnx.GraphProto()
        for node in graph.node:
            for inner in protos.subgraphs(node):
                self.graph(inner)
            if node.op_type == "Resize" and not node.domain:
                holder.node.extend(self._resized(node))
            elif node.op_type in ("Clip", "Pad") and not node.domain:
                holder.node.extend(self._typed(node))
            else:
                holder.node.append(node)
        del graph.node[:]
        graph.node.extend(holder.node)


def upgrade(model: onnx.ModelProto, opset: int, folder: str) -> None:
    """Convert the nodes with ONNX's version converter. The rest of the model stays as it is."""
    probe = protos.without_weights(model)
    try:
        converted = onnx.version_converter.convert_version(probe, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ValueError(
            f"The model needs opset {opset} for its repair, and ONNX's version converter fails "
            f"on it: {first_line(error)}"
        ) from error
    _Mending(probe, converted, folder).graph(converted.graph)

    # As nodes, since before IR version 4 an initializer would have to be an input.
    known = {each.name for each in probe.graph.initializer}
    added = [each for each in converted.graph.initializer if each.name not in known]
    constants = [onnx.helper.make_node("Constant", [], [each.name], value=each) for each in added]
    del model.graph.node[:]
    model.graph.node.extend([*constants, *converted.graph.node])
    for each in model.opset_import:
        each.version = opset if each.domain in ("", "ai.onnx") else each.version
