"""Reading an ONNX file, with one clear error for each way in which it can be bad."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.parser
import onnx_ir as ir
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnxscript_nanfix.files import protos, readable, soundness

AnyModel = onnx.ModelProto | ir.Model | str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
PARSE_ERRORS = (
    *(DecodeError, json_format.ParseError, text_format.ParseError),
    *(onnx.parser.ParseError, UnicodeDecodeError),
)


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(
                f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
            )


def require_file(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory, not a file.")
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty.")
    _refuse_lfs_pointer(path)


def _check_data(path: Path, tensor: onnx.TensorProto) -> None:
    location, offset, length = protos.data_span(tensor)
    data = path.parent / location
    # A cache such as Hugging Face's links the model and its data into one other folder.
    folders = (path.parent.resolve(), path.resolve().parent)
    if os.path.isabs(location) or not any(data.resolve().is_relative_to(each) for each in folders):
        raise ValueError(f"{path} refers to data outside its folder: {location!r}.")
    if not data.is_file():
        raise FileNotFoundError(f"{path} needs the external data {location!r}, which is missing.")
    _refuse_lfs_pointer(data)
    if data.stat().st_size < offset + length:
        raise ValueError(f"The external data file {data} is truncated.")


def parse(path: Path) -> onnx.ModelProto:
    """Read a model in the format that its ending stands for, as `onnx.load` does."""
    kind = onnx.serialization.registry.get_format_from_file_extension(path.suffix) or "protobuf"
    contents = path.read_bytes()
    # Version 0.1.0 wrote binary under any ending. That starts with the tag of the IR version.
    if kind == "protobuf" or contents.startswith(b"\x08"):
        return onnx.load_model_from_string(contents)
    return onnx.load_model_from_string(contents.decode("utf-8-sig"), kind)


def load_proto(path: Path) -> onnx.ModelProto:
    """Load a model, leaving its external data on disk."""
    require_file(path)
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(f"{path} is not an ONNX model: it is larger than protobuf's 2 GB.")
    try:
        proto = parse(path)
    except PARSE_ERRORS as error:
        raise ValueError(
            f"{path} is truncated, is not an ONNX model, or has subgraphs that nest more than "
            f"{protos.MAX_NESTING} deep."
        ) from error
    # A file that ends between two fields still parses.
    if not (proto.HasField("graph") and proto.opset_import):
        raise ValueError(f"{path} is truncated or not an ONNX model: it has no graph or no opset.")
    for tensor in protos.external_tensors(proto):
        _check_data(path, tensor)
    soundness.check(proto, str(path))
    return proto


def load_model(path: str | os.PathLike[str]) -> ir.Model:
    return as_ir(load_proto(Path(path)), Path(path))


def as_ir(model: object, path: Path | None = None) -> ir.Model:
    """A model in any of the forms that users have it in. `path` is where a proto came from."""
    if isinstance(model, str | os.PathLike):
        return load_model(model)
    if isinstance(model, ir.Model):
        return model
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"onnx_model must be a model or a path, not {type(model).__name__}.")
    if path is None:
        soundness.check(model)
    folder = "" if path is None else str(path.parent.absolute())
    return readable.from_proto(readable.with_names_as_text(model), folder)


def data_files(model: onnx.ModelProto, path: Path) -> dict[str, Path]:
    locations = (protos.data_span(tensor)[0] for tensor in protos.external_tensors(model))
    return {location: path.parent / location for location in locations}


@contextlib.contextmanager
def files_read() -> Iterator[set[Path]]:
    """Collects the files that Python opens or has imported, among them a factory's own weights."""
    found: set[Path] = set()
    listening = True

    def hook(event: str, args: tuple[object, ...]) -> None:
        if listening and event == "open" and isinstance(args[0], str | os.PathLike):
            found.add(Path(args[0]).absolute())

    # A hook can't be removed, only silenced.
    sys.addaudithook(hook)
    try:
        yield found
    finally:
        listening = False
        sources = (
            vars(module).get("__file__")
            for module in list(sys.modules.values())
            if inspect.ismodule(module)
        )
        found.update(Path(each) for each in sources if isinstance(each, str))
