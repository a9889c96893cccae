"""Reading a model's inputs from a file, without running any pickle in it."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import safetensors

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
    # From the raw entries, since the package's own reader for NumPy has no bfloat16.
    return {
        name: np.frombuffer(
            entry["data"], ir.DataType.from_short_name(_short(entry["dtype"])).numpy()
        )
        .reshape(entry["shape"])
        .copy()
        for name, entry in safetensors.deserialize(path.read_bytes())
    }


def _short(dtype: str) -> str:
    return "b8" if dtype == "BOOL" else dtype.lower()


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


class Folder(dict[str, np.ndarray]):
    """By their stems, .npy files: the inputs of one sample, or the samples of one input."""


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """With 10 after 9."""
    return sorted(paths, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(20), each.name))


def _read_test_data(folder: Path) -> Any:
    files = _in_order(folder.glob("input_*.pb"))
    try:
        tensors = [onnx.load_tensor(each) for each in files]
        arrays = [onnx.numpy_helper.to_array(each, str(folder)) for each in tensors]
    except Exception as error:
        raise ValueError(f"{folder} can't be read: {first_line(error)}") from error
    # As in ONNX's own test runner, they go by order unless each has a name.
    names = [each.name for each in tensors]
    return dict(zip(names, arrays, strict=True)) if all(names) else arrays


def _read_folder(folder: Path) -> dict[str, Any]:
    visible = _in_order(each for each in folder.iterdir() if not each.name.startswith("."))
    found = read_arrays(
        each
        for each in visible
        if (each.match("test_data_set*") if each.is_dir() else each.suffix.lower() == ".npz")
    )
    if arrays := [each for each in visible if each.suffix.lower() == ".npy"]:
        found[str(folder)] = Folder((each.stem, read(each)) for each in arrays)
    if any(folder.glob("input_*.pb")):
        found[str(folder / "input_*.pb" if arrays else folder)] = _read_test_data(folder)
    if not found:
        raise ValueError(
            f"{folder} has no .npy, .npz or input_*.pb files, and no test_data_set folders."
        )
    return found


def read_arrays(paths: Iterable[Path]) -> dict[str, Any]:
    """By a label, the contents of files and of folders."""
    found: dict[str, Any] = {}
    for path in paths:
        found |= _read_folder(path) if path.is_dir() else {str(path): read(path)}
    return found
