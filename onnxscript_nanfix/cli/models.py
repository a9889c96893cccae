"""The model and the export options that a command line names."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import io
import logging
import os
import sys
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from onnxscript_nanfix import _loading
from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.checking.inputs import Call


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep torch's logs, its graph dumps and a model's prints out of the result."""
    logging.disable(logging.CRITICAL)
    try:
        sink = io.StringIO()
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _load_program(path: Path) -> tuple[Any, Call]:
    _loading.require_file(path)
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated or not a .pt2 file.")
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        raise ValueError(f"{path} can't be loaded as a program: {first_line(error)}") from error
    if program.example_inputs is None:
        raise ValueError(f"{path} was saved without its example inputs.")
    args, kwargs = program.example_inputs
    return program, Call("the example", tuple(args), dict(kwargs))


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


def load(name: str) -> tuple[Any, Call]:
    """The model and its example."""
    if name.lower().endswith(".pt2"):
        return _load_program(Path(name))
    where, _, function = name.rpartition(":")
    if not where or not function.isidentifier():
        raise ValueError(f"{name!r} is none of file.py:factory, module:factory and file.pt2.")
    if where.endswith(".py"):
        _loading.require_file(Path(where))
    try:
        made = getattr(_import(where), function)()
    except (Exception, SystemExit) as error:
        raise ValueError(f"{name} failed: {type(error).__name__}: {first_line(error)}") from error
    models = torch.nn.Module | torch.export.ExportedProgram
    if not (isinstance(made, tuple | list) and len(made) in (2, 3) and isinstance(made[0], models)):
        raise ValueError(f"{name} must return (model, args) or (model, args, kwargs).")
    return made[0], Call.of("the example", *made)


def export_options(arguments: argparse.Namespace, model: Any, example: Call) -> dict[str, Any]:
    if arguments.stock and (arguments.target or arguments.exact):
        raise ValueError("--stock can't be combined with --target or --exact.")
    options = {
        "target": arguments.target,
        "exact": arguments.exact,
        "opset_version": arguments.opset,
    }
    if arguments.dynamic:
        if isinstance(model, torch.export.ExportedProgram):
            raise ValueError("--dynamic can't change a program that is exported already.")
        tensors = [(i, leaf) for i, leaf in enumerate(example.leaves) if torch.is_tensor(leaf)]
        axes = {i: range(leaf.dim()) for i, leaf in tensors}
        options["dynamic_shapes"] = example.dynamic_shapes(model, axes)
    return {name: value for name, value in options.items() if value}
