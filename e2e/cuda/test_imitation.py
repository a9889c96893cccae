"""The imitation gives what the GPU gave."""

import collections

import numpy as np
import onnx.parser
import pytest

from e2e.contract import NAN
from e2e.cuda import imitation
from e2e.cuda.recording import recorded

_NORMS = {"InstanceNormalization", "LayerNormalization", "RMSNormalization"}
# In float64 these have float32's digits, in a step or in a constant.
_IN_FLOAT32 = {*_NORMS, "LogSoftmax", "Softmax", "tanh"}


def _is_near_the_limit(x):
    return x.dtype.kind == "f" and (np.abs(x[np.isfinite(x)]) > np.finfo(x.dtype).max / 8).any()


def not_imitated(op_types, feeds):
    """Why a run is left out, by its inputs alone. docs/contributing.md lists these."""
    x = next(iter(feeds.values()))
    if "TopK" in op_types and np.isnan(x).any():
        return "the order in which TopK leaves a row with a NaN"
    if x.dtype == np.float64 and op_types & {"AveragePool", "GRU", "LSTM", "RNN", "Resize"}:
        return "float64 layers that the CPU provider lacks"
    sums_products = {"ConvTranspose", "GRU", "Gemm", "LSTM", "MatMul", *_NORMS}
    if op_types & sums_products and _is_near_the_limit(x):
        return "the order in which products and norms of values near the limit overflow"
    if "ReduceSum" in op_types and x.dtype == np.int64 and np.abs(x).max(initial=0) > 2**53:
        return "the order in which an int64 sum above 2^53 rounds"
    if op_types & {"ScatterElements", "ScatterND"} and len(feeds.get("i", ())) > 32:
        return "which of many updates to one place wins"
    return None


def _without_garbage(op_types, x, outputs):
    """What the GPU took from memory that it hadn't written."""
    if "TopK" in op_types:
        return [outputs[0], outputs[1].clip(max=x.shape[-1])]
    if op_types == {"tanh"} and x.dtype == np.float16 and x.size % 2:
        return [outputs[0].ravel()[:-1]]
    return outputs


def agrees(op_types, feeds, actual, expected):
    if isinstance(actual, str) or isinstance(expected, str):
        return isinstance(actual, str) and isinstance(expected, str)
    x = next(iter(feeds.values()))
    # These take a difference first, which keeps the rounding of its operands.
    cancels = op_types & {*_NORMS, "Attention", "LogSoftmax"}
    sizes = (np.abs(each[np.abs(each) < 2e4]).max(initial=1) for each in feeds.values())
    scale = max(8, *sizes) if cancels else 8
    both = (_without_garbage(op_types, x, each) for each in (actual, expected))
    for a, b in zip(*both, strict=True):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        if a.dtype.kind != "f":
            same = a == b
        else:
            eps = float(np.finfo(a.dtype).eps)
            eps = max(eps, 2.0**-23) if op_types & _IN_FLOAT32 else eps
            # In float16 the kernels round once or twice, and the operands' rounding is shared.
            rtol, atol = (
                (4 * eps, 4 * eps) if a.dtype == np.float16 else (32 * eps, 4 * scale * eps)
            )
            same = np.isclose(a.astype(np.float64), b, rtol, atol, equal_nan=True)
        if not same.all():
            return False
    return True


def answer(run, feeds):
    try:
        return run(feeds)
    except RuntimeError as error:
        return str(error)


@np.errstate(all="ignore")
def test_it_replays_the_recording():
    left_out, wrong, count = collections.Counter(), [], 0
    for number, (model, runs) in enumerate(recorded()):
        run = imitation.run.load(model)
        op_types = {
            "tanh" if any(each.s == b"tanh" for each in node.attribute) else node.op_type
            for node in model.graph.node
        }
        for position, (feeds, expected) in enumerate(runs):
            count += 1
            if reason := not_imitated(op_types, feeds):
                left_out[reason] += 1
            elif not agrees(op_types, feeds, answer(run, feeds), expected):
                wrong.append((number, position, op_types))
    assert not wrong
    assert count == 14_100 and left_out.total() < count / 10
    print(left_out)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')


@pytest.mark.parametrize(
    ("reduction", "x", "u"),
    [
        ("max", [NAN], [1, 2]),
        ("min", [NAN], [1, 2]),
        ("mul", [1], [NAN, 2]),
        ("mul", [0], [np.inf] * 2),
    ],
)
def test_it_raises_where_the_gpu_would_hang(reduction, x, u):
    model = parsed(f"""g(float[1] x, float[2] u) => (float[1] y) <int64[2] i = {{0, 0}}>
        {{ y = ScatterElements<reduction = "{reduction}">(x, i, u) }}""")
    with pytest.raises(imitation.Hang):
        imitation.run(model, {"x": np.float32(x), "u": np.float32(u)})


def test_subgraphs_have_the_faults_too():
    model = parsed("""g(float[2, 2] x, bool c) => (float[n] a, float[2] b) <int64 n = {1}> {
        a = Loop(n, c) <body = loop(int64 i, bool go) => (bool on, float m) {
            on = Identity(go)
            m = If(go) <then_branch = t() => (float r) { r = ReduceMax<keepdims = 0>(x) },
                        else_branch = e() => (float s) { s = ReduceMin<keepdims = 0>(x) }> }>
        b = Scan(x) <num_scan_inputs = 1, body = scan(float[2] row) => (float top) {
            top = ReduceMax<keepdims = 0>(row) }> }""")
    a, b = imitation.run(model, {"x": np.full((2, 2), -np.inf, "f"), "c": np.array(True)})
    np.testing.assert_array_equal(np.r_[a, b], [np.finfo("f").min] * 3)
