"""Reading a model's inputs from a file, without running any pickle in it."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from onnxscript_nanfix import _loading, _upstream
from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.checking.inputs import Call, leaf_names


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _read_numpy(path: Path) -> Any:
    with path.open("rb") as file:
        if not (file.read(6) == np.lib.format.MAGIC_PREFIX or zipfile.is_zipfile(file)):
            raise ValueError("it is truncated or of another format")
        file.seek(0)
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _from_numpy(loaded)
        # np.savez(file, a, b) calls its arrays arr_0 and arr_1.
        unnamed = [f"arr_{position}" for position in range(len(loaded.files))]
        if set(loaded.files) == set(unnamed):
            return [_from_numpy(loaded[name]) for name in unnamed]
        return {name: _from_numpy(loaded[name]) for name in loaded.files}


def _read_torch(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it is damaged, or holds objects that only pickle could load") from error


def _read_safetensors(path: Path) -> Any:
    return safetensors.torch.load(path.read_bytes())


_READERS = {
    ".npz": _read_numpy,
    ".npy": _read_numpy,
    ".safetensors": _read_safetensors,
    ".pt": _read_torch,
    ".pth": _read_torch,
}


def read(path: Path, example: Call, model: Any) -> Call:
    """The example, with its tensors replaced by those in a file: by name, or else in order."""
    _loading.require_file(path)
    if path.suffix.lower() not in _READERS:
        raise ValueError(f"{path} has none of the endings {', '.join(_READERS)}.")
    try:
        contents = _READERS[path.suffix.lower()](path)
    except Exception as error:
        raise ValueError(f"{path} can't be read: {first_line(error)}") from error

    names = example.names(model)
    wanted = {names[i]: i for i, leaf in enumerate(example.leaves) if torch.is_tensor(leaf)}
    if isinstance(contents, Mapping):
        leaves = zip(
            leaf_names(contents), _upstream.pytree().tree_leaves(dict(contents)), strict=True
        )
        given = {name: leaf for name, leaf in leaves if name in wanted or torch.is_tensor(leaf)}
        if given.keys() != wanted.keys():
            raise ValueError(
                f"{path} has the inputs {list(given)}, but the model takes {list(wanted)}."
            )
    else:
        tensors = [
            leaf for leaf in _upstream.pytree().tree_leaves(contents) if torch.is_tensor(leaf)
        ]
        if len(tensors) != len(wanted):
            raise ValueError(
                f"{path} has {len(tensors)} tensors, but the model takes {list(wanted)}."
            )
        given = dict(zip(wanted, tensors, strict=True))
    call = example.with_leaves(str(path), {wanted[name]: given[name] for name in wanted})
    return call.like(example, model)
