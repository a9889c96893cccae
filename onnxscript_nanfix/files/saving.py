"""Writing a model and its data file so that a failure leaves existing files as they were."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx

from onnxscript_nanfix.files import loading, protos

# Runtimes map data from offsets that are multiples of the largest page size.
_ALIGNMENT = 1 << 16


def check_destination(path: Path) -> None:
    """Raise now what saving would raise only after a long export."""
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write the model to {path}: it is a directory.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write the model to {path}: no directory {path.parent}.")


def save_atomically(path: Path, save: Callable[[Path], object]) -> None:
    """Call `save` with a scratch path of the same name, then move what it wrote into place."""
    with tempfile.TemporaryDirectory(prefix=".nanfix-", dir=path.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        save(new / path.name)

        with contextlib.ExitStack() as undo:
            # The model goes last, so that it never refers to data that is not there yet.
            for data in (file for file in list(new.iterdir()) if file.name != path.name):
                destination = path.with_name(data.name)
                if destination.is_file():
                    shutil.copymode(destination, data)
                    os.replace(destination, old / data.name)
                    undo.callback(os.replace, old / data.name, destination)
                os.replace(data, destination)
                undo.callback(destination.unlink)
            if path.exists():
                shutil.copymode(path, new / path.name)
            # Resolved, to write through a symbolic link as a plain save does.
            shutil.move(new / path.name, path.resolve())
            undo.pop_all()


def is_same(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)


def _write(model: onnx.ModelProto, path: Path, data: dict[str, Path]) -> None:
    """Write a model, streaming the given data files into one beside it."""
    if data:
        starts = {}
        with path.with_name(f"{path.name}.data").open("wb") as combined:
            for location, file in data.items():
                alignment = _ALIGNMENT if file.stat().st_size > _ALIGNMENT else 64
                starts[location] = combined.seek(-(-combined.tell() // alignment) * alignment)
                with file.open("rb") as part:
                    shutil.copyfileobj(part, combined)
        for tensor in protos.external_tensors(model):
            location, offset, length = loading.data_span(tensor)
            moved = {
                "location": f"{path.name}.data",
                "offset": starts[location] + offset,
                "length": length,
            }
            # A checksum is that of the whole file, which is now another.
            del tensor.external_data[:]
            for key, value in moved.items():
                tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def save_proto(model: onnx.ModelProto, path: Path, data: dict[str, Path]) -> None:
    save_atomically(path, lambda scratch: _write(model, scratch, data))
