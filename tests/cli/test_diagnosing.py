"""The commands diagnose and float16."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import numpy_helper

from onnxscript_nanfix.cli import main
from tests.models import parse, rms, rows


def write_test_data(path, x):
    (path / "test_data_set_0").mkdir(parents=True)
    onnx.save_tensor(numpy_helper.from_array(x), path / "test_data_set_0" / "input_0.pb")


WRITERS = {
    "x.npy": np.save,
    "x.npz": lambda path, x: np.savez(path, x=x),
    "x.safetensors": lambda path, x: safetensors.numpy.save_file({"x": x}, path),
    "data": write_test_data,
}


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(rms(1e-3)), "m.onnx")
    np.save("big.npy", rows(400))


@pytest.mark.parametrize("name", WRITERS)
def test_input_files(tmp_path, capsys, name):
    WRITERS[name](tmp_path / name, rows(400))
    assert main(["diagnose", "m.onnx", "--inputs", name, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["node"] == "square"


def test_from_the_symptom_to_the_cured_file_without_torch():
    def run(command):
        code = "import sys; sys.modules['torch'] = None; import onnxscript_nanfix.__main__"
        command = [sys.executable, "-c", code, *command.split(), "--inputs", "big.npy"]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout

    assert run("diagnose m.onnx")[0] == 1
    code, printed = run("float16 m.onnx -o cured.onnx")
    assert code == 0 and "Mul 'square'" in printed and "near the largest float16" in printed
    assert run("diagnose cured.onnx")[0] == 0


def test_external_data_stays_external(tmp_path):
    model = parse("{ y = MatMul(x, w) }", "float", shape="3,40")
    model.graph.initializer.append(numpy_helper.from_array(np.eye(40, dtype="float32"), "w"))
    onnx.save(model, "wide.onnx", save_as_external_data=True, location="wide.onnx.data")
    np.save("x.npy", np.ones((3, 40), "float32"))
    assert main("float16 wide.onnx --in-place --inputs x.npy".split()) == 0
    assert (tmp_path / "wide.onnx.data").stat().st_size == 40 * 40 * 2
    assert (numpy_helper.to_array(onnx.load("wide.onnx").graph.initializer[0]) == np.eye(40)).all()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("float16 m.onnx -o m.onnx --inputs big.npy", "which this command reads"),
        ("float16 m.onnx -o big.npy --inputs big.npy", "which this command reads"),
        ("float16 m.onnx -o out.onnx", "at least one input"),
        ("diagnose m.onnx --inputs .", "has no input_*.pb"),
        ("diagnose m.onnx --runtime tpu", "Valid runtimes"),
    ],
)
def test_errors_are_one_line(capsys, command, message):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
