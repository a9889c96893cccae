"""Calls that an older torch can't export, with our table or without it."""

import torch

from e2e.harness import Function, dynamic_shapes, export_program, expressions

# Torch 2.11 stops before any translation runs: on the first three where it promotes a dtype, and on
# the others with dynamic shapes.
SUSPECTS = ("true_divide", "isfinite", "torch.where", "glu", "aten._unique")


def _stock_exports(call, args, dynamic):
    model = Function(expressions([call], " ".join("xy"[: len(args)])))
    try:
        export_program(
            model, args, "stock", dynamic_shapes=dynamic_shapes(args) if dynamic else None
        )
    except torch.onnx.OnnxExporterError:
        return False
    return True


def exportable(calls, args, *, dynamic=False):
    """The calls, less the suspects on which the stock exporter is seen to fail."""
    if torch.__version__ >= "2.13":
        return calls
    return [
        call
        for call in calls
        if not any(name in call for name in SUSPECTS) or _stock_exports(call, args, dynamic)
    ]
