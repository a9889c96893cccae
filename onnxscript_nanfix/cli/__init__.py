"""The `onnxscript-nanfix` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from onnxscript_nanfix import _upstream
from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.cli.streams import forgiving_streams

_TARGET_HELP = (
    "onnxruntime (the default), cuda, onnxruntime-web, webgpu, openvino, tvm, tract, portable for "
    "all of them, or a file that measure wrote"
)
_RUNTIME_HELP = (
    "onnxruntime, strict, onnxruntime-web, webgpu, openvino, tvm, tract, a provider of ONNX "
    "Runtime, or file.py:function (default: %(default)s)"
)
_FINITE_HELP = "take float inputs for finite, and nothing for overflowing, and guard only the rest"
_MODEL_HELP = (
    "file.py:factory or module:factory, a function that returns (model, args) or "
    "(model, args, kwargs); or a .pt2 file. Either is code that you must trust"
)


def _add_model_and_inputs(
    parser: argparse.ArgumentParser, kind: type, model: str, inputs: str
) -> None:
    # --inputs takes all the paths after it, so `_parse` may have to take the model back from it.
    parser.add_argument("model", type=kind, help=model).required = False
    parser.add_argument(
        "--inputs", nargs="+", action="append", default=[], metavar="FILE", help=inputs
    )
    parser.set_defaults(kind=kind, parser=parser)


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_and_inputs(
        parser,
        str,
        _MODEL_HELP,
        ".npz, .npy, .safetensors or .pt files: for check further inputs, for export the example",
    )
    parser.add_argument("--stock", action="store_true", help="use torch's exporter, with no fixes")
    parser.add_argument("--target", help=_TARGET_HELP)
    parser.add_argument(
        "--exact", action="store_true", help="mend last digits too, at a cost in speed"
    )
    parser.add_argument("--assume-finite", action="store_true", help=_FINITE_HELP)
    parser.add_argument("--opset", type=int, help="the ONNX opset (default: torch's)")
    parser.add_argument("--dynamic", action="store_true", help="make axes dynamic where possible")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_file_arguments(parser: argparse.ArgumentParser, inputs: str) -> None:
    formats = ".npz, .npy or .safetensors files, or folders of .npy, .npz or test_data_set"
    _add_model_and_inputs(parser, Path, "an .onnx file", f"{inputs}: {formats}")


def _add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to write")
    parser.add_argument("--in-place", action="store_true", help="overwrite the model")
    parser.add_argument("--dry-run", action="store_true", help="only report, and write nothing")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_tolerances(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rtol", type=float, help="the relative tolerance (default: by dtype)")
    parser.add_argument("--atol", type=float, help="the absolute tolerance (default: by magnitude)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnxscript-nanfix",
        description="Export PyTorch models to ONNX without changing their answers.",
        epilog="Exit status: 0 for success or a match, 1 for findings, 2 for an error.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="print the fixes").set_defaults(module="listing")

    export = commands.add_parser("export", help="export a model")
    export.set_defaults(module="exporting")
    _add_model_arguments(export)
    export.add_argument(
        "-o", "--output", "--onnx", type=Path, required=True, metavar="FILE", help="where to write"
    )

    check = commands.add_parser("check", help="compare an export with eager, and place its faults")
    check.set_defaults(module="checking")
    _add_model_arguments(check)
    check.add_argument(
        "--onnx", type=Path, metavar="FILE", help="check this file, not a new export"
    )
    check.add_argument("--runtime", default="onnxruntime", help=_RUNTIME_HELP)
    _add_tolerances(check)
    check.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="accept the findings of a fix or an operator, or leave out a kind of edge input: "
        "zeros, magnitudes, nan, inf, padding, tokens or shapes (may be repeated)",
    )
    check.add_argument("--seed", type=int, default=0, help="chooses where values are planted")
    check.add_argument(
        "--reproductions", type=Path, metavar="DIR", help="write a script for each finding here"
    )

    repair = commands.add_parser("repair", help="replace the nodes that a runtime gets wrong")
    repair.set_defaults(module="repairing")
    repair.add_argument("model", type=Path, help="an .onnx file of opset 7 or later")
    _add_output_arguments(repair)
    repair.add_argument("--target", default="onnxruntime", help=_TARGET_HELP)
    repair.add_argument(
        "--exact", action="store_true", help="mend last digits too, at a cost in speed"
    )
    repair.add_argument("--assume-finite", action="store_true", help=_FINITE_HELP)

    diagnose = commands.add_parser(
        "diagnose", help="name the node at which a file goes wrong, or departs from another"
    )
    diagnose.set_defaults(module="diagnosing")
    _add_file_arguments(diagnose, "inputs (default: one made up from the signature)")
    diagnose.add_argument("--runtime", default="strict", help=_RUNTIME_HELP)
    diagnose.add_argument(
        "--reference",
        metavar="FILE_OR_RUNTIME",
        help="another .onnx file, or another runtime (default: the model in wider floats)",
    )
    _add_tolerances(diagnose)
    diagnose.add_argument("--json", action="store_true", help="print the result as JSON")

    float16 = commands.add_parser(
        "float16", help="convert to float16, but for what must stay float32"
    )
    float16.set_defaults(module="converting")
    _add_file_arguments(float16, "typical inputs, to calibrate on")
    _add_output_arguments(float16)
    float16.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="NODE",
        help="a node that must stay float32: its name, its operator, or a pattern such as "
        "'/head/*' (may be repeated)",
    )
    float16.add_argument(
        "--io-types",
        choices=("keep", "float16"),
        default="keep",
        help="whether the inputs and outputs keep their types (the default) or become float16",
    )
    _add_tolerances(float16)

    measure = commands.add_parser("measure", help="find what a runtime gets wrong on this machine")
    measure.set_defaults(module="measuring")
    measure.add_argument("--runtime", default="onnxruntime", help=_RUNTIME_HELP)
    measure.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the target here")
    measure.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    arguments = _parser().parse_args(argv)
    groups = getattr(arguments, "inputs", [])
    if hasattr(arguments, "parser") and arguments.model is None:
        if not (longer := [each for each in groups if len(each) > 1]):
            arguments.parser.error("the following arguments are required: model")
        arguments.model = arguments.kind(longer[-1].pop())
    arguments.inputs = [Path(each) for group in groups for each in group]
    return arguments


def _run(arguments: argparse.Namespace) -> int:
    try:
        # Imported only now, so that --help answers at once.
        with _upstream.required():
            command = importlib.import_module(f"{__name__}.{arguments.module}")
        return int(command.run(arguments))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = first_line(error)
        if type(error).__module__.startswith("torch.onnx"):
            # The exporter's own message is a page of advice. The cause is at the bottom.
            message = f"The export failed: {first_line(root_cause(error))}"
        print(f"onnxscript-nanfix: {message}", file=sys.stderr)
        return 2


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # Names in a model need not fit the encoding.
    with forgiving_streams():
        return _run(arguments)
