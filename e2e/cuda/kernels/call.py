"""One node with its inputs, and what the CPU provider makes of it."""

import dataclasses
import functools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import InferenceSession  # Bound now, since the imitation takes its place.
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, NotImplemented

HALVES = (np.float16, ml_dtypes.bfloat16)
# By operator, a function from a `Call` to its outputs.
KERNELS = {}
# Operators that the recording shows in float64, in which the CPU provider lacks them.
_ONLY_ON_THE_GPU = """Conv Elu GlobalAveragePool HardSigmoid InstanceNormalization LeakyRelu Selu
    Softsign""".split()


def kernel(op_types):
    def register(function):
        KERNELS.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def is_float(x):
    return x.dtype.kind == "f" or x.dtype in HALVES


def wide(x):
    return x.astype(np.float32) if isinstance(x, np.ndarray) and x.dtype in HALVES else x


def largest(dtype):
    return np.iinfo(dtype).max if dtype.kind in "iu" else ml_dtypes.finfo(dtype).max


def lowest(dtype):
    return np.iinfo(dtype).min if dtype.kind in "iu" else -largest(dtype)


@functools.lru_cache(4096)
def _session(node, opset, dtypes):
    """Of one node whose inputs are named by their positions."""
    node = onnx.NodeProto.FromString(node)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in zip(node.input, dtypes, strict=True)
        if name
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    imports = [helper.make_opsetid(node.domain, opset)]
    imports += [helper.make_opsetid("", 18)] * bool(node.domain)
    graph = helper.make_graph([node], "node", inputs, outputs)
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    try:
        return InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except (Fail, NotImplemented):
        if node.op_type in _ONLY_ON_THE_GPU and dtypes[0] == np.float64:
            return ReferenceEvaluator(model)
        raise


@dataclasses.dataclass(frozen=True)
class Call:
    node: onnx.NodeProto
    opset: int
    # None for one that is left out.
    inputs: list

    @property
    def x(self):
        return self.inputs[0]

    def input(self, position):
        return self.inputs[position] if position < len(self.inputs) else None

    def attribute(self, name, default=None):
        for each in self.node.attribute:
            if each.name == name:
                value = helper.get_attribute_value(each)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def on_the_cpu(self, *first, op_type=None):
        """With these in place of the first inputs. 16 bits are computed in 32, and rounded once."""
        inputs = [*first, *self.inputs[len(first) :]]
        node = helper.make_node(
            op_type or self.node.op_type,
            ["" if x is None else f"x{n}" for n, x in enumerate(inputs)],
            [name and f"y{n}" for n, name in enumerate(self.node.output)],
            domain=self.node.domain,
        )
        node.attribute.extend(self.node.attribute)
        feeds = {name: wide(x) for name, x in zip(node.input, inputs, strict=True) if name}
        if any(isinstance(x, list) for x in inputs) or node.op_type == "SequenceEmpty":
            return ReferenceEvaluator(node, {"": self.opset}).run(None, feeds)
        dtypes = tuple(feeds[name].dtype if name else None for name in node.input)
        found = iter(_session(node.SerializeToString(), self.opset, dtypes).run(None, feeds))
        outputs = [next(found) if name else None for name in node.output]
        return self._narrowed(inputs, outputs)

    def _narrowed(self, inputs, outputs):
        halves = {n: x.dtype for n, x in enumerate(inputs) if x is not None and x.dtype in HALVES}
        if not halves:
            return outputs
        schema = onnx.defs.get_schema(self.node.op_type, self.opset, self.node.domain)

        def variable(formals, position):
            return formals[min(position, len(formals) - 1)].type_str

        dtypes = {variable(schema.inputs, n): dtype for n, dtype in halves.items()}
        # A sequence holds the dtype of the tensors that it is made of.
        dtypes["S"] = dtypes.get("T")

        def narrowed(y, dtype):
            if isinstance(y, list):
                return [narrowed(each, dtype) for each in y]
            return y if y is None or dtype is None else y.astype(dtype)

        return [narrowed(y, dtypes.get(variable(schema.outputs, n))) for n, y in enumerate(outputs)]
