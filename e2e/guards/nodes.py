"""The guards' witnesses as models of one node."""

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from e2e import contract
from e2e.contract import INF, NAN
from onnxscript_nanfix.guards._declaration import GUARDS, Witness, X

DTYPES = {
    "float32": ir.DataType.FLOAT,
    "float64": ir.DataType.DOUBLE,
    "float16": ir.DataType.FLOAT16,
}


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
    witness: Witness

    def x(self, dtype, symptom=None):
        """The input, with only the special values that the symptom is about."""
        x = rows(dtype) if self.witness.x is None else np.array(self.witness.x, dtype)
        if symptom in ("nan", "inf", "digits"):
            x[{"nan": np.isinf(x), "inf": np.isnan(x), "digits": ~np.isfinite(x)}[symptom]] = 1
        return x

    def model(self, dtype="float32", opset=18, dynamic=False):
        x, attributes, given = self.x(dtype), dict(self.witness.attributes), self.witness.inputs
        takes_axes = opset >= (13 if self.op_type == "ReduceSum" else 18)
        if self.op_type.startswith("Reduce") and not takes_axes and len(given) > 1:
            *given, attributes["axes"] = given
        inputs, weights = [], []
        for position, each in enumerate(given):
            inputs.append("" if each is None else "x" if each is X else f"c{position}")
            if each is not None and each is not X:
                array = np.array(each)
                array = array.astype(dtype) if array.dtype.kind == "f" else array
                weights.append(numpy_helper.from_array(array, inputs[-1]))
        results = self.expected(x)
        outputs = [f"y{position}" for position in range(len(results))]

        def described(name, array, dims):
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            return helper.make_tensor_value_info(name, kind, dims)

        graph = helper.make_graph(
            [helper.make_node(self.op_type, inputs, outputs, "the node", **attributes)],
            "graph",
            [described("x", x, list("abc"[: x.ndim]) if dynamic else x.shape)],
            [described(n, y, [None] * y.ndim) for n, y in zip(outputs, results, strict=True)],
            weights,
        )
        return helper.make_model(
            graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]
        )

    def expected(self, x):
        with np.errstate(all="ignore"):
            results = self.witness.right(x.astype(np.float64))
            results = map(np.asarray, results if isinstance(results, tuple) else [results])
            return [y.astype(x.dtype) if y.dtype.kind == "f" else y for y in results]

    def problem(self, run, dtype="float32", symptom=None):
        """How a loaded model of this node is wrong, or None."""
        x, close = self.x(dtype, symptom), {"ulp": 8, "scale": 1}
        if self.witness.x is not None:
            close = {"ulp": 4, "signed_zeros": True}
        pairs = zip(run({"x": x}), self.expected(x), strict=True)
        return next(filter(None, (contract.difference(*pair, **close) for pair in pairs)), None)


def nodes_of(op_type):
    witnesses = dict.fromkeys(each for guard in GUARDS[op_type] for each in guard.witnesses)
    return [Node(op_type, witness) for witness in witnesses]


def is_valid(model):
    """Whether the specification has the node in this dtype at this opset."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return False
    return True


def shows(fault, dtype, runtime):
    """Whether a runtime has this fault in this dtype."""
    for node in nodes_of(fault.op_type):
        try:
            if node.problem(runtime.load(node.model(dtype, 20)), dtype, fault.symptom):
                return fault.symptom != "missing"
        except Exception as error:
            lacks = "no kernel" in str(error) or "not supported" in str(error)
            return lacks and fault.symptom == "missing"
    return False
