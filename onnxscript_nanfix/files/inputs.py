"""Reading a model's inputs from a file, without running any pickle in it."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.files import loading


def _native(array: np.ndarray) -> np.ndarray:
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _read_numpy(path: Path) -> Any:
    with path.open("rb") as file:
        if not (file.read(6) == np.lib.format.MAGIC_PREFIX or zipfile.is_zipfile(file)):
            raise ValueError("it is truncated or of another format")
        file.seek(0)
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _native(loaded)
        # np.savez(file, a, b) calls its arrays arr_0 and arr_1.
        unnamed = [f"arr_{position}" for position in range(len(loaded.files))]
        if set(loaded.files) == set(unnamed):
            return [_native(loaded[name]) for name in unnamed]
        return {name: _native(loaded[name]) for name in loaded.files}


def _read_torch(path: Path) -> Any:
    import torch

    try:
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it is damaged, or holds objects that only pickle could load") from error


def _read_safetensors(path: Path) -> Any:
    import safetensors.torch

    return safetensors.torch.load(path.read_bytes())


_READERS = {
    ".npz": _read_numpy,
    ".npy": _read_numpy,
    ".safetensors": _read_safetensors,
    ".pt": _read_torch,
    ".pth": _read_torch,
}


def read(path: Path) -> Any:
    """Arrays or tensors: one, a list or a dict of them, or from a .pt file any nesting of those."""
    loading.require_file(path)
    if path.suffix.lower() not in _READERS:
        raise ValueError(f"{path} has none of the endings {', '.join(_READERS)}.")
    try:
        return _READERS[path.suffix.lower()](path)
    except Exception as error:
        raise ValueError(f"{path} can't be read: {first_line(error)}") from error
