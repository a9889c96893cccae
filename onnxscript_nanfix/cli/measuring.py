"""`onnxscript-nanfix measure`."""

from __future__ import annotations

import argparse

from rich.console import Console

from onnxscript_nanfix._errors import printable
from onnxscript_nanfix.cli import console
from onnxscript_nanfix.files import loading, saving
from onnxscript_nanfix.measuring.measurement import run_measurement
from onnxscript_nanfix.targets import storage


def run(arguments: argparse.Namespace) -> int:
    with loading.files_read() as read:
        runtime = console.runtime(arguments.runtime)
    if output := arguments.output:
        saving.check_destination(output)
        saving.refuse_overwriting(output, read, data=False)
    with console.progress() as progress:
        target = run_measurement(runtime, progress)
    if arguments.json:
        print(storage.as_text(target), end="")
    else:
        Console(highlight=False).print(target)
    if output:
        target.save(output)
        if not arguments.json:
            print(printable(f"Wrote {output}. Give its path as --target."))
    return 0
