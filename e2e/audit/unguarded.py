"""A second opinion on the guard pass, from the finished graph alone."""

import onnx
import onnx_ir as ir

from onnxscript_nanfix.formulas.marking import GUARDED_AGAINST
from onnxscript_nanfix.passes import needs
from onnxscript_nanfix.passes.ranges import Ranges
from onnxscript_nanfix.targets import get_target


def unguarded(model, target):
    """The operators that the target gets wrong, that carry no mark, and that a symptom reaches."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(model))
    found, ranges, target = set(), Ranges(model.graph), get_target(target)
    for node in model.graph.all_nodes():
        operands = [each for each in node.inputs[node.op_type == "Where" :] if each]
        symptoms = target.symptoms(node.op_type, operands[0].dtype if operands else None)
        symptoms -= set(node.metadata_props.get(GUARDED_AGAINST, "").split())
        if node.op_type == "Mul":
            factors = filter(None, map(ir.convenience.get_const_tensor, operands))
            symptoms = symptoms and any(not each.shape and each.numpy() == 0 for each in factors)
        elif node.op_type == "Clip" and len(operands) == 3:
            symptoms -= {"inf"}
        elif node.op_type == "Cast" and node.outputs[0].dtype != ir.DataType.BOOL:
            symptoms = set()
        elif node.op_type.startswith("Scatter"):
            reduction = node.attributes.get_string("reduction", "none")
            symptoms -= {"none": symptoms, "max": set(), "min": set()}.get(reduction, {"nan"})
        if symptoms and symptoms - needs.ruled_out(node, ranges, target):
            found.add(node.op_type)
    return sorted(found)
