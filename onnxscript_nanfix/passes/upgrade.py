"""Bring an old model to the opset in which the cures can be written."""

from __future__ import annotations

import onnx
import onnx.version_converter

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.files import protos

# What Upsample and the first Resize did without saying so, and the converter leaves unsaid.
_OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def _rounds_up(node: onnx.NodeProto, graph: onnx.GraphProto) -> bool:
    """Whether a Resize shrinks, for which the first version took the next pixel."""
    constants = {each.name: each for each in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    tensor = constants.get(node.input[2])
    return tensor is not None and bool((onnx.numpy_helper.to_array(tensor) < 1).any())


def upgrade(model: onnx.ModelProto, opset: int) -> None:
    """Convert the nodes with ONNX's version converter. The rest of the model stays as it is."""
    probe = protos.without_weights(model)
    try:
        converted = onnx.version_converter.convert_version(probe, opset).graph
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ValueError(
            f"The model needs opset {opset} for its repair, and ONNX's version converter fails "
            f"on it: {first_line(error)}"
        ) from error
    for graph in protos.bodies([converted]):
        for node in (node for node in graph.node if node.op_type == "Resize"):
            meant = _OLD_RESIZE | ({"nearest_mode": "ceil"} if _rounds_up(node, converted) else {})
            kept = [each for each in node.attribute if each.name not in meant]
            del node.attribute[:]
            node.attribute.extend(
                [*kept, *(onnx.helper.make_attribute(*each) for each in meant.items())]
            )

    # As nodes, since before IR version 4 an initializer would have to be an input.
    known = {each.name for each in probe.graph.initializer}
    added = [each for each in converted.initializer if each.name not in known]
    constants = [onnx.helper.make_node("Constant", [], [each.name], value=each) for each in added]
    del model.graph.node[:]
    model.graph.node.extend([*constants, *converted.node])
    for each in model.opset_import:
        each.version = opset if each.domain in ("", "ai.onnx") else each.version
