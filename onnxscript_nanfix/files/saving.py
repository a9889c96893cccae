"""Writing a model and its data file so that no interruption leaves half of one."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxscript_nanfix.files import loading, protos, readable, scratch

# Runtimes map data from offsets that are multiples of the largest page size.
_ALIGNMENT = 1 << 16
# Runtimes need shapes and other small constants in the graph.
_INLINE = 256


def check_destination(path: Path) -> None:
    """Raise now what saving would raise only after a long export."""
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write the model to {path}: it is a directory.")
    if not (folder := path.resolve().parent).is_dir():
        raise FileNotFoundError(f"Cannot write the model to {path}: no directory {folder}.")
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot write the model to {path}: it is no regular file.")


def _data_paths(path: Path, tag: str = "") -> list[Path]:
    """Where a model's data goes. Through a link, a runtime may look in either folder."""
    real = path.resolve()
    name, namesake = real.name, path.with_name(real.name)
    if namesake.exists() and not is_same(namesake, real):
        name = f"{name}.{path.name}"
    folders = dict.fromkeys([real.parent, path.parent.resolve()])
    return [each / f"{name}{tag}.data" for each in folders]


def _tags(word: str) -> Iterator[str]:
    return (f".{word}{f'-{number}' * (number > 1)}" for number in itertools.count(1))


def _is_unused(path: Path, tag: str) -> bool:
    return not any(map(os.path.lexists, _data_paths(path, tag)))


def unused_tag(path: Path, word: str) -> str:
    """One with which a model's data overwrites no file."""
    return next(tag for tag in _tags(word) if _is_unused(path, tag))


def _own_tag(path: Path) -> str:
    """One with which it overwrites only the data of the model that it replaces."""

    @functools.cache
    def own() -> set[str]:
        try:
            names = loading.data_files(loading.parse(path), path)
        except (OSError, ValueError, *loading.PARSE_ERRORS):
            return set()
        # After an interrupted save, the model reads a copy of its data.
        return {os.path.normpath(each).partition(scratch.PREFIX)[0] for each in names}

    tags = itertools.chain([""], _tags("weights"))
    return next(t for t in tags if _is_unused(path, t) or _data_paths(path, t)[0].name in own())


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


def _publish(graph: Path, data: Path, path: Path, tag: str) -> None:
    """Move a model into place, so that after any step the path holds a whole model.

    While old data is replaced, the graph reads a copy of the new data under a name of its own. A
    hard link would do without the copy, but ONNX refuses to load one.
    """
    model, places, real = loading.parse(graph), _data_paths(path, tag), path.resolve()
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
        with scratch.folder_in(place.parent) as folder:
            _move(Path(shutil.copy(data, folder)), place)
    _move(data, places[0])
    _move(graph, real)
    for place in places:
        # With those that an interrupted save has left.
        for leftover in place.parent.glob(f"{glob.escape(name)}{scratch.PREFIX}*"):
            leftover.unlink()


def save_atomically(path: Path, save: Callable[[Path], object], tag: str = "") -> None:
    """Call `save` with a scratch path of the same name, then move what it wrote into place.

    Args:
        tag: What stands before ".data" in the name of the data file. By default nothing
            does, unless a file of that name belongs to another model.
    """
    with scratch.folder_in(path.resolve().parent) as folder:
        new, data = folder / path.name, folder / f"{path.name}.data"
        save(new)
        if data.exists():
            _publish(new, data, path, tag or _own_tag(path))
        else:
            _move(new, path.resolve())


def is_same(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)


def write_proto(model: onnx.ModelProto, path: Path, data: dict[str, Path]) -> None:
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
            location, offset, length = protos.data_span(tensor)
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


def write_model(model: ir.Model, path: Path, *, external: bool) -> None:
    """The same for an IR, whose weights are streamed from wherever they are."""
    if external:
        data = f"{path.name}.data"
        model = ir.external_data.unload_from_model(
            model.clone(), path.parent, data, size_threshold_bytes=_INLINE
        )
    onnx.save(readable.to_proto(model) if external else readable.with_weights(model), path)
