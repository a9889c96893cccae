"""The model and the export options that a command line names."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from onnxscript_nanfix.capture.inputs import Call
from onnxscript_nanfix.files import inputs, programs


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


def load(arguments: argparse.Namespace) -> tuple[Any, Call, list[Call]]:
    """The model, its example, and the calls in the input files."""
    model, *given = programs.load(arguments.model)
    example = Call.of("the example", model, *given)
    calls = [example.with_tensors(str(path), inputs.read(path), model) for path in arguments.inputs]
    return model, example, calls


def export_options(arguments: argparse.Namespace, model: Any, example: Call) -> dict[str, Any]:
    if arguments.stock and (arguments.target or arguments.exact or arguments.assume_finite):
        raise ValueError("--stock can't be combined with --target, --exact or --assume-finite.")
    options = {
        "target": arguments.target,
        "exact": arguments.exact,
        "assume_finite": arguments.assume_finite,
        "opset_version": arguments.opset,
    }
    if arguments.dynamic:
        if isinstance(model, torch.export.ExportedProgram):
            raise ValueError("--dynamic can't change a program that is exported already.")
        tensors = [(i, leaf) for i, leaf in enumerate(example.leaves) if torch.is_tensor(leaf)]
        axes = [(i, axis) for i, leaf in tensors for axis in range(leaf.dim())]
        options["dynamic_shapes"] = example.hinted(model, axes)
    return {name: value for name, value in options.items() if value}
