"""`onnxscript-nanfix diagnose`."""

from __future__ import annotations

import argparse
import re

from onnxscript_nanfix.cli import console
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.diagnosing import references
from onnxscript_nanfix.diagnosing.diagnosis import run_diagnosis
from onnxscript_nanfix.files import inputs, loading


def run(arguments: argparse.Namespace) -> int:
    runtime, model = console.runtime(arguments.runtime), loading.load_model(arguments.model)
    tolerance, reference = Tolerance(arguments.rtol, arguments.atol), arguments.reference
    if reference and re.search(r":\w+$", reference):
        reference = console.runtime(reference)
    with console.progress(in_a_pipe=True) as progress:
        given = inputs.read_arrays(arguments.inputs)
        report = run_diagnosis(
            model, given, runtime, references.loaded(reference), tolerance, progress
        )
    return console.show(report, as_json=arguments.json)
