"""`onnxscript-nanfix float16`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.cli import console
from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.report import listed
from onnxscript_nanfix.files import inputs, loading, saving
from onnxscript_nanfix.float16.converting import Conversion, Settings, convert
from onnxscript_nanfix.float16.loading import failure


def _save(done: Conversion, path: Path, *, external: bool, in_place: bool) -> None:
    def write(scratch: Path) -> None:
        saving.write_model(done.model, scratch, external=external)
        stored = loading.load_proto(scratch)
        if done.example is None or (scratch.suffix == ".onnx" and not external):
            return  # The runtime lacks a kernel, or has run these very bytes.
        if cause := failure(loading.as_ir(stored, scratch), done.example):
            raise ValueError(f"Nothing was written, since the result doesn't run: {cause}")

    # The float32 weights stay where they are.
    saving.save_atomically(path, write, saving.unused_tag(path, "float16") if in_place else "")


def run(arguments: argparse.Namespace) -> int:
    tolerance = Tolerance(arguments.rtol, arguments.atol)
    settings = Settings(tolerance, arguments.keep, arguments.io_types)
    proto = loading.load_proto(arguments.model)
    data = loading.data_files(proto, arguments.model)
    with loading.files_read() as read:
        given = inputs.read_arrays(arguments.inputs)
    written = console.destination(arguments, data, also_read=read)
    with console.progress(in_a_pipe=True) as progress:
        done = convert(loading.as_ir(proto, arguments.model), given, settings, progress)
        if written := None if arguments.dry_run or done.is_idle else written:
            progress(f"writing {written}")
            _save(done, written, external=bool(data), in_place=arguments.in_place)
    if written and data and arguments.in_place:
        done.notes.append(f"The old weights are still in {listed(list(data))}.")
    if arguments.json:
        report = {
            "output": written and str(written),
            "float32": [
                {"op_type": op, "node": node, "reason": why} for op, node, why in done.kept
            ],
            "matrix_work_in_float16": done.share,
            "lowest_cosine": done.cosine,
            "notes": [*done.notes, *done.shortfalls],
        }
        print(json.dumps(report, indent=2))
    else:
        print(*map(printable, done.lines() + [f"Wrote {written}."] * bool(written)), sep="\n")
    return int(done.is_idle)
