"""An export leaves the model, all that it holds, and the process as they were."""

import functools
import itertools
import os
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import onnxscript_nanfix as nanfix
from e2e import harness
from e2e.capture.models import Holding
from e2e.harness import noise

pytestmark = pytest.mark.filterwarnings("ignore:The model")
ROWS = (({0: "n"},),)


def exported(model, x, provider):
    with torch.no_grad():
        program = nanfix.export(model, (x,), dynamic_shapes=ROWS, verbose=False)
    run = harness.load(program.model_proto, provider)
    return lambda x: run((x,))[0]


@pytest.mark.parametrize("run", [nanfix.export, nanfix.check])
@torch.no_grad()
def test_no_weight_is_written_to(run):
    def forward(model, x):
        if x.shape[0] != 2:
            model.gain.mul_(0.5)
        return x * model.gain

    model = Holding(forward, gain=nn.Parameter(torch.ones(4)))
    place, version = model.gain.data_ptr(), model.gain._version
    run(model, (noise(3, 4),), dynamic_shapes=ROWS)
    assert model.gain.tolist() == [1] * 4
    assert (model.gain.data_ptr(), model.gain._version) == (place, version)


class Slotted:
    __slots__ = ("count",)


def test_each_capture_starts_from_the_same_state(provider):
    closed = 0

    def forward(model, x):
        nonlocal closed
        closed += 1
        helper = model.helper
        helper.inner["steps"].append(1)
        helper.slotted.count += 1
        helper.array += 1
        total = closed + len(helper.inner["steps"]) + helper.slotted.count + int(helper.array[0])
        total += next(helper.counter) + helper.source.randrange(1000)
        return (x[-4:] if x.shape[0] > 4 else x) + total

    model, slotted = Holding(forward), Slotted()
    slotted.count = 0
    model.helper = types.SimpleNamespace(inner={"steps": []}, slotted=slotted, array=np.zeros(1))
    model.helper.counter, model.helper.source = itertools.count(), random.Random(0)
    run = exported(model, noise(2), provider)
    np.testing.assert_array_equal(run(noise(6)), model(noise(6)))
    assert (closed, slotted.count, next(model.helper.counter)) == (1, 1, 1)


def test_no_stand_in_for_a_tensor_is_left():
    def forward(model, x):
        if x.shape[0] > len(model.helper.table):
            model.helper.table = torch.arange(x.shape[0]).float()
        return x + model.helper.table[: x.shape[0]]

    model, table = Holding(forward), torch.arange(8.0)
    model.helper = types.SimpleNamespace(table=table)
    nanfix.export(model, (noise(3),), dynamic_shapes=ROWS, verbose=False)
    assert model.helper.table is table


def test_a_hook_that_closes_over_the_model(provider):
    def forward(model, x):
        return model.layer(x) + (model.seen["layer"] if x.shape[0] > 4 else 0)

    model = Holding(forward, layer=nn.Tanh())
    model.seen = {}
    model.layer.register_forward_hook(lambda _, __, y: model.seen.update(layer=y))
    run = exported(model, noise(2), provider)
    assert not model.seen
    np.testing.assert_allclose(run(noise(6)), model(noise(6)), 1e-5)


@pytest.mark.parametrize("end", [lambda: sys.exit(1), lambda: os._exit(1)], ids=["exit", "_exit"])
def test_an_untaken_branch_has_no_effect(file, tmp_path, end):
    saved, notes = tmp_path / "saved.pt", tmp_path / "notes.txt"

    def forward(x):
        if x.shape[0] > 99:
            torch.set_default_dtype(torch.float64)
            torch.set_num_threads(7)
            torch.save(x, saved)
            notes.write_text("new")
            notes.unlink()
            end()
        return x * 2

    torch.save(torch.ones(5), saved)
    notes.write_text("old")
    threads = torch.get_num_threads()
    assert "n > 99" in file(forward, noise(3), axes=ROWS[0]).error(noise(100))
    assert (torch.get_default_dtype(), torch.get_num_threads()) == (torch.float32, threads)
    assert (torch.load(saved).shape, notes.read_text()) == ((5,), "old")


CALLS = {"count": 0}


def test_a_global_and_a_plain_tensor_start_anew_in_each_capture(provider):
    def forward(model, x):
        CALLS["count"] += 1
        model.offset.add_(1)
        return (x * 2 if x.shape[0] > 4 else x) * CALLS["count"] + model.offset

    model = Holding(forward)
    model.offset = torch.zeros(1)
    with pytest.warns(UserWarning, match="changes CALLS, offset when"):
        run = exported(model, noise(2), provider)
    assert (CALLS["count"], model.offset) == (0, 0)
    np.testing.assert_allclose(run(noise(6)), noise(6) * 2 + 1, 1e-6)


def test_a_failed_capture_leaves_no_hook_behind(file):
    def forward(x):
        if x.shape[0] > 9:
            return x @ torch.ones(3)
        return x * 2

    hooks = dict(nn.modules.module._global_buffer_registration_hooks)
    assert "n > 9" in file(forward, noise(3), axes=ROWS[0]).error(noise(10))
    assert nn.modules.module._global_buffer_registration_hooks == hooks


@functools.lru_cache
def ramp(length):
    return torch.arange(float(length))


@pytest.mark.parametrize("keeper", ["table", "count", "static", "held", "memoized", "imported"])
def test_state_outside_the_instance_starts_anew_in_each_capture(provider, monkeypatch, keeper):
    tables, utils = {}, types.ModuleType("utils")
    utils.TABLES = {}
    monkeypatch.setitem(globals(), "UTILS", utils)

    class Model(nn.Module):
        tables, calls = {}, 0

        def table(self):
            return self.tables.setdefault(3, torch.arange(3.0))

        def count(self):
            Model.calls += 1
            return torch.arange(3.0) * Model.calls

        @staticmethod
        def static():
            return tables.setdefault(3, torch.arange(3.0))

        @property
        def held(self):
            return lambda: CALLS.setdefault("table", torch.arange(3.0))

        def memoized(self):
            return ramp(3)

        def imported(self):
            return UTILS.TABLES.setdefault(3, torch.arange(3.0))  # noqa: F821

        def forward(self, *args):
            return (args[0] * 2 if len(args[0]) > 4 else args[0]) + getattr(self, keeper)()

    run = exported(Model().eval(), noise(2, 3), provider)
    assert not (Model.tables or Model.calls or tables or utils.TABLES or "table" in CALLS)
    assert ramp.cache_info().currsize == 0
    np.testing.assert_allclose(run(noise(6, 3)), noise(6, 3) * 2 + torch.arange(3), 1e-6)
