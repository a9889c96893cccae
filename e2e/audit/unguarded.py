"""A second opinion on the guard pass, from the finished graph alone."""

import onnx
import onnx_ir as ir

from e2e.fusions import optimized_nodes
from onnxscript_nanfix.formulas.marking import GUARDED_AGAINST
from onnxscript_nanfix.passes import needs
from onnxscript_nanfix.passes.ranges import Ranges
from onnxscript_nanfix.targets import get_target


def _is_short(x, axis):
    """Whether CUDA's TopK sorts this axis in one block, which is stable."""
    return x.shape is not None and x.shape.is_static(axis) and x.shape[axis] <= 256


def _is_gone(node, proto):
    return not any(node.name == each.name for each in optimized_nodes(proto))


def unguarded(proto, target):
    """The operators that the target gets wrong, that carry no mark, and that a symptom reaches."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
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
        elif node.op_type == "TopK" and _is_short(operands[0], node.attributes.get_int("axis", -1)):
            symptoms -= {"long_ties"}
        elif node.op_type.startswith("Scatter"):
            reduction = node.attributes.get_string("reduction", "none")
            symptoms -= {"none": symptoms, "max": set(), "min": set()}.get(reduction, {"nan"})
        if symptoms and symptoms - needs.beyond_the_ranges(node, ranges):
            # The pass predicts which norms the runtime fuses. Here the runtime is asked.
            is_fused = node.op_type == "Sqrt" and target.fuses_norms and _is_gone(node, proto)
            found |= set() if is_fused else {node.op_type}
    return sorted(found)
