"""The file of a target."""

import json

import onnx.parser
import pytest

import onnxscript_nanfix as nanfix
from onnxscript_nanfix.cli import main
from onnxscript_nanfix.targets import FOLDER, NAMES, get_target
from onnxscript_nanfix.targets.target import union

TEXT = (FOLDER / "tvm.json").read_text("utf-8")
RELU = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 18]> g(float[3] x) => (float[3] y) { y = Relu(x) }'
)


@pytest.mark.parametrize("name", NAMES)
def test_it_comes_back_whole(tmp_path, name):
    get_target(name).save(tmp_path / "t.json")
    assert get_target(tmp_path / "t.json") == get_target(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_however_an_editor_saved_it(tmp_path, encoding):
    (tmp_path / "t.json").write_text(TEXT, encoding, newline="\r\n")
    assert get_target(tmp_path / "t.json") == get_target("tvm")


def edited(**changes):
    return json.dumps(json.loads(TEXT) | changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (TEXT[:200], "damaged"),
        ("[]", "no saved target"),
        (edited(version=2), "newer format, version 2"),
        (edited(version="1"), "damaged"),
        (edited(faults=[]), "damaged"),
        (edited(faults={"Relu": [{"dtypes": ["float3"], "symptoms": ["nan"]}]}), "float3"),
        (edited(faults={"Relu": [{"dtypes": ["float32"], "symptoms": ["odd"]}]}), "odd"),
    ],
    ids=range(8),
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, text, message):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        nanfix.repair(RELU, target=tmp_path / "t.json")


def test_the_output_is_never_the_target(tmp_path):
    (path := tmp_path / "t.json").write_text(TEXT)
    onnx.save(RELU, tmp_path / "m.onnx")
    assert main(["repair", str(tmp_path / "m.onnx"), "--target", str(path), "-o", str(path)]) == 2
    assert path.read_text() == TEXT


def test_sound_rewrites_are_kept_and_merged(tmp_path):
    sound = nanfix.Target("mine", "engine", sound_rewrites=frozenset(["false_norm", "other"]))
    sound.save(tmp_path / "t.json")
    assert get_target(tmp_path / "t.json") == sound
    assert not union("both", [sound, get_target("onnxruntime")]).sound_rewrites
