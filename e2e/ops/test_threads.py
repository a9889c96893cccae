"""Large inputs on several threads, where a kernel splits its work."""

import numpy as np
import onnx.parser
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.harness import DOORS, expressions

THREADS, RUNS = 4, 25
EDGES = 20_000
SUMS = [
    "x[:4].index_add(0, i, x)",
    "x[:4].T.index_add(1, i, x.T, alpha=2)",
    "x[:4].index_put((i - 4,), x, accumulate=True)",
    "x[:4].index_put((i, -i), x[:, 0], accumulate=True)",
    "x[:4].scatter_add(0, i[:, None].expand(x.shape), x)",
]


@pytest.mark.parametrize(
    ("door", "dtype"),
    [
        *((door, torch.float32) for door in DOORS),
        pytest.param("export", torch.int64, marks=pytest.mark.thorough),
        pytest.param("export", torch.float64, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_no_update_is_lost(export, door, dtype):
    args = torch.ones(EDGES, 16, dtype=dtype), torch.arange(EDGES) % 4
    exported = export(expressions(SUMS, "x i"), *args, door=door, dynamic=True, threads=THREADS)
    assert "ScatterND" not in exported.op_types
    for _ in range(RUNS):
        exported.check()
    exported.check(args[0][:4], args[1][:4])


def test_a_sum_over_no_edges(export):
    function = expressions(["x.index_add(0, i, y)"], "x i y")
    x, i = torch.ones(4, 3), torch.tensor([0, 0])
    export(function, x, i, x[:2].clone(), door="export", dynamic=True).check(x, i[:0], x[:0])


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_no_update_is_lost_in_a_repaired_file(provider, reduction):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 18]>
        g(float[2, 2, w] x, int64[n, 2] i, float[n, w] u) => (float[2, 2, w] y)
        {{ y = ScatterND<reduction = "{reduction}">(x, i, u) }}""")
    repaired = nanfix.repair(model)
    assert "ScatterND" not in [node.op_type for node in repaired.graph.node]
    assert nanfix.repair(repaired) == repaired
    random = np.random.default_rng(0)
    x, i = np.ones((2, 2, 16), np.float32), random.integers(-2, 2, (EDGES, 2))
    u, expected = random.choice(np.float32([-1, 1]), (EDGES, 16)), x.copy()
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
    combine.at(expected, tuple(i.T), u)
    session = harness.open_session(repaired.SerializeToString(), provider, "on", THREADS)
    for _ in range(RUNS):
        np.testing.assert_array_equal(session.run(None, {"x": x, "i": i, "u": u})[0], expected)


@pytest.mark.thorough
def test_other_kernels_that_split_their_work(export):
    calls = ["x.sum(0)", "x.amax(0)", "x.argmax(0)", "x.cumsum(0)", "x.sort(dim=0, stable=True)"]
    calls += [
        "x.histc(9, -4, 4)",
        "x.T @ x",
        "F.max_pool1d(x.T, 3)",
        "x.unique(return_counts=True)",
    ]
    x = harness.noise(EDGES, 16).round()
    exported = export(expressions(calls), x, door="export", threads=THREADS)
    for _ in range(3):
        exported.check()
