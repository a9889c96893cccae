"""torch is patched in one place, for one export at a time, and loudly if it has changed."""

import concurrent.futures
import threading
import types

import pytest
import torch
from torch import nn
from torch._decomp import decomposition_table
from torch.onnx._internal.exporter import _core, _dispatching, _fx_passes, _registration
from torch.onnx._internal.fx.passes import type_promotion

import onnxscript_nanfix as nanfix
from e2e.harness import Function, noise

aten = torch.ops.aten
X = noise(2, 4, 6)


def state_of_torch():
    owners = [
        _core,
        _dispatching,
        _fx_passes,
        _registration.ONNXRegistry,
        nn.Module,
        nn.MultiheadAttention,
    ]
    owners += [type_promotion._TypePromotionInterpreter, nn.TransformerEncoder]
    overloads = [aten.max_pool1d.default, aten.gru.input, aten.embedding_bag.padding_idx]
    rules = [aten.squeeze.dim, aten.squeeze.default, aten.nll_loss.default, aten.lstm.input]
    return (
        [{k: v for k, v in vars(each).items() if callable(v)} for each in owners],
        [dict(each.py_kernels) for each in overloads],
        [decomposition_table.get(each) for each in rules],
    )


@pytest.mark.thorough
def test_eight_exports_in_threads():
    functions = [
        lambda x: torch.max_pool1d(x, 2),
        lambda x: x[:1].squeeze(0).amax(0),
        lambda x: torch.complex(x, x).exp().abs(),
        lambda x: x.half().sum(0).reshape(-1).reshape(2, -1),
    ]

    def export(number):
        shapes = (({2: f"length{number}"},),) if number % 2 else None
        names = {"input_names": [f"in{number}"], "output_names": [f"out{number}"]}
        model = Function(functions[number // 2])
        graph = nanfix.export(
            model, (X,), dynamic_shapes=shapes, verbose=False, **names
        ).model.graph
        nodes = [(node.op_type, [x and x.name for x in node.inputs]) for node in graph]
        return nodes, [str(each) for each in (*graph.inputs, *graph.outputs)]

    def at_once(number):
        start.wait()
        return export(number)

    alone, before, start = list(map(export, range(8))), state_of_torch(), threading.Barrier(8)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(at_once, range(8))) == alone
    assert state_of_torch() == before
    stock = torch.onnx.export(Function(torch.neg), (X,), dynamic_shapes=(({0: "n"},),))
    assert str(stock.model.graph.inputs[0].shape[0]) == "n"


def test_a_failed_export_leaves_torch_as_it_was():
    nanfix.export(Function(torch.neg), (X,), verbose=False)
    before = state_of_torch()
    with pytest.raises(torch.onnx.OnnxExporterError):
        nanfix.export(Function(torch.special.airy_ai), (X,), dynamic_shapes=(({0: "n"},),))
    assert state_of_torch() == before


def test_a_private_name_that_is_gone(monkeypatch):
    monkeypatch.delattr(_dispatching, "dispatch")
    before = state_of_torch()
    with pytest.raises(ImportError, match=r"supports torch.*dispatch"):
        nanfix.export(Function(torch.neg), (X,), verbose=False)
    assert state_of_torch() == before


@pytest.mark.parametrize("key", ["pkg.torch.onnx.fx_node", "pkg.torch.onnx.stack_trace"])
def test_a_metadata_key_that_is_renamed(monkeypatch, key):
    original = _core._set_node_metadata

    def renaming(fx_node, node):
        original(fx_node, node)
        node.metadata_props["new"] = node.metadata_props.pop(key)

    monkeypatch.setattr(_core, "_set_node_metadata", renaming)
    with pytest.raises(ImportError, match=f"supports torch.*{key}"):
        nanfix.export(Function(torch.neg), (X,), only=["amax"], verbose=False)


def test_the_origin_of_fx_nodes_that_is_renamed(monkeypatch):
    original = _core._prepare_exported_program_for_export

    def renaming(*args, **kwargs):
        program = original(*args, **kwargs)
        for node in program.graph.nodes:
            node.meta["new"] = node.meta.pop("from_node", None)
        return program

    monkeypatch.setattr(_core, "_prepare_exported_program_for_export", renaming)
    with pytest.raises(ImportError, match="the origin of an FX node"):
        nanfix.export(Function(torch.neg), (X,), verbose=False)


def test_a_step_that_is_no_longer_called(monkeypatch):
    monkeypatch.setattr(_core, "_fx_passes", types.SimpleNamespace(**vars(_fx_passes)))
    with pytest.raises(ImportError, match="the step that removes assertions"):
        nanfix.export(Function(torch.neg), (X,), verbose=False)


def test_the_table_says_so_if_it_cannot_find_its_node(monkeypatch):
    table = nanfix.translation_table()
    monkeypatch.setattr("inspect.currentframe", lambda: None)
    program = torch.export.export(Function(lambda x: x + x), (X,))
    with pytest.raises(torch.onnx.OnnxExporterError, match="supports torch"):
        torch.onnx.export(program, custom_translation_table=table, verbose=False)
