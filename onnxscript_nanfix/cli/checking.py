"""`onnxscript-nanfix check`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from onnxscript_nanfix.checking import checker, ignoring
from onnxscript_nanfix.cli import console, models
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.report import Report
from onnxscript_nanfix.files import loading, saving


def _check(arguments: argparse.Namespace, progress: Callable[[str], None]) -> Report:
    runtime, tolerance = (
        console.runtime(arguments.runtime),
        Tolerance(arguments.rtol, arguments.atol),
    )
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
    if arguments.onnx and arguments.assume_finite:
        raise ValueError("--onnx can't be combined with --assume-finite, which the file records.")
    with console.progress() as progress, models.quietly(), loading.files_read() as read:
        report = _check(arguments, progress)
    status = console.show(report, as_json=arguments.json)
    if arguments.reproductions:
        _save_reproductions(report, arguments.reproductions, read)
    return status
