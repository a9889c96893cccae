"""A second opinion on the guard pass, from the finished graph alone."""

import onnx
import onnx_ir as ir

from e2e.fusions import optimized_nodes
from onnxscript_nanfix.graphs.marks import GUARDED_AGAINST
from onnxscript_nanfix.passes import needs
from onnxscript_nanfix.passes.ranges import Ranges
from onnxscript_nanfix.passes.templates import Operand, shown
from onnxscript_nanfix.targets import Target, get_target

# These show only on some shapes or attributes, which their guards declare.
_OF_SOME_SHAPES = {"empty", "long_ties", "mask", "pairs", "single", "stray", "wraps"}
# So do these in one operator: a batch of one has another kernel, and so has a cubic resize.
_OF_SOME_FORMS = {"InstanceNormalization": {"finite"}, "Resize": {"digits"}}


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
            if not any(not each.shape and each.numpy() == 0 for each in factors):
                symptoms = set()
        elif node.op_type == "Clip" and len(operands) == 3:
            symptoms -= {"inf"}
        elif node.op_type == "Cast" and node.outputs[0].dtype != ir.DataType.BOOL:
            symptoms = set()
        elif node.op_type.startswith("Scatter"):
            reduction = node.attributes.get_string("reduction", "none")
            harmless = {"none": symptoms, "add": {"nan", "hang"}, "mul": {"nan"}}
            symptoms -= harmless.get(reduction, set())
        if limited := symptoms & (_OF_SOME_SHAPES | _OF_SOME_FORMS.get(node.op_type, set())):
            described = [Operand.of(each, None) if each else None for each in node.inputs]
            symptoms = symptoms - limited | shown(node, described, limited)
        if symptoms and symptoms - needs.ruled_out(node, ranges, Target("fuses nothing")):
            # The pass predicts which norms the runtime fuses. Here the runtime is asked.
            is_fused = (
                node.op_type in ("ReduceMean", "Sqrt")
                and target.fuses_norms
                and _is_gone(node, proto)
            )
            found |= set() if is_fused else {node.op_type}
    return sorted(found)
