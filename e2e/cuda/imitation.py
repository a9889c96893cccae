"""A runner that behaves as ONNX Runtime's CUDA provider did on an H100.

It runs the CPU's kernels node by node, in the declared dtypes, with the faults in `kernels/`.
`test_imitation.py` holds it to the recording. It has none of the runtime's own optimizer.
"""

import contextlib
import functools
import json
import os
import types
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import helper, numpy_helper

from e2e.cuda.kernels import KERNELS, Call
from e2e.cuda.kernels.indexing import Hang
from onnxscript_nanfix.runtimes import Runtime, as_proto
from onnxscript_nanfix.runtimes.onnxruntime import CUDA

__all__ = ["Hang", "Imitation", "imitating", "run"]

H100 = Path(__file__).with_name("h100")
_REAL_SESSION = onnxruntime.InferenceSession
# The provider reads these inputs on the host, which keeps their node on the GPU.
_READ_ON_THE_HOST = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    "Expand Pad Reshape Slice Split Squeeze Tile TopK Unsqueeze".split(), 1
)
_WITHOUT_A_GPU_KERNEL = {
    *(("Celu", "float64"), ("ReduceProd", "int64")),
    *(
        (op_type, dtype)
        for op_type in ("ArgMax", "ArgMin")
        for dtype in ("int32", "int64", "uint8")
    ),
}


@functools.cache
def _without_any_kernel():
    measured = json.loads((H100 / "measured.json").read_bytes())
    found = {(op, each["dtype"]) for each in measured["untested"] for op in each["operators"]}
    for op_type, faults in measured["faults"].items():
        missing = (each for each in faults if "missing" in each["symptoms"])
        found |= {(op_type, dtype) for each in missing for dtype in each["dtypes"]}
    return found


@functools.cache
def _is_valid(op_type, dtype, domain, opset):
    """Whether the specification has the operator in the dtype of its operand."""
    if domain or dtype == "object":
        return True
    schema = onnx.defs.get_schema(op_type, opset)
    formal = schema.inputs[op_type == "Where"].type_str
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    return dtype.startswith("float8") or f"tensor({name})" in allowed.get(formal, [formal])


def _constant(call):
    (attribute,) = call.node.attribute
    value = helper.get_attribute_value(attribute)
    if attribute.name == "value":
        return numpy_helper.to_array(value)
    return np.array(value, np.float32 if "float" in attribute.name else np.int64)


def _reads(node):
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*node.input, *(name for each in inner for name in _reads(each))]


def _in_running_order(graph):
    """The runtime's: depth first from the results, the latest node first. Errors come in it."""
    nodes = list(graph.node)
    makers = {name: n for n, node in enumerate(nodes) for name in node.output if name}
    sources = [sorted({makers[name] for name in _reads(node) if name in makers}) for node in nodes]
    read = {n for each in sources for n in each}
    pending, entered, order = [(n, False) for n in range(len(nodes)) if n not in read], set(), []
    while pending:
        n, is_ready = pending.pop()
        if is_ready:
            order.append(nodes[n])
        elif n not in entered:
            entered.add(n)
            pending += [(n, True), *((each, False) for each in sources[n])]
    return order


class _Graph:
    def __init__(self, graph, opsets):
        self._opsets, self._nodes = opsets, _in_running_order(graph)
        self._inputs = [each.name for each in graph.input]
        self._outputs = [each.name for each in graph.output]
        self._constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self._bodies = [
            {each.name: _Graph(each.g, opsets) for each in node.attribute if each.HasField("g")}
            for node in self._nodes
        ]
        self._on_the_host = self._of_sizes()

    def _of_sizes(self):
        """The outputs of the nodes that the runtime leaves on the CPU, since they compute sizes."""
        sizes, constants = set(), {"", *self._constants}
        for node in self._nodes:
            hosted = node.input[_READ_ON_THE_HOST.get(node.op_type, len(node.input)) :]
            if node.op_type == "Constant":
                constants.update(node.output)
            elif node.op_type in ("Shape", "Size") or (
                sizes.intersection(node.input)
                and all(name in sizes or name in constants for name in node.input)
                and sizes.isdisjoint(hosted)
            ):
                sizes.update(node.output)
        return sizes

    def __call__(self, outer, *arguments):
        """`outer` has the values that it can see, which for the main graph are the feeds."""
        values = {**self._constants, **outer, **dict(zip(self._inputs, arguments, strict=False))}
        for node, bodies in zip(self._nodes, self._bodies, strict=True):
            inputs = [values[name] if name else None for name in node.input]
            call = Call(node, self._opsets[node.domain], inputs)
            if bodies:
                results = _CONTROL_FLOW[node.op_type](call, values, **bodies)
            else:
                results = self._compute(call)
            for name, y in zip(node.output, results, strict=False):
                values[name] = np.asarray(y) if isinstance(y, np.generic) else y
        return [values[name] for name in self._outputs]

    def _compute(self, call):
        node = call.node
        if node.op_type == "Constant":
            return [_constant(call)]
        operand = call.input(int(node.op_type == "Where"))
        key = node.op_type, getattr(operand, "dtype", np.dtype(object)).name
        try:
            if key in _without_any_kernel() or not _is_valid(*key, node.domain, call.opset):
                raise NotImplementedError(f"Could not find an implementation in {key[1]}.")
            is_hosted = node.output[0] in self._on_the_host or key in _WITHOUT_A_GPU_KERNEL
            is_hosted &= not node.op_type.startswith("Cast")
            if is_hosted or node.domain or node.op_type not in KERNELS:
                return call.on_the_cpu()
            return KERNELS[node.op_type](call)
        except Exception as error:
            where = f"while running {node.op_type} node. Name:'{node.name}'"
            raise RuntimeError(f"An error {where} Status Message: {error}") from error


