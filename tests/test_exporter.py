import io
import os

import onnx
import onnxruntime
import pytest
import torch
from onnxscript import opset18 as op

import onnxscript_nanfix as nanfix
from e2e.harness import run_session

X = torch.tensor([[-2.0] * 32, [3.0] * 32])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 32)
        self.eval()

    def forward(self, x, scale=2.0):
        return self.linear(x) * scale, x.sign(), x


class Unexportable(Model):
    def forward(self, x):
        raise RuntimeError("no")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def existing(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"model")
    (tmp_path / "m.onnx.data").write_bytes(b"data")
    return tmp_path / "m.onnx"


def interface(path):
    graph = onnx.load(path).graph
    values = [each for each in (*graph.input, *graph.output) if not each.name.startswith("val_")]
    return [(each.name, each.type) for each in values]


@pytest.mark.filterwarnings("ignore:.*dynamic_axes")
@pytest.mark.parametrize(
    "options",
    [
        {"kwargs": {"scale": 3.0}, "verify": True},
        {"input_names": ["a"], "output_names": ["b", "c", "d"], "dynamic_shapes": ({0: "n"},)},
        {"input_names": ["a"], "output_names": ["b"], "dynamic_axes": {"a": {0: "n"}, "b": [0]}},
        {"external_data": False, "keep_initializers_as_inputs": True, "opset_version": 18},
        {"export_params": False, "keep_initializers_as_inputs": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_writes_what_torch_writes(tmp_path, options):
    for name, export in {"stock": torch.onnx.export, "ours": nanfix.export}.items():
        (tmp_path / name).mkdir()
        program = export(Model(), X, tmp_path / name / "é m.onnx", verbose=False, **options)
        assert isinstance(program, torch.onnx.ONNXProgram)
    assert contents(tmp_path / "ours").keys() == contents(tmp_path / "stock").keys()
    assert interface(tmp_path / "ours/é m.onnx") == interface(tmp_path / "stock/é m.onnx")


def test_replaces_an_existing_model_and_keeps_its_mode(existing):
    existing.chmod(0o640)
    model = Model()
    nanfix.export(torch.export.export(model, (X,)), f=str(existing), verbose=False)
    result = run_session(onnxruntime.InferenceSession(existing), X)
    torch.testing.assert_close(torch.from_numpy(result[0]), model(X)[0])
    assert existing.stat().st_mode & 0o777 == 0o640


def test_writes_to_a_buffer():
    buffer = io.BytesIO()
    nanfix.export(Model(), (X,), buffer, verbose=False)
    onnx.checker.check_model(onnx.load_from_string(buffer.getvalue()), full_check=True)


def test_the_users_entries_win():
    table = {torch.ops.aten.sign.default: lambda x: op.Neg(x)}
    program = nanfix.export(Model(), (X,), custom_translation_table=table, verbose=False)
    torch.testing.assert_close(program(X)[1], -X)
    assert len(table) == 1


def test_dynamo_false_is_refused():
    with pytest.raises(ValueError, match=r"dynamo=False.*dynamo=True"):
        nanfix.export(Model(), (X,), dynamo=False)


def test_a_bad_destination_is_named_before_the_export(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        nanfix.export(Unexportable(), (X,), tmp_path / "absent" / "m.onnx")
    with pytest.raises(IsADirectoryError):
        nanfix.export(Unexportable(), (X,), tmp_path)


def test_a_failed_export_leaves_the_files(existing):
    before = contents(existing.parent)
    with pytest.raises(torch.onnx.OnnxExporterError):
        nanfix.export(Unexportable(), (X,), existing, verbose=False)
    assert contents(existing.parent) == before


@pytest.mark.parametrize("step", ["onnx.save", "os.replace"])
def test_a_failed_save_leaves_the_files(existing, monkeypatch, step):
    def fail(*_, **__):
        raise OSError(os.strerror(28))

    before = contents(existing.parent)
    monkeypatch.setattr(step, fail)
    with pytest.raises(OSError, match="space"):
        nanfix.export(Model(), (X,), existing, verbose=False)
    assert contents(existing.parent) == before
