import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.files import inputs

X = np.arange(6, dtype="float32").reshape(2, 3)
EXAMPLE = Call("the example", (torch.zeros(2, 3),), {})


class Identity(torch.nn.Module):
    def forward(self, x):
        return x


WRITERS = {
    "plain.npy": lambda path: np.save(path, X),
    "big endian.npy": lambda path: np.save(path, X.astype(">f4")),
    "fortran é.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "named.npz": lambda path: np.savez_compressed(path, x=X),
    "unnamed.npz": lambda path: np.savez(path, X),
    "x.safetensors": lambda path: safetensors.torch.save_file({"x": torch.tensor(X)}, path),
    "tensor.pt": lambda path: torch.save(torch.tensor(X.T.copy()).T.requires_grad_(), path),
    "tuple.PT": lambda path: torch.save((torch.tensor(X),), path),
    "dict.pt": lambda path: torch.save({"x": torch.tensor(X)}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_input_files(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert EXAMPLE.with_tensors("", inputs.read(path), Identity()).args[0].tolist() == X.tolist()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="can't be read"):
        inputs.read(path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("ending", ["pt", "npy", "npz"])
def test_no_pickle_runs(tmp_path, ending):
    path, payload = tmp_path / f"x.{ending}", Touch(tmp_path / "ran")
    writers = {
        "pt": lambda: torch.save(payload, path),
        "npy": lambda: path.write_bytes(pickle.dumps(payload)),
        "npz": lambda: np.savez(path, x=np.array([payload])),
    }
    writers[ending]()
    with pytest.raises(ValueError, match="can't be read"):
        inputs.read(path)
    assert not payload.path.exists()


def test_a_folder_of_several_kinds_gives_them_all(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))
    np.savez(tmp_path / "b.npz", x=np.zeros(2))
    found = inputs.read_arrays([tmp_path])
    assert [list(each) for each in found.values()] == [["x"], ["a"]]
