"""Packed sequences and projections, as ONNX's recurrent nodes."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import onnxscript_nanfix as nanfix
from e2e.capture.models import Holding
from e2e.contract import INF, NAN
from e2e.harness import noise

T, thorough = torch.tensor, pytest.mark.thorough
LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 3, 2, bidirectional=True),
    "GRU": lambda: nn.GRU(4, 3, 2, bidirectional=True, bias=False),
    "RNN": lambda: nn.RNN(4, 3, 2),
    "RNN with relu": lambda: nn.RNN(4, 3, nonlinearity="relu", bidirectional=True),
    "LSTM with a projection": lambda: nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2),
}


def made(name):
    torch.manual_seed(0)
    return LAYERS[name]()


def planted(value, *shape):
    """Inside the second sequence, and in the padding of the first."""
    x = noise(*shape)
    x[0, -1, 1] = x[1, 1, 0] = value
    return x


def packed(model, x, lengths, *state):
    state = state if len(state) == 2 else next(iter(state), None)
    rows, last = model.layer(rnn.pack_padded_sequence(x, lengths, True, False), state)
    return rnn.pad_packed_sequence(
        rows, True, -1.0, None if state is not None else x.shape[1]
    ), last


@pytest.mark.parametrize(
    "name", ["LSTM", *(pytest.param(n, marks=thorough) for n in list(LAYERS)[1:])]
)
def test_one_node_for_each_layer(file, name):
    layer = made(name)
    exported = file(Holding(packed, layer=layer), noise(3, 5, 4), T([5, 2, 3]))
    for value in (0.0, NAN, INF):
        exported.check(planted(value, 3, 5, 4), T([2, 4, 3]))
    nodes = [n for n in exported.program.model.graph if n.op_type == name.split()[0]]
    assert len(nodes) == layer.num_layers * (2 if layer.proj_size else 1)
    assert all(node.inputs[4] is not None for node in nodes)
    assert not exported.count("NonZero") and not exported.checks


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [*(pytest.param(n, marks=thorough) for n in list(LAYERS)[:-1]), list(LAYERS)[-1]]
)
def test_an_initial_state_and_other_sizes(file, name):
    layer = made(name)

    def state(batch):
        count = layer.num_layers * (1 + layer.bidirectional)
        both = noise(count, batch, layer.proj_size or 3), noise(count, batch, 3, seed=1)
        return both[: 1 + isinstance(layer, nn.LSTM)]

    axes = ({0: "batch", 1: "steps"}, {0: "batch"}, *[{1: "batch"}] * len(state(1)))
    exported = file(
        Holding(packed, layer=layer), noise(3, 5, 4), T([5, 2, 3]), *state(3), axes=axes
    )
    exported.check(noise(1, 7, 4), T([6]), *state(1))
    exported.check(planted(NAN, 4, 6, 4), T([2, 4, 1, 4]), *state(4))
    h, *rest = state(2)
    h[-1, 0, 0] = NAN
    exported.check(noise(2, 3, 4), T([2, 3]), h, *rest)


def reading_the_data(model, x, lengths):
    given = rnn.pack_padded_sequence(x, lengths.tolist(), True)
    rows, _ = model.layer(given._replace(data=given.data * 2))
    rows.data.add_(1)
    return rows.data, rows.batch_sizes, rnn.pad_packed_sequence(rows)


@thorough
def test_a_model_that_reads_the_packed_data(file):
    exported = file(Holding(reading_the_data, layer=made("GRU")), noise(3, 5, 4), T([5, 3, 2]))
    exported.check(noise(3, 5, 4), T([4, 4, 1]))


@thorough
def test_a_packed_sequence_as_the_input(file):
    model = Holding(
        lambda m, *parts: m.layer(rnn.PackedSequence(*parts))[0].data, layer=made("GRU")
    )
    file(model, noise(6, 4), T([3, 2, 1])).check(noise(6, 4), T([2, 2, 2]))


@thorough
@pytest.mark.parametrize("name", ["RNN", "LSTM with a projection"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_plain_tensor_of_any_length(file, name, batch):
    model = Holding(lambda m, x: m.layer(x), layer=made(name))
    exported = file(model, noise(5, *batch, 4), axes=({0: "steps"},))
    exported.check(noise(9, *batch, 4))
    assert not exported.checks


@thorough
def test_check_runs_the_same_operator():
    model = Holding(packed, layer=made("LSTM with a projection"))
    program = nanfix.export(model, args := (noise(3, 5, 4), T([5, 2, 3])), verbose=False)
    torch.testing.assert_close(program.exported_program.module()(*args), model(*args))
    assert nanfix.check(model, args, onnx_model=program).ok


def test_the_last_states_of_both_directions_are_joined(file):
    def joined(model, x):
        last = model.layer(x)[1][0]
        return torch.cat([last[-2], last[-1]], dim=1)

    model = Holding(joined, layer=nn.LSTM(4, 3, bidirectional=True))
    file(model, noise(5, 2, 4), axes=({0: "t", 1: "b"},)).check(noise(3, 7, 4))
