"""What `export()` says when it has no model, or one that the runtime can't load."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_nanfix import _upstream
from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.capture import assignments, failures, programs, rewrites, translating
from onnxscript_nanfix.exporting import agreement
from onnxscript_nanfix.passes import validation


class Refusal(torch.onnx.OnnxExporterError):
    """Names the operator, its dtype and the user's line."""


def _place(operator: str, dtypes: list[str], source: str | None) -> str:
    operands = " and ".join(dict.fromkeys(dtypes)) or "numbers"
    return f"{operator} on {operands}, at {source or 'an unknown line'}"


def _of_translation(node: torch.fx.Node, error: BaseException) -> Refusal:
    values: Any = [each.meta.get("val") for each in node.all_input_nodes or [node]]
    dtypes = [str(each.dtype).removeprefix("torch.") for each in values if torch.is_tensor(each)]
    source = _upstream.source_line(node.meta.get("stack_trace"))
    origin = programs.origin(node)[1]
    operator = origin if origin == str(node.target) else f"{origin}, through {node.target},"
    cause = root_cause(error)
    is_missing = "No ONNX function found" in str(cause)
    reason = "neither this library nor torch has a translation" if is_missing else first_line(cause)
    return Refusal(f"Can't export {_place(operator, dtypes, source)}: {reason.rstrip('.')}.")


@contextlib.contextmanager
def naming_the_cause(model: Any) -> Iterator[None]:
    """In place of the exporter's page of advice, or of a list of passes."""
    if reason := failures.beforehand(model):
        raise Refusal(reason)
    try:
        yield
    except translating.Untranslatable as stop:
        raise _of_translation(stop.node, stop) from stop.__cause__
    except torch.onnx.OnnxExporterError as error:
        if isinstance(cause := root_cause(error), assignments.ChangingShape | rewrites.LostLayout):
            raise Refusal(f"Can't export the model: {cause}.") from error
        if reason := failures.explained(model, error):
            raise Refusal(f"{reason}\n\ntorch's own report:\n{error}") from error
        raise
    except agreement.WrongAssumption as error:
        raise Refusal(failures.of_an_assumption(*error.args)) from None
    except agreement.Disagreement as error:
        raise Refusal(
            "Can't export the model: torch.export has captured something else than eager "
            f"computes on the example, since {error}.\nPython may have taken a symbolic size for "
            "no number, as in isinstance(n, int) or a string made from it, or an `except` may "
            "have caught an error of the capture."
        ) from None
    except ir.passes.PassError as error:
        raise Refusal(f"Can't export the model: {first_line(root_cause(error))}") from error


def _described(problem: validation.Invalid) -> str:
    node, place = problem.node, "the model"
    if node is not None:
        dtypes = [value.dtype.numpy().name for value in node.inputs if value and value.dtype]
        operator = (_upstream.recorded_fx_node(node) or ("", node.op_type))[1]
        place = _place(operator, dtypes, _upstream.recorded_source(node))
    return f"{place}: {first_line(problem)}"


def validate(model: ir.Model) -> None:
    try:
        conflict = validation.validate(model)
    except validation.Invalid as problem:
        raise Refusal(f"Can't export {_described(problem)}") from None
    if conflict is not None:
        message = f"ONNX infers another shape than torch for {_described(conflict)}"
        warnings.warn(f"{message} Compare the model with eager, with check().", stacklevel=4)
    if missing := validation.without_a_kernel(model):
        listed = "; ".join(
            f"{', '.join(names)} in {dtype.numpy()}" for dtype, names in missing.items()
        )
        warnings.warn(
            f"ONNX Runtime's CPU provider can't load this model: it has no kernel for {listed}. "
            "The graph keeps its dtypes, which a GPU may take. For the CPU, export in float32, "
            "as with model.float().",
            stacklevel=4,
        )
