"""The `onnxscript-nanfix` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from onnxscript_nanfix import _upstream


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnxscript-nanfix",
        description="Export PyTorch models to ONNX without changing their answers.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="print the fixes").set_defaults(module="listing")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        # Imported only now, so that --help answers at once.
        with _upstream.required():
            command = importlib.import_module(f"{__name__}.{arguments.module}")
        return int(command.run(arguments))
    except _upstream.UnsupportedVersionError as error:
        print(f"onnxscript-nanfix: {error}", file=sys.stderr)
        return 2
