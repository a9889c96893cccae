"""`onnxscript-nanfix float16`."""

from __future__ import annotations

import argparse
import json

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.cli import console
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.files import inputs, loading, saving
from onnxscript_nanfix.float16.converting import convert


def run(arguments: argparse.Namespace) -> int:
    tolerance = Tolerance(arguments.rtol, arguments.atol)
    proto = loading.load_proto(arguments.model)
    data = loading.data_files(proto, arguments.model)
    with loading.files_read() as read:
        given = inputs.read_arrays(arguments.inputs)
    written = console.destination(arguments, data, also_read=read)
    with console.progress() as progress:
        done = convert(loading.as_ir(proto, arguments.model), given, tolerance, progress)
        if written := None if arguments.dry_run else written:
            progress(f"writing {written}")
            saving.save_model(done.model, written, external=bool(data))
    if arguments.json:
        report = {
            "output": written and str(written),
            "float32": [
                {"op_type": op, "node": node, "reason": why} for op, node, why in done.kept
            ],
            "matrix_work_in_float16": done.share,
            "lowest_cosine": done.cosine,
        }
        print(json.dumps(report, indent=2))
    else:
        print(*map(printable, done.lines() + [f"Wrote {written}."] * bool(written)), sep="\n")
    return 0
