import sys

import numpy as np
import pytest
import torch

from onnxscript_nanfix.cli import main

FACTORY = """
import torch
import neighbour_of_g

def make():
    torch.load("weights.data")
    return torch.nn.ReLU(), (torch.ones(2),)
"""


@pytest.mark.parametrize(
    "command",
    [
        "m.pt2 -o m.pt2",
        "g.py:make -o g.py",
        "g.py:make -o link.onnx",
        "g.py:make -o neighbour_of_g.py",
        "g.py:make -o weights",
        "g.py:make --inputs x.npy -o x.npy",
    ],
)
def test_never_overwrites_what_it_reads(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "neighbour_of_g", raising=False)
    (tmp_path / "g.py").write_text(FACTORY)
    (tmp_path / "neighbour_of_g.py").write_text("# Imported by g.py.")
    (tmp_path / "link.onnx").symlink_to("g.py")
    torch.save({}, "weights.data")
    np.save("x.npy", np.ones(2, "float32"))
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), "m.pt2")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert main(["export", *command.split()]) == 2
    assert "which this command reads" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
