"""For each entry of the targets' data, an input on which the bare node shows that symptom."""

import numpy as np
import onnx
import onnx.parser

from e2e import contract
from e2e.contract import INF, NAN
from e2e.runtimes.nodes import NODES, rows

_TYPES = {"float16": "float16", "float32": "float", "float64": "double"}
_MANY = 4_000_000
_LONG = np.full(_MANY, np.float32(0.3), np.float64)

# The body of a graph from x to y, its input, and its right output.
_PROOFS = {
    "Mul nan": ("zero = Constant<value = T {0}>()  y = Mul(x, zero)", [NAN], [NAN]),
    "ScatterElements nan": (
        'i = Constant<value = int64[2] {1, 0}>()  y = ScatterElements<reduction = "max">(x, i, x)',
        [1, NAN],
        [NAN, NAN],
    ),
    "ScatterND missing": (
        'i = Constant<value = int64[1, 1] {0}>()  y = ScatterND<reduction = "add">(x, i, x)',
        [1],
        [2],
    ),
    "TopK nan": ("k = Constant<value_ints = [1]>()  y, i = TopK(x, k)", [1, NAN, 2], [NAN]),
    "PRelu missing": ("y = PRelu(x, x)", [-2], [4]),
    "Cos digits": ("y = Cos(x)", [3.5 * np.pi] * 8, [np.cos(3.5 * np.pi)] * 8),
    "Sin digits": ("y = Sin(x)", [3 * np.pi] * 8, [np.sin(3 * np.pi)] * 8),
    "Tanh digits": ("y = Tanh(x)", np.arange(1, 19, 1e-3), np.tanh(np.arange(1, 19, 1e-3))),
    "Sigmoid digits": ("y = Sigmoid(x)", [-60], [np.exp(-60)]),
    "Where digits": ("c = Equal(x, x)  w = Where(c, x, x)  y = Reciprocal(w)", [-0.0], [-INF]),
    "CumSum digits": (
        "a = Constant<value_int = 0>()  s = CumSum(x, a)  y = ReduceMax(s)",
        _LONG,
        [_LONG.sum()],
    ),
    "ReduceL1 digits": ("y = ReduceL1(x)", _LONG, [_LONG.sum()]),
    "ReduceL2 digits": ("y = ReduceL2(x)", _LONG, [np.linalg.norm(_LONG)]),
    "ReduceMean digits": ("y = ReduceMean(x)", _LONG, _LONG[:1]),
    "ReduceSum digits": ("y = ReduceSum(x)", _LONG, [_LONG.sum()]),
}


def _parse(body, dtype, length):
    kind = _TYPES[dtype]
    signature = f"g({kind}[{length}] x) => ({kind}[n] y)"
    text = f'<ir_version: 9, opset_import: ["": 20]> {signature} {{ {body} }}'
    return onnx.parser.parse_model(text.replace("= T ", f"= {kind} "))


def shows(fault, dtype, runner):
    """Whether a runtime has this fault in this dtype."""
    proof = _PROOFS.get(f"{fault.op_type} {fault.symptom}")
    if fault.symptom == "missing":
        body, x, _ = proof or (f"y = {fault.op_type}(x)", [0.5], None)
        known = NODES.get(fault.op_type)
        model = known.model(dtype, 20) if known else _parse(body, dtype, len(x))
        try:
            runner(model)([rows(dtype) if known else np.array(x, dtype)])
        except Exception as error:
            return "NOT_IMPLEMENTED" in str(error) or "not supported" in str(error)
        return False
    if proof:
        body, x, y = proof
        (actual,) = runner(_parse(body, dtype, len(x)))([np.array(x, dtype)])
        return bool(contract.difference(actual, np.array(y, dtype), ulp=4))

    # Keep only the special values that the symptom is about.
    node, x = NODES[fault.op_type], rows(dtype)
    x[{"nan": np.isinf(x), "inf": np.isnan(x), "digits": ~np.isfinite(x)}[fault.symptom]] = 1
    pairs = zip(runner(node.model(dtype))([x]), node.expected(x), strict=True)
    return any(contract.difference(*pair, ulp=8, scale=1) for pair in pairs)
