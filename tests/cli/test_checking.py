import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from onnxscript_nanfix.cli import main

MODEL = """
import torch

class Peak(torch.nn.Module):
    def forward(self, x):
        return x.amax(1)

def make():
    print("chatter")
    model = torch.nn.Sequential()
    model.add_module("[bold]'; raise SystemExit(7) #", Peak())
    return model, (torch.arange(6.0).reshape(2, 3),)

def broken():
    raise KeyError("weights")

def nothing():
    pass
"""
X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "my módel.py").write_text(MODEL)
    return f"{tmp_path / 'my módel.py'}:make"


def run(*arguments):
    return main(list(map(str, arguments)))


def test_findings_exit_with_1_and_names_stay_text(factory, tmp_path):
    command = [sys.executable, "-m", "onnxscript_nanfix", "check", factory, "--stock"]
    result = subprocess.run([*command, "--reproductions", tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.startswith("The export differs")
    assert "[bold]'; raise SystemExit(7) #" in result.stdout
    assert "my módel.py:6" in result.stdout
    assert "\x1b" not in result.stdout
    assert subprocess.run([sys.executable, tmp_path / "finding_1.py"]).returncode == 1


def test_export_then_check_the_file(factory, tmp_path, capsys):
    path = tmp_path / "out é.onnx"
    assert run("export", factory, "-o", path, "--dynamic", "--opset", 18) == 0
    assert onnx.load(path).opset_import[0].version == 18
    np.save(tmp_path / "x.npy", np.ones((5, 7), "float32"))
    capsys.readouterr()
    assert run("check", factory, "--onnx", path, "--inputs", tmp_path / "x.npy", "--json") == 0
    assert json.loads(capsys.readouterr().out)["ok"]


def test_a_saved_program(tmp_path, capsys):
    class Epsilon(torch.nn.Module):
        def forward(self, x):
            return (x.abs() + 1e-9).log()

    torch.export.save(torch.export.export(Epsilon(), (torch.ones(3),)), tmp_path / "m.pt2")
    assert run("check", tmp_path / "m.pt2") == 0
    capsys.readouterr()
    assert run("check", tmp_path / "m.pt2", "--stock", "--json") == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["op"] == "aten.add.Tensor"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py:make", "absent.py does not exist"),
        ("absent:make", "No module named 'absent'"),
        ("m.py", "is none of"),
        ("m.py:absent", "has no attribute 'absent'"),
        ("m.py:broken", "KeyError: 'weights'"),
        ("m.py:nothing", "must return (model, args)"),
        ("empty.pt2", "is empty"),
        ("cut.pt2", "truncated"),
        ("m.py:make --onnx cut.pt2", "truncated"),
        ("m.py:make --inputs name.npz", "has the inputs ['y'], but the model takes ['input']"),
        ("m.py:make --inputs dtype.npy", "has dtype torch.float64, not torch.float32"),
        ("m.py:make --inputs shape.npy", "has shape [3, 2]"),
        ("m.py:make --target tpu", "Valid targets"),
    ],
)
def test_errors_are_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(MODEL)
    (tmp_path / "empty.pt2").touch()
    (tmp_path / "cut.pt2").write_bytes(b"PK\x03\x04")
    np.savez("name.npz", y=X)
    np.save("dtype.npy", X.astype("float64"))
    np.save("shape.npy", X.T)
    assert run("check", *arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_ignore(factory, capsys):
    assert run("check", factory, "--stock", "--ignore", "inf,amax", "--json") == 0
    assert [each.split(":")[0] for each in json.loads(capsys.readouterr().out)["ignored"]] == [
        "amax",
        "inf",
    ]
