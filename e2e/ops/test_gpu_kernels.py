"""No fix needs a kernel that CUDA or TensorRT lacks, unless the stock graph needs one too."""

import tomllib
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
import torch

from e2e.harness import Function, export_program, expressions, noise
from e2e.old_torch import exportable
from e2e.ops.calls import CALLS
from e2e.ops.test_overloads import SHAPE, eager_accepts, operands

TABLE = tomllib.loads(Path(__file__).with_name("gpu_kernels.toml").read_text("utf-8"))
GAPS = {(op, dtype) for gap in TABLE["gap"] for op in gap["operators"] for dtype in gap["dtypes"]}

pytestmark = pytest.mark.filterwarnings("ignore")


def needs(calls, args, door, **fixes):
    """The calls whose graph has a node in one of the gaps."""
    function = expressions(calls, "x y")
    program = export_program(Function(function), args, door, fixes)
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(program.model_proto)).graph
    gaps = {}
    for node in graph:
        found = set().union(*(gaps.get(each, ()) for each in node.predecessors()))
        dtype = node.inputs and node.inputs[0] and node.inputs[0].dtype
        gaps[node] = found | {(node.op_type, dtype and dtype.name)} & GAPS
    pairs = zip(function(*args), graph.outputs, strict=True)
    return {call: gaps[y.producer()] for call, y in pairs if gaps.get(y.producer())}


def stock_does_without(call, args):
    try:
        return not needs([call], args, "stock")
    except torch.onnx.OnnxExporterError:
        return False


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_the_operators_that_models_have(target):
    calls = "x.relu() x.softmax(-1) x.maximum(y) x.exp() x.sign() x.topk(2)".split()
    assert not needs(calls, operands(torch.bfloat16, SHAPE), "export", target=target)
    args = operands(torch.bfloat16, SHAPE)
    assert not (
        stock_does_without("x.clamp(min=0)", args) and needs(["x.clamp(min=0)"], args, "export")
    )
    calls += ["x.argmax(1)", "x.min(1)", "x.sort(1)"]
    assert not needs(calls, operands(torch.float32, SHAPE), "export", target=target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_fix(dtype, target):
    args, harmed = operands(dtype, SHAPE), {}
    for family in CALLS.values():
        if calls := exportable([call for call in family if eager_accepts(call, args)], args):
            for name, gaps in needs(calls, args, "export", target=target).items():
                call = name if name in calls else name.rpartition("[")[0]
                if stock_does_without(call, args):
                    harmed[call] = gaps
    assert not harmed


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_no_whole_vocabulary_is_sorted(target):
    function = expressions(["x.topk(5)", "x.topk(5, largest=False)", "x.argmax(1)", "x.max(1)"])
    model = export_program(
        Function(function), (noise(2, 5000),), "export", {"target": target}
    ).model
    counts = [node.inputs[1].const_value.numpy() for node in model.graph if node.op_type == "TopK"]
    assert counts and max(counts) < TABLE["top_k"]["k_below"]