def _if(call, values, then_branch, else_branch):
    return (then_branch if call.x.item() else else_branch)(values)


def _loop(call, values, body):
    trips, goes_on, *state = call.inputs
    goes_on, step, scanned = np.array(True) if goes_on is None else goes_on, 0, []
    while goes_on.item() and (trips is None or step < trips.item()):
        goes_on, *results = body(values, np.array(step), goes_on, *state)
        state, step = results[: len(state)], step + 1
        scanned.append(results[len(state) :])
    if not scanned:
        declared = call.attribute("body").output[1 + len(state) :]
        return [*state, *(_empty(each.type.tensor_type) for each in declared)]
    return [*state, *map(np.stack, zip(*scanned, strict=True))]


def _empty(declared):
    shape = [0, *(dim.dim_value for dim in declared.shape.dim)]
    return np.empty(shape, helper.tensor_dtype_to_np_dtype(declared.elem_type))


def _scan(call, values, body):
    count = len(call.inputs) - call.attribute("num_scan_inputs")

    def layout(kind, arrays):
        axes = call.attribute(f"scan_{kind}_axes", [0] * len(arrays))
        backwards = call.attribute(f"scan_{kind}_directions", [0] * len(arrays))
        return zip(arrays, axes, (-1 if each else 1 for each in backwards), strict=True)

    state, scanned = call.inputs[:count], []
    rows = [
        np.moveaxis(x, axis, 0)[::step] for x, axis, step in layout("input", call.inputs[count:])
    ]
    for row in zip(*rows, strict=True):
        results = body(values, *state, *map(np.asarray, row))
        state = results[:count]
        scanned.append(results[count:])
    columns = layout("output", list(zip(*scanned, strict=True)))
    return [*state, *(np.stack(column[::step], axis) for column, axis, step in columns)]


_CONTROL_FLOW = {"If": _if, "Loop": _loop, "Scan": _scan}


def _described(value):
    declared = value.type.tensor_type
    dtype = onnx.TensorProto.DataType.Name(declared.elem_type).lower()
    shape = [dim.dim_param or dim.dim_value or None for dim in declared.shape.dim]
    # bfloat16 is not named, so that it comes and goes as an array.
    return types.SimpleNamespace(
        name=value.name, type=dtype.replace("bfloat", "brain"), shape=shape
    )


class Session:
    """What the tests use of an `InferenceSession`."""

    def __init__(self, model):
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        opsets = {each.domain: each.version for each in model.opset_import}
        stored = {each.name for each in model.graph.initializer}
        self._graph, self._declared = _Graph(model.graph, opsets), list(model.graph.input)
        self._inputs = [_described(x) for x in model.graph.input if x.name not in stored]
        self._outputs = list(map(_described, model.graph.output))

    def get_inputs(self):
        return self._inputs

    def get_outputs(self):
        return self._outputs

    def get_providers(self):
        return [CUDA]

    def disable_fallback(self):
        """There is no other provider."""

    def _require_fitting(self, feeds):
        for value in (each for each in self._declared if each.name in feeds):
            x, declared = feeds[value.name], value.type.tensor_type
            if not value.type.HasField("tensor_type"):
                continue
            if helper.np_dtype_to_tensor_dtype(x.dtype) != declared.elem_type:
                raise ValueError(f"Unexpected input data type for {value.name}.")
            sizes = [
                dim.dim_value if dim.HasField("dim_value") else None for dim in declared.shape.dim
            ]
            fits = len(sizes) == x.ndim and all(
                size in (None, -1, length) for size, length in zip(sizes, x.shape, strict=True)
            )
            if declared.HasField("shape") and not fits:
                raise ValueError(f"Got invalid dimensions for input: {value.name}.")

    @np.errstate(all="ignore")
    def run(self, names, feeds):
        self._require_fitting(feeds)
        own = (each.name for each in self._outputs)
        results = dict(zip(own, self._graph(feeds), strict=True))
        chosen = names or [each.name for each in self._outputs]
        return [y if isinstance(y := results[name], list) else y.copy() for name in chosen]

    def run_with_ort_values(self, names, values, run_options=None):
        results = self.run(names, {name: each.numpy() for name, each in values.items()})
        return list(map(onnxruntime.OrtValue.ortvalue_from_numpy, results))


class Imitation(Runtime):
    name = "an imitation of ONNX Runtime's CUDAExecutionProvider"

    def load(self, model):
        return functools.partial(Session(as_proto(model)).run, None)


run = Imitation()


def _session(source, options=None, providers=(), **others):
    if CUDA not in (each if isinstance(each, str) else each[0] for each in providers):
        return _REAL_SESSION(source, options, providers=providers or None, **others)
    if options is not None and options.enable_profiling:
        raise NotImplementedError("The imitation keeps no profile.")
    is_path = isinstance(source, str | os.PathLike)
    return Session(onnx.load(source) if is_path else onnx.load_from_string(source))


@contextlib.contextmanager
def imitating():
    """A context in which the CUDA provider is there, and is the imitation."""
    providers = [CUDA, *onnxruntime.get_available_providers()]
    with mock.patch.multiple(
        onnxruntime,
        InferenceSession=_session,
        get_available_providers=lambda: providers,
        preload_dlls=lambda: None,
        create=True,
    ):
        yield
