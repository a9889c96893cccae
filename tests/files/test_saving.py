"""After a kill or an interrupt at any step, the path holds a whole model."""

import itertools
import os
import sys

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

from onnxscript_nanfix.files import saving, scratch

CHANGES = {"open", "os.rename", "os.remove", "os.chmod", "os.rmdir", "shutil.copyfile"}


def save(path, version):
    """A model whose graph and whose weights each say which version they are."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 18]>
        g() => (float[600] y, int64 v)
        {{ y = Identity(w)  v = Constant<value_int={version}>() }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.full(600, version, "float32"), "w"))
    saving.save_atomically(
        path,
        lambda new: onnx.save(model, new, save_as_external_data=True, location=f"{new.name}.data"),
    )


def version(path):
    weights, graph = onnxruntime.InferenceSession(onnx.load(path).SerializeToString()).run(None, {})
    assert (weights == graph).all()
    return graph


def save_until(step, path, stop):
    """Save in a child process that stops before its step-th change. Returns whether it finished."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    steps, code = itertools.count(), 1
    try:
        sys.addaudithook(lambda event, _: event in CHANGES and next(steps) == step and stop())
        save(path, 2)
        code = 0
    finally:
        os._exit(code)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.thorough
@pytest.mark.parametrize("through_a_link", [False, True])
@pytest.mark.parametrize("stop", [lambda: os._exit(9), interrupt], ids=["kill", "interrupt"])
def test_a_whole_model_after_every_step(tmp_path, stop, through_a_link):
    real = path = tmp_path / "store" / "m.onnx"
    real.parent.mkdir()
    if through_a_link:
        path = tmp_path / "latest.onnx"
        path.symlink_to(real)
    seen = []
    for step in itertools.count():
        save(path, 1)
        assert sorted(os.listdir(real.parent)) == ["m.onnx", "m.onnx.data"]
        finished = save_until(step, path, stop)
        seen.append(version(real))
        assert version(path) == seen[-1]
        if finished:
            break
    assert seen == sorted(seen) and seen.count(1) > 3 and seen.count(2) > 3
    assert path.is_symlink() == through_a_link


def test_a_link_leaves_a_neighbour_of_its_targets_name_alone(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "latest.onnx").symlink_to(tmp_path / "store" / "m.onnx")
    save(tmp_path / "m.onnx", 1)
    save(tmp_path / "latest.onnx", 2)
    assert [version(tmp_path / each) for each in ("m.onnx", "latest.onnx", "store/m.onnx")] == [
        1,
        2,
        2,
    ]


def test_a_special_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="no regular file"):
        saving.check_destination(tmp_path / "pipe")


def test_a_save_leaves_the_folder_of_one_that_is_still_running(tmp_path):
    with scratch.folder_in(tmp_path) as folder:
        save(tmp_path / "m.onnx", 1)
        assert folder.is_dir()


@pytest.mark.parametrize("old", [None, b"no model"])
def test_the_data_of_a_model_that_was_renamed_stays(tmp_path, old):
    path, renamed = tmp_path / "model.onnx", tmp_path / "renamed.onnx"
    save(path, 1)
    path.rename(renamed)
    if old:
        path.write_bytes(old)
    for version in (2, 3):
        save(path, version)
        versions = (onnxruntime.InferenceSession(x).run(None, {})[0][0] for x in (renamed, path))
        assert list(versions) == [1, version]
    assert len(list(tmp_path.glob("*.data"))) == 2
