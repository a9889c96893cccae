"""What a call changes, and a later call can see, goes out of the file and comes back in."""

import types
import warnings

import numpy as np
import onnx
import pytest
import torch

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.capture.models import Holding, running_total
from e2e.harness import noise

thorough = pytest.mark.thorough


def streaming(model, x):
    window = torch.cat([model.cache, x])
    model.cache = window[-2:]
    return window.sum(0)


def delayed(model, x):
    result = x + model.total
    model.total.copy_(model.cache[0])
    model.cache.add_(x[0])
    return result


def on_two_paths(model, x):
    if x.shape[0] > 3:
        return x + model.total
    model.total.add_(1)
    return x * 2


def counting(model, x):
    model.total += 1
    return x * 2


def overwriting(model, x):
    model.total.copy_(x[0])
    return model.total * 2


def holding(function):
    return Holding(function, total=torch.ones(3), cache=torch.ones(2, 3))


def exported(model, args, **options):
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        program = nanfix.export(model, args, verbose=False, **options)
    return program, [str(each.message) for each in caught if "keeps state" in str(each.message)]


def names(values):
    return [each.name for each in values]


@pytest.mark.parametrize(
    ("function", "state"),
    [
        (running_total, ["total"]),
        pytest.param(streaming, ["cache"], marks=thorough),
        pytest.param(delayed, ["total", "cache"], marks=thorough),
        pytest.param(on_two_paths, ["total"], marks=thorough),
    ],
)
def test_a_buffer_is_carried_from_call_to_call(provider, function, state):
    model = holding(function)
    options = {"dynamic_shapes": (({0: "n"},),), "input_names": ["x"], "output_names": ["y"]}
    program, (warning,) = exported(model, (noise(2, 3),), **options)
    assert names(program.model.graph.inputs) == ["x", *state]
    assert names(program.model.graph.outputs) == ["y", *(f"{name}.next" for name in state)]
    assert all(f"'{name}.next' to '{name}'" in warning for name in state)
    session = harness.open_session(program.model_proto.SerializeToString(), provider, "on")
    fed = {}
    for x in (noise(2, 3), noise(1, 3), noise(5, 3), noise(4, 3)):
        y, *new = session.run(None, {"x": x.numpy(), **fed})
        fed = dict(zip(state, new, strict=True))
        np.testing.assert_allclose(y, model(x), 1e-5, 1e-6)


def test_an_input_that_is_changed_in_place_is_returned(provider):
    def forward(x, cache):
        cache[0] += x
        return cache.sum(0)

    args = (noise(3), noise(2, 3))
    program, _ = exported(harness.Function(forward), args, input_names=["x", "cache"])
    assert program.model.graph.outputs[-1].name == "cache.next"
    total, cache = harness.load(program.model_proto, provider)(args)
    np.testing.assert_allclose(total, forward(*args), 1e-6)
    np.testing.assert_array_equal(cache, args[1])


@pytest.mark.parametrize(
    "model",
    [
        holding(counting),
        torch.nn.BatchNorm1d(3).train(),
        pytest.param(holding(overwriting), marks=thorough),
        pytest.param(harness.Function(lambda x: x.relu_() * 2), marks=thorough),
        pytest.param(harness.Function(lambda x: x.mul_(2)), marks=thorough),
    ],
)
def test_an_update_that_no_later_output_shows_adds_nothing(model):
    program, said = exported(model, (noise(2, 3),))
    assert (len(program.model.graph.inputs), len(program.model.graph.outputs), said) == (1, 1, [])


@thorough
def test_state_beside_open_weights(tmp_path):
    path = tmp_path / "model.onnx"
    exported(holding(running_total), (noise(2, 3),), f=path, keep_initializers_as_inputs=True)
    assert names(onnx.load(path).graph.input) == ["args_0", "total"]


@thorough
def test_a_buffer_that_grows_is_refused():
    def growing(model, x):
        model.cache = torch.cat([model.cache, x])
        return model.cache.sum(0)

    with pytest.raises(torch.onnx.OnnxExporterError, match=r"'cache' goes from the shape \[0, 3\]"):
        exported(Holding(growing, cache=torch.ones(0, 3)), (noise(1, 3),))


