"""`onnxscript-nanfix export`."""

from __future__ import annotations

import argparse
import json

import torch

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.cli import models
from onnxscript_nanfix.exporting import exporter
from onnxscript_nanfix.files import loading, saving
from onnxscript_nanfix.targets import DEFAULT, get_target


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output
    saving.check_destination(output)
    if len(arguments.inputs) > 1:
        raise ValueError("export takes one --inputs file, which is its example.")
    with models.quietly():
        with loading.files_read() as read:
            model, example, calls = models.load(arguments)
            get_target(arguments.target or DEFAULT)
        saving.refuse_overwriting(output, read, data=True)
        if calls and isinstance(model, torch.export.ExportedProgram):
            raise ValueError("--inputs can't change a program that is exported already.")
        example = calls[0] if calls else example
        if isinstance(model, torch.nn.Module):
            model.eval()
        export = torch.onnx.export if arguments.stock else exporter.export
        program = example.export(export, model, **models.export_options(arguments, model, example))
        saving.save_atomically(output, lambda scratch: program.save(scratch, external_data=True))

    graph = program.model.graph
    inputs, outputs = ([value.name for value in each] for each in (graph.inputs, graph.outputs))
    if arguments.json:
        print(json.dumps({"output": str(output), "inputs": inputs, "outputs": outputs}, indent=2))
    else:
        print(printable(f"Wrote {output} and its .data file: inputs {inputs}, outputs {outputs}."))
    return 0
