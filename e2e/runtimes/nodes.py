"""Single nodes, with their right values from the ONNX specification and NumPy."""

import dataclasses
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from e2e import contract
from e2e.contract import INF, NAN


def rows(dtype):
    """[1, rows, 17]: a NaN at every position, and rows with infinities."""
    base = np.sin(np.arange(17) * 1.7) * 3
    found = [np.where(np.arange(17) == position, NAN, base) for position in range(17)]
    found += [np.full(17, fill) for fill in (NAN, INF, -INF, 0.3)]
    found += [base, np.where(base > 0, INF, base), np.where(base > 0, base, -INF)]
    found += [np.where(base > 0, INF, -INF), np.where(base > 0, INF, NAN)]
    return np.array([found], dtype)


@dataclasses.dataclass(frozen=True)
class Node:
    op_type: str
    right: Callable
    attributes: dict = dataclasses.field(default_factory=dict)
    # Further inputs: None is left out, a list is int64, a number has the first input's dtype.
    constants: tuple = ()

    def model(self, dtype="float32", opset=18, shape=None):
        x = rows(dtype)
        attributes, constants = dict(self.attributes), list(self.constants)
        if self.op_type.startswith("Reduce") and opset < 18 and constants:
            attributes["axes"] = constants.pop()
        weights = [
            numpy_helper.from_array(np.array(c, "int64" if isinstance(c, list) else dtype), f"c{i}")
            for i, c in enumerate(constants)
            if c is not None
        ]
        inputs = ["x", *("" if c is None else f"c{i}" for i, c in enumerate(constants))]
        results = self.expected(x)
        outputs = [f"y{position}" for position in range(len(results))]

        def described(name, array, dims):
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), dims
            )

        graph = helper.make_graph(
            [helper.make_node(self.op_type, inputs, outputs, "the node", **attributes)],
            "graph",
            [described("x", x, shape or x.shape)],
            [described(n, y, [None] * y.ndim) for n, y in zip(outputs, results, strict=True)],
            weights,
        )
        return helper.make_model(
            graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]
        )

    def expected(self, x):
        with np.errstate(all="ignore"):
            results = self.right(x)
        results = map(np.asarray, results if isinstance(results, tuple) else [results])
        return [y.astype(x.dtype) if y.dtype.kind == "f" else y for y in results]

    def problem(self, run, dtype="float32"):
        """How a loaded model of this node is wrong, or None."""
        x = rows(dtype)
        pairs = zip(run([x]), self.expected(x), strict=True)
        return next(
            filter(None, (contract.difference(*pair, ulp=8, scale=1) for pair in pairs)), None
        )


def wide(x):
    return x.astype(np.float64)


def log_softmax(x):
    shifted = wide(x) - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, 3, -1)[..., ::2, :]


_POOL = {"kernel_shape": [3], "strides": [2]}
_ALPHA = float(np.float32(0.3))

NODES = {
    "ThresholdedRelu": Node(
        "ThresholdedRelu", lambda x: np.where(x > x.dtype.type(_ALPHA), x, 0), {"alpha": _ALPHA}
    ),
    "Sign": Node("Sign", np.sign),
    "Relu": Node("Relu", lambda x: np.maximum(x, 0)),
    "Clip": Node("Clip", lambda x: np.maximum(x, 0.5), constants=(0.5,)),
    "Max": Node("Max", lambda x: np.maximum(x, 0.5), constants=(0.5,)),
    "IsNaN": Node("IsNaN", np.isnan),
    "ReduceMax": Node("ReduceMax", lambda x: x.max(2), {"keepdims": 0}, ([2],)),
    "ReduceMin": Node("ReduceMin", lambda x: x.min(2, keepdims=True), constants=([-1],)),
    "ArgMax": Node("ArgMax", lambda x: x.argmax(2), {"axis": 2, "keepdims": 0}),
    "MaxPool": Node("MaxPool", lambda x: windows(x).max(-1), _POOL),
    "Min": Node("Min", lambda x: np.minimum(x, 0.5), constants=(2.0, 0.5)),
    "ArgMin": Node("ArgMin", lambda x: x.argmin(2, keepdims=True), {"axis": -1}),
    "Elu": Node("Elu", lambda x: np.where(x < 0, 2 * np.expm1(wide(x)), x), {"alpha": 2.0}),
    "HardSigmoid": Node("HardSigmoid", lambda x: np.clip(wide(x) / 4 + 0.5, 0, 1), {"alpha": 0.25}),
    "IsInf": Node("IsInf", np.isposinf, {"detect_negative": 0}),
    "Exp": Node("Exp", lambda x: np.exp(wide(x))),
    "GlobalMaxPool": Node("GlobalMaxPool", lambda x: x.max(2, keepdims=True)),
    "ReduceLogSumExp": Node(
        "ReduceLogSumExp", lambda x: np.log(np.exp(wide(x)).sum(2)), {"keepdims": 0}, ([2],)
    ),
    "Softmax": Node("Softmax", lambda x: np.exp(log_softmax(x)), {"axis": 2}),
    "LogSoftmax": Node("LogSoftmax", log_softmax, {"axis": 2}),
    "Clip, a NaN bound": Node("Clip", lambda x: np.minimum(x, 0.5), constants=(NAN, 0.5)),
    "ReduceMax, all axes": Node("ReduceMax", lambda x: x.max(), {"keepdims": 0}),
    "ReduceMin, an outer axis": Node("ReduceMin", lambda x: x.min(1), {"keepdims": 0}, ([1],)),
}


def is_valid(model):
    """Whether the specification has the node in this dtype at this opset."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True
