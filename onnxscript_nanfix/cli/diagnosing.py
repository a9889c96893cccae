"""`onnxscript-nanfix diagnose`."""

from __future__ import annotations

import argparse

from onnxscript_nanfix.cli import console
from onnxscript_nanfix.files import inputs, loading
from onnxscript_nanfix.precision.diagnosing import run_diagnosis


def run(arguments: argparse.Namespace) -> int:
    runtime, model = console.runtime(arguments.runtime), loading.load_model(arguments.model)
    with console.progress() as progress:
        report = run_diagnosis(model, inputs.read_arrays(arguments.inputs), runtime, progress)
    return console.show(report, as_json=arguments.json)
