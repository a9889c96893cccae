"""`onnxscript-nanfix check`."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.checking import checker, ignoring
from onnxscript_nanfix.cli import models
from onnxscript_nanfix.comparing.report import Report
from onnxscript_nanfix.comparing.tolerances import Tolerance
from onnxscript_nanfix.files import loading, saving
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    console = Console(file=sys.stderr)
    if not console.is_terminal:
        # Not `disable=True`, with which older versions of Rich still print an empty line.
        yield lambda _step: None
        return
    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as progress:
        task = progress.add_task("loading the model")
        yield lambda step: progress.update(task, description=printable(step))


def _check(arguments: argparse.Namespace, progress: Callable[[str], None]) -> Report:
    runtime, tolerance = OnnxRuntime(arguments.provider), Tolerance(arguments.rtol, arguments.atol)
    ignore = ignoring.names(name for each in arguments.ignore for name in each.split(","))
    settings = checker.Settings(runtime, tolerance, arguments.seed, ignore, progress)
    model, example, further = models.load(arguments)
    options = models.export_options(arguments, model, example)
    onnx_model = arguments.onnx
    if arguments.stock:
        progress("exporting")
        if isinstance(model, torch.nn.Module):
            model.eval()
        onnx_model = example.export(torch.onnx.export, model, **options)
        options = {name: value for name, value in options.items() if name == "dynamic_shapes"}
    return checker.run_check(model, example, further, onnx_model, settings, options)


def _save_reproductions(report: Report, folder: Path, read: set[Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, finding in enumerate(report.findings, 1):
        path = folder / f"finding_{number}.py"
        saving.refuse_overwriting(path, read, data=False)
        try:
            finding.save_reproduction(path)
        except ValueError as error:
            print(f"Finding {number}: {error}", file=sys.stderr)


def run(arguments: argparse.Namespace) -> int:
    if arguments.onnx and any(
        (arguments.stock, arguments.target, arguments.exact, arguments.opset)
    ):
        raise ValueError("--onnx can't be combined with --stock, --target, --exact or --opset.")
    with _progress() as progress, models.quietly(), loading.files_read() as read:
        report = _check(arguments, progress)
    if arguments.json:
        print(report.to_json())
    else:
        Console(highlight=False).print(report, soft_wrap=True)
    if arguments.reproductions:
        _save_reproductions(report, arguments.reproductions, read)
    return 0 if report.ok else 1 if report.findings else 2
