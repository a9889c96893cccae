"""On the CUDA provider we load wherever stock does, with no more work on the CPU or copies."""

import copy
import tempfile
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx_ir.passes import common

import onnxscript_nanfix as nanfix
from e2e.cuda import graphs, tensorrt
from e2e.programs import test_zoo as zoo
from onnxscript_nanfix.graphs.typing import float_dtype
from onnxscript_nanfix.runtimes.onnxruntime import CPU, CUDA, open_session

pytestmark = pytest.mark.cuda
TARGETS = ("onnxruntime", "cuda")


class Placement(NamedTuple):
    # Operators, without those that compute only with sizes, which belong there.
    on_the_cpu: list[str]
    copies: int


def of_sizes(graph, known=()):
    """The names of the nodes that read nothing but sizes and constants."""
    values, nodes = {"", *known, *(each.name for each in graph.initializer)}, set()
    for node in graph.node:
        if node.op_type in ("Shape", "Size") or values.issuperset(node.input):
            values.update(node.output)
            nodes.add(node.name)
        for each in (each for each in node.attribute if each.HasField("g")):
            nodes |= of_sizes(each.g, values)
    return nodes


def among_others(model):
    """With a node at each float end, as in a larger model, so that copies there are counted."""
    model = ir.from_proto(copy.deepcopy(model))
    graph = model.graph
    for value in filter(float_dtype, graph.inputs):
        readers, node = list(value.uses()), ir.node("Abs", [value])
        for reader, position in readers:
            reader.replace_input_with(position, node.outputs[0])
        graph.append(node)
    for position, value in enumerate(list(graph.outputs)):
        if float_dtype(value):
            graph.append(node := ir.node("Abs", [value]))
            graph.outputs[position], node.outputs[0].type = node.outputs[0], value.type
    graph.sort()
    return ir.to_proto(common.NameFixPass()(model).model)


def placed(model):
    """Or the error, if the model doesn't load."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "placed.onnx"))
        try:
            session = open_session(among_others(model).SerializeToString(), options, CUDA)
        except RuntimeError:
            raise  # The provider itself didn't start.
        except Exception as error:
            return str(error)
        final = graphs.typed(onnx.load(options.optimized_model_filepath)).graph.all_nodes()
    parts = (each for each in session.get_provider_graph_assignment_info() if each.ep_name == CPU)
    sizes = of_sizes(model.graph) - {""}
    work = [node.op_type for part in parts for node in part.get_nodes() if node.name not in sizes]
    return Placement(work, sum(node.op_type.startswith("Memcpy") for node in final))


def harm(model, make_stock):
    if (ours := placed(model)) == ([], 0) or (stock := make_stock()) is None:
        return None
    if isinstance(stock := placed(stock), str):
        return None
    if isinstance(ours, str):
        return ours
    is_worse = len(ours.on_the_cpu) > len(stock.on_the_cpu) or ours.copies > stock.copies
    return f"{ours}, and stock's is {stock}" if is_worse else None


def assert_no_harm(pairs):
    found = [f"{name}: {problem}" for name, *pair in pairs if (problem := harm(*pair))]
    assert not found, "\n".join(found)


def test_work_on_the_cpu_is_seen():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g(float[3, 3] x) => (float y) { y = Det(x) }'
    )
    found = placed(model)
    assert "Det" in found.on_the_cpu and found.copies
    ((_, plain, _),) = graphs.of_calls(["x.exp()"], "float32")
    assert placed(plain) == ([], 0) and harm(model, lambda: plain)


@pytest.mark.parametrize("dtype", graphs.FLOATS)
@pytest.mark.parametrize("family", graphs.FAMILIES)
@pytest.mark.parametrize("target", TARGETS)
def test_fixes(target, family, dtype):
    assert_no_harm(graphs.of_calls(graphs.FAMILIES[family], dtype, target=target))


@pytest.mark.parametrize("dtype", graphs.FLOATS)
@pytest.mark.parametrize("target", TARGETS)
def test_guards(target, dtype):
    assert_no_harm(graphs.of_guards(dtype, target))


def test_no_odd_gelu_is_fused_into_the_kernel_that_works_on_pairs(tmp_path):
    def kernels(model):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        open_session(model.SerializeToString(), options, CUDA)
        return {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}

    call = "(0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))).abs()"
    ((_, odd, stock),) = graphs.of_calls([call], "float16", (3, 5))
    ((_, even, _),) = graphs.of_calls([call], "float16", (3, 4))
    assert "FastGelu" in kernels(stock()) & kernels(even)
    assert "FastGelu" not in kernels(odd) | kernels(nanfix.repair(stock()))


@pytest.mark.parametrize("dtype", graphs.FLOATS)
def test_a_long_sort(dtype):
    assert_no_harm(graphs.of_calls(["x.sort()", "x.long().argsort()"], dtype, (2, 300)))


@pytest.mark.parametrize(("name", "kind", "dtype"), zoo.CASES)
def test_zoo(name, kind, dtype):
    ours, for_cuda, stock = zoo.ours_and_stock(name, kind, dtype, TARGETS)
    assert not harm(ours, lambda: stock) and not harm(for_cuda, lambda: stock)
    assert not tensorrt.refusals(ours) or stock is None or tensorrt.refusals(stock)
