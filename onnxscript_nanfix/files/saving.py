"""Writing a model and its data file so that no interruption leaves half of one."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxscript_nanfix.files import loading, protos

# Runtimes map data from offsets that are multiples of the largest page size.
_ALIGNMENT = 1 << 16
_SCRATCH = ".nanfix-"


def check_destination(path: Path) -> None:
    """Raise now what saving would raise only after a long export."""
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write the model to {path}: it is a directory.")
    if not (folder := path.resolve().parent).is_dir():
        raise FileNotFoundError(f"Cannot write the model to {path}: no directory {folder}.")
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot write the model to {path}: it is no regular file.")


def _data_paths(path: Path) -> list[Path]:
    """Where a model's data goes. Through a link, a runtime may look in either folder."""
    real = path.resolve()
    name, namesake = real.name, path.with_name(real.name)
    if namesake.exists() and not is_same(namesake, real):
        name = f"{name}.{path.name}"
    return [each / f"{name}.data" for each in dict.fromkeys([real.parent, path.parent.resolve()])]


def refuse_overwriting(path: Path, read: Iterable[Path], *, data: bool, advice: str = "") -> None:
    written = [each for each in (path, *(_data_paths(path) if data else ())) if each.exists()]
    for source in read if written else ():
        if any(is_same(each, source) for each in written):
            raise ValueError(
                f"Writing {path} would overwrite {source}, which this command reads. "
                f"Choose another output{advice}."
            )


def _move(new: Path, destination: Path) -> None:
    if destination.is_file():
        shutil.copymode(destination, new)
    os.replace(new, destination)


def _write_graph(model: onnx.ModelProto, path: Path, data_name: str) -> None:
    for tensor in protos.external_tensors(model):
        next(entry for entry in tensor.external_data if entry.key == "location").value = data_name
    onnx.save(model, path)


def _publish(graph: Path, data: Path, path: Path) -> None:
    """Move a model into place, so that after any step the path holds a whole model.

    While old data is replaced, the graph reads a copy of the new data under a name of its own. A
    hard link would do without the copy, but ONNX refuses to load one.
    """
    model, places, real = loading.parse(graph), _data_paths(path), path.resolve()
    name = places[0].name
    if real.exists() and any(place.exists() for place in places):
        interim = f"{name}{graph.parent.name}"
        with contextlib.ExitStack() as undo:
            for place in places:
                undo.callback(place.with_name(interim).unlink, missing_ok=True)
                shutil.copyfile(data, place.with_name(interim))
            _write_graph(model, graph, interim)
            undo.pop_all()
        _move(graph, real)
    _write_graph(model, graph, name)
    for place in places[1:]:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=place.parent) as scratch:
            _move(Path(shutil.copy(data, scratch)), place)
    _move(data, places[0])
    _move(graph, real)
    for place in places:
        # With those that an interrupted save has left.
        for leftover in place.parent.glob(f"{glob.escape(name)}{_SCRATCH}*"):
            leftover.unlink()


def save_atomically(path: Path, save: Callable[[Path], object]) -> None:
    """Call `save` with a scratch path of the same name, then move what it wrote into place."""
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=path.resolve().parent) as scratch:
        new, data = Path(scratch, path.name), Path(scratch, f"{path.name}.data")
        save(new)
        if data.exists():
            _publish(new, data, path)
        else:
            _move(new, path.resolve())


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
    onnx.save(model, path)


def save_proto(model: onnx.ModelProto, path: Path, data: dict[str, Path]) -> None:
    save_atomically(path, lambda scratch: _write(model, scratch, data))


def save_model(model: ir.Model, path: Path, *, external: bool) -> None:
    data = f"{path.name}.data" if external else None
    save_atomically(path, lambda scratch: ir.save(model, scratch, external_data=data))
