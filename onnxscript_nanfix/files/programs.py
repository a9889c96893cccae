"""Loading a torch model from a .pt2 file, or from the function that makes it."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.files import loading


def _load_program(path: Path) -> tuple[Any, ...]:
    import torch

    loading.require_file(path)
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated or not a .pt2 file.")
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        raise ValueError(f"{path} can't be loaded as a program: {first_line(error)}") from error
    if program.example_inputs is None:
        raise ValueError(f"{path} was saved without its example inputs.")
    return program, *program.example_inputs


def _import(name: str) -> Any:
    if not name.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(name)
    path = Path(name).absolute()
    # As `python file.py` does, so that it finds its neighbours.
    sys.path.insert(0, str(path.parent))
    module_name = path.stem if path.stem.isidentifier() else "_model"
    module_name = f"_{module_name}" if module_name in sys.modules else module_name
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def function(name: str) -> Any:
    """The function that file.py:function or module:function names."""
    where, _, attribute = name.rpartition(":")
    if where.endswith(".py"):
        loading.require_file(Path(where))
    with _blaming(name):
        return getattr(_import(where), attribute)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ValueError(f"{name} failed: {type(error).__name__}: {first_line(error)}") from error


def load(name: str) -> tuple[Any, ...]:
    """The model, its example's arguments, and perhaps its keywords."""
    import torch

    if name.lower().endswith(".pt2"):
        return _load_program(Path(name))
    where, _, attribute = name.rpartition(":")
    if not where or not attribute.isidentifier():
        raise ValueError(f"{name!r} is none of file.py:factory, module:factory and file.pt2.")
    factory = function(name)
    with _blaming(name):
        made = factory()
    models = torch.nn.Module | torch.export.ExportedProgram
    if not (isinstance(made, tuple | list) and len(made) in (2, 3) and isinstance(made[0], models)):
        raise ValueError(f"{name} must return (model, args) or (model, args, kwargs).")
    return tuple(made)
