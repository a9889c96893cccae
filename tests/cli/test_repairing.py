import json
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

from onnxscript_nanfix.cli import main

WEIGHT = np.float32([1, np.nan, 2] * 400)


@pytest.fixture
def source(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        g(float[1200] x) => (float[1] y) { a = Add(x, w)  b = Add(a, v)  y = ReduceMax(b) }""")
    model.graph.node[2].name = "[bold]top\x1b[2J"
    model.graph.initializer.extend(numpy_helper.from_array(WEIGHT, name) for name in "wv")
    path = tmp_path / "in é" / "m.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=False)
    return path


def repair(*arguments):
    return main(["repair", *map(str, arguments)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def gives_nan(path):
    return np.isnan(onnxruntime.InferenceSession(path).run(None, {"x": np.ones_like(WEIGHT)})[0])


def test_writes_a_model_that_stands_alone(source, tmp_path, capsys):
    before = contents(source.parent)
    assert repair(source, "-o", tmp_path / "out.onnx") == 0
    assert contents(source.parent) == before
    assert not gives_nan(source)
    source.parent.rename(tmp_path / "gone")
    assert gives_nan(tmp_path / "out.onnx")
    for tensor in onnx.load(tmp_path / "out.onnx").graph.initializer:
        np.testing.assert_array_equal(numpy_helper.to_array(tensor), WEIGHT)
    printed = capsys.readouterr().out
    assert "Replaced 1 ReduceMax" in printed
    assert "can't restore a constant" in printed


def test_in_place(source):
    assert repair(source, "--in-place") == 0
    assert gives_nan(source)
    once = contents(source.parent)
    assert repair(source, "--in-place") == 0
    assert contents(source.parent) == once


def test_dry_run_as_json(source, tmp_path, capsys):
    before = contents(tmp_path)
    assert repair(source, "-o", tmp_path / "out.onnx", "--dry-run", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["changed"] == [{"op_type": "ReduceMax", "node": "[bold]top\x1b[2J", "where": "g"}]
    assert contents(tmp_path) == before


@pytest.mark.thorough
def test_needs_no_torch(source):
    code = "import sys; sys.modules['torch'] = None; import onnxscript_nanfix.__main__"
    subprocess.run([sys.executable, "-c", code, "repair", source, "--dry-run"], check=True)


def relocate(source, location):
    model = onnx.load(source, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    source.write_bytes(model.SerializeToString())


def link_out(source):
    (source.parent / "w").rename(source.parents[1] / "w")
    (source.parent / "w").symlink_to(source.parents[1] / "w")


def nest(source, depth=31):
    model = onnx.load(source, load_external_data=False)
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
        graph.name = "inner"
    source.write_bytes(model.SerializeToString())


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4800\n"
DAMAGE = {
    "does not exist": lambda path: path.unlink(),
    "is empty": lambda path: path.write_bytes(b""),
    "is truncated": lambda path: path.write_bytes(path.read_bytes()[:60]),
    "not an ONNX model": lambda path: path.write_text("name,value\n"),
    "m.onnx is a Git LFS pointer": lambda path: path.write_text(POINTER),
    "w is a Git LFS pointer": lambda path: (path.parent / "w").write_text(POINTER),
    "which is missing": lambda path: (path.parent / "w").unlink(),
    "w is truncated": lambda path: (path.parent / "w").write_bytes(b"1"),
    "outside its folder: '../w'": lambda path: relocate(path, "../w"),
    "outside its folder: 'w'": link_out,
    "nest more than 30": nest,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_gets_one_line(source, tmp_path, capsys, message):
    DAMAGE[message](source)
    assert repair(source, "-o", tmp_path / "out.onnx") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("output", ["m.onnx", "w", "link.onnx", "clash"])
def test_never_overwrites_what_it_reads(source, capsys, output):
    (source.parent / "link.onnx").symlink_to(source)
    (source.parent / "clash.data").hardlink_to(source.parent / "v")
    before = contents(source.parent)
    assert repair(source, "-o", source.parent / output) == 2
    assert "--in-place" in capsys.readouterr().err
    assert contents(source.parent) == before


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("ending", [".json", ".textproto", ".onnxtxt"])
def test_text_formats_go_by_the_ending(source, tmp_path, ending):
    onnx.save(onnx.load(source), text := tmp_path / f"in{ending}")
    text.write_text(text.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert repair(text, "-o", tmp_path / "binary.onnx") == 0
    assert gives_nan(tmp_path / "binary.onnx")
    assert repair(source, "-o", tmp_path / f"out{ending}") == 0
    assert gives_nan(onnx.load(tmp_path / f"out{ending}").SerializeToString())
    text.write_bytes(text.read_bytes()[:90])
    assert repair(text, "--dry-run") == 2


def test_binary_under_a_text_ending_as_an_earlier_release_wrote_it(source, tmp_path):
    (tmp_path / "m.json").write_bytes(onnx.load(source).SerializeToString())
    assert repair(tmp_path / "m.json", "-o", tmp_path / "out.onnx") == 0
    assert gives_nan(tmp_path / "out.onnx")
