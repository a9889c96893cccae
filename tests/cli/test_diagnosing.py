"""The commands diagnose and float16."""

import json
import os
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


def test_in_place_leaves_the_float32_weights(tmp_path):
    model = parse("{ y = MatMul(x, w) }", "float", shape="3,40")
    model.graph.initializer.append(numpy_helper.from_array(np.eye(40, dtype="float32"), "w"))
    onnx.save(model, "wide.onnx", save_as_external_data=True, location="wide.onnx.data")
    np.save("x.npy", np.ones((3, 40), "float32"))
    for name in ("wide.onnx.float16.data", "wide.onnx.float16-2.data"):
        assert main("float16 wide.onnx --in-place --inputs x.npy".split()) == 0
        assert (tmp_path / "wide.onnx.data").read_bytes() == np.eye(40, dtype="float32").tobytes()
        assert (tmp_path / name).stat().st_size == 40 * 40 * 2
        (weight,) = onnx.load("wide.onnx").graph.initializer
        assert (numpy_helper.to_array(weight) == np.eye(40)).all()


def test_converting_nothing_is_no_success(tmp_path, capsys):
    onnx.save(parse("{ y = Mul(x, x) }", "float"), "square.onnx")
    assert main("float16 square.onnx -o half.onnx --inputs big.npy".split()) == 1
    printed = capsys.readouterr().out
    assert "Nothing was converted" in printed and "Verified" not in printed
    assert not (tmp_path / "half.onnx").exists()


def test_keep_and_io_types(capsys):
    onnx.save(parse("{ [a] t = Tanh(x)  [b] y = Neg(t) }", "float"), "two.onnx")
    command = "float16 two.onnx -o half.onnx --inputs big.npy --keep a --io-types float16"
    assert main(command.split()) == 0
    assert "since you asked for it: Tanh 'a'" in capsys.readouterr().out
    assert onnx.load("half.onnx").graph.input[0].type.tensor_type.elem_type == 10


@pytest.mark.parametrize(
    "arguments",
    [
        "m.onnx --inputs a.npy b.npy",
        "--inputs a.npy b.npy m.onnx",
        "--inputs a.npy m.onnx --inputs b.npy",
    ],
)
def test_several_paths_after_one_flag(capsys, arguments):
    for name in "ab":
        np.save(name, rows())
    assert main(["diagnose", *arguments.split(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["inputs"] == ["a.npy", "b.npy"]


def test_long_work_prints_progress_into_a_pipe(capsys, monkeypatch):
    monkeypatch.setattr("onnxscript_nanfix.cli.console._SECONDS_BETWEEN_LINES", 0)
    main("float16 m.onnx --dry-run --json --inputs big.npy".split())
    printed = capsys.readouterr()
    assert "calibrating" in printed.err and json.loads(printed.out)


@pytest.mark.thorough
@pytest.mark.parametrize(("scale", "status"), [(1, 0), (400, 1)])
def test_a_closed_stdout_changes_no_status(scale, status):
    np.save("x.npy", rows(scale))
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "onnxscript_nanfix", "diagnose", "m.onnx", "--inputs", "x.npy"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (status, b"")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("float16 m.onnx -o m.onnx --inputs big.npy", "which this command reads"),
        ("float16 m.onnx -o big.npy --inputs big.npy", "which this command reads"),
        ("float16 m.onnx -o out.onnx", "at least one input"),
        ("diagnose m.onnx --inputs empty", "has no .npy, .npz or input_*.pb"),
        ("diagnose m.onnx --runtime tpu", "Valid runtimes"),
    ],
)
def test_errors_are_one_line(capsys, command, message):
    os.mkdir("empty")
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
