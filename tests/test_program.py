"""Weights that change after the export, or that the file leaves to the user."""

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn

import onnxscript_nanfix as nanfix
from e2e.harness import Function, noise

IDS, IMAGE = torch.tensor([0, 2]), noise(1, 2, 3, 3)


def lookup():
    model = nn.Sequential(nn.Embedding(3, 2), nn.ELU()).eval()
    nn.init.zeros_(model[0].weight)
    return model


def convolution(seed=0):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ELU()).eval()
    for number, tensor in enumerate(model.state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(noise(*tensor.shape, seed=seed + number).abs() * seed)
    return model


def export(model, x, *path, **options):
    return nanfix.export(model, (x,), *path, verbose=False, **options)


def run_with(path, model, x):
    """Gives every input but the first from the model's `state_dict`."""
    session, state = onnxruntime.InferenceSession(path), model.state_dict()
    first, *others = (*session.get_inputs(), *session.get_overridable_initializers())
    feeds = {first.name: x.numpy(), **{each.name: state[each.name].numpy() for each in others}}
    return torch.from_numpy(session.run(None, feeds)[0])


def test_new_weights_get_a_new_proof():
    program = export(lookup(), IDS, input_names=["ids"], dynamic_shapes=({0: "n"},))
    assert not program(IDS)[0].any()
    program.rename_axes({"n": "tokens"})
    program.model.metadata_props["author"] = "me"
    program.apply_weights({"0.weight": torch.full((3, 2), -3.0)})
    torch.testing.assert_close(program(IDS)[0], torch.full((2, 2), -3.0).expm1())
    (ids,) = program.model.graph.inputs
    assert (ids.name, str(ids.shape[0])) == ("ids", "tokens")
    assert program.model.metadata_props["author"] == "me"


@pytest.mark.thorough
def test_weights_that_were_folded_are_replaced_too_and_calls_add_up():
    program, other = export(convolution(), IMAGE), convolution(1)
    state = list(other.state_dict().items())
    program.apply_weights(dict(state[:3]))
    with pytest.warns(UserWarning, match="'absent' not found"):
        program.apply_weights(dict(state[3:]) | {"absent": IMAGE})
    torch.testing.assert_close(program(IMAGE)[0], other(IMAGE))


def test_an_edited_graph_is_not_thrown_away():
    program = export(lookup(), IDS)
    graph = program.model.graph
    graph.append(ir.node("Neg", graph.outputs))
    with pytest.raises(ValueError, match="has been edited"):
        program.apply_weights({"0.weight": torch.ones(3, 2)})
    assert program.model.graph is graph


@pytest.mark.parametrize("export_params", [False, True])
def test_only_the_models_own_weights_become_inputs(tmp_path, export_params):
    options = {"export_params": export_params, "keep_initializers_as_inputs": True}
    export(convolution(), IMAGE, tmp_path / "m.onnx", **options)
    other = convolution(1)
    torch.testing.assert_close(run_with(tmp_path / "m.onnx", other, IMAGE), other(IMAGE))


def test_the_same_if_the_choice_comes_when_it_is_saved(tmp_path):
    program, other = export(convolution(), IMAGE), convolution(1)
    program.save(tmp_path / "m.onnx", include_initializers=False, keep_initializers_as_inputs=True)
    torch.testing.assert_close(run_with(tmp_path / "m.onnx", other, IMAGE), other(IMAGE))


@pytest.mark.thorough
def test_a_model_on_the_meta_device(tmp_path):
    real, options = convolution(1), {"export_params": False, "keep_initializers_as_inputs": True}
    shell, x = convolution().to("meta"), IMAGE.to("meta")
    export(shell, x, tmp_path / "m.onnx", **options)
    torch.testing.assert_close(run_with(tmp_path / "m.onnx", real, IMAGE), real(IMAGE))
    program = export(shell, x)
    with pytest.raises(ValueError, match=r"'0.weight' has no data.*apply_weights"):
        program.save(tmp_path / "m.onnx")
    program.apply_weights(real.state_dict())
    torch.testing.assert_close(program(IMAGE)[0], real(IMAGE))


@pytest.mark.parametrize("optimize", [True, False])
def test_optimizing_afterwards_keeps_an_epsilon(optimize):
    x = torch.zeros(1)
    program = export(Function(lambda x: x * 1 + 1e-9), x, optimize=optimize)
    program.optimize()
    assert [node.op_type for node in program.model.graph] == ["Add"]
    assert program(x)[0] == 1e-9


@pytest.mark.skipif(not hasattr(torch.onnx, "ExportableModule"), reason="this torch has none")
def test_a_module_that_brings_its_own_arguments():
    class Pooling(torch.onnx.ExportableModule):
        def forward(self, x):
            return nn.functional.max_pool1d(x, 2)

        def example_arguments(self):
            return (noise(1, 2, 6),), {}

        def dynamic_shapes(self):
            return ({2: "length"},)

        def input_names(self):
            return ["signal"]

        def output_names(self):
            return ["peaks"]

    model, x = Pooling().eval(), noise(1, 2, 10)
    program = nanfix.export(model, verbose=False)
    graph = program.model.graph
    assert [each.name for each in (*graph.inputs, *graph.outputs)] == ["signal", "peaks"]
    assert str(graph.inputs[0].shape[2]) == "length"
    torch.testing.assert_close(program(x)[0], model(x))


class Returning(nn.Linear):
    def forward(self, x):
        return x, self.weight, super().forward(x).relu(), x


@pytest.mark.thorough
@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "names",
    [
        {"input_names": ["x"]},
        {"input_names": ["linear"], "output_names": ["x", "relu", "bias", "d"]},
        {"input_names": ["weight"], "keep_initializers_as_inputs": False},
    ],
    ids=["returned", "taken", "a weight's"],
)
def test_a_name_that_another_value_has(names, optimize):
    model, x = Returning(2, 2).eval(), noise(1, 2)
    program = export(model, x, optimize=optimize, **names)
    graph = program.model_proto.graph
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert graph.input[0].name == names["input_names"][0]
    assert [each.name for each in graph.output] == names.get(
        "output_names", [each.name for each in graph.output]
    )
    torch.testing.assert_close(program(x), model(x))
    program.optimize()
    onnx.checker.check_model(program.model_proto, full_check=True)


def test_a_name_that_is_given_twice():
    with pytest.raises(ValueError, match="'x' more than once"):
        export(lookup(), IDS, input_names=["x"], output_names=["x"])