def beside_len(model, x):
    model.total = model.total + x.sum(0) / len(x)
    return x - model.total


def beside_int(model, x):
    model.total = model.total + x.sum(0) / int(x.shape[0])
    return x - model.total


def swapping(model, x):
    before = model.total
    model.total, model.part.last = model.part.last, x.mean(0)
    return before


def only_at_one(model, x):
    y = x + model.total
    if x.shape[0] == 1:
        model.total.data += 1
    return y


def switching(model, x):
    y = x * 2 if model.total.sum() > 4 else x
    if x.shape[0] == 1:
        model.total = model.total * 2
    return y


@pytest.mark.parametrize("function", [beside_len, beside_int, swapping, only_at_one, switching])
def test_state_is_found_however_it_is_assigned(provider, function):
    model = Holding(function, total=torch.ones(3), part=Holding(None, last=torch.zeros(3)))
    options = {"dynamic_shapes": (({0: "n"},),), "input_names": ["x"]}
    program, _ = exported(model, (noise(2, 3),), **options)
    session = harness.open_session(program.model_proto.SerializeToString(), provider, "on")
    state = [name.removesuffix(".next") for name in names(program.model.graph.outputs[1:])]
    fed = {}
    for x in (noise(2, 3), noise(1, 3), noise(1, 3), noise(5, 3)):
        y, *new = session.run(None, {"x": x.numpy(), **fed})
        fed = dict(zip(state, new, strict=True))
        np.testing.assert_allclose(y, model(x), 1e-5, 1e-6)


def test_state_that_cant_be_carried_is_named():
    def forward(model, x):
        model.calls += 1
        model.first = x if model.first is None else model.first
        if x.shape[0] > 5:
            model.helper.step += 1
        return x * model.calls + model.first

    model = Holding(forward, first=None)
    model.calls, model.helper = 0, types.SimpleNamespace(step=0)
    with pytest.warns(UserWarning, match="can't carry") as caught:
        nanfix.export(model, (noise(3),), dynamic_shapes=(({0: "n"},),), verbose=False)
    (text,) = (str(each.message) for each in caught if "can't carry" in str(each.message))
    assert all(name in text for name in ("calls", "first", "helper.step"))


@pytest.mark.parametrize("target", ["onnxruntime-web", "openvino", "tvm", "tract", "portable"])
@pytest.mark.parametrize("door", ["export", "repair"])
def test_state_is_required_where_a_default_could_not_be_replaced(target, door):
    model, x = holding(running_total), noise(2, 3)
    with pytest.warns(UserWarning, match="[Ff]irst call"):
        file = nanfix.export(
            model, (x,), verbose=False, target=target if door == "export" else "onnxruntime"
        )
        file = (
            nanfix.repair(file.model_proto, target=target) if door == "repair" else file.model_proto
        )
    assert "total" in names(file.graph.input) and "total" not in names(file.graph.initializer)
    assert nanfix.check(model, x, onnx_model=file).ok


class Waiting(torch.nn.Module):
    def __init__(self, calls, is_buffer):
        super().__init__()
        self.calls = calls
        (self.register_buffer if is_buffer else self.__setattr__)("seen", torch.zeros(()))
        self.eval()

    def forward(self, x):
        self.seen.add_(1)
        return x + (self.seen >= self.calls)


@pytest.mark.parametrize("is_buffer", [True, False])
def test_check_finds_state_that_first_matters_in_a_later_call(is_buffer):
    def report(calls):
        file = harness.export_program(harness.Function(lambda x: x + 0), (noise(2),), "stock")
        return nanfix.check(Waiting(calls, is_buffer), noise(2), onnx_model=file.model_proto)

    (finding,) = report(3).findings
    assert finding.input == "call 3 on the example"
    assert "each changes seen, which the ONNX model doesn't carry" in " ".join(
        report(99).not_examined
    )
