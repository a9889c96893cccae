"""What to tell the user when a model can't be captured: the line, the cause and the way out."""

from __future__ import annotations

import datetime
import re
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, UnsupportedOperatorException
from torch.ao.quantization import FakeQuantize, FixedQParamsFakeQuantize
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.onnx._internal.exporter import _core, _reporting
from torch.onnx._internal.exporter._errors import ConversionError, TorchExportError

from onnxscript_nanfix import _upstream
from onnxscript_nanfix._errors import first_line, printable, root_cause
from onnxscript_nanfix.capture import frames, markers
from onnxscript_nanfix.capture.inputs import has_values

OLD_ROUTE = (
    "the route through the old exporter: torch.onnx.export(..., dynamo=False), then "
    "`onnxscript-nanfix repair`, then `onnxscript-nanfix check --onnx`"
)


def _place(name: str) -> str:
    return f"its submodule {printable(name)!r}" if name else "it"


def _modules(model: Any) -> Iterable[tuple[str, Any]]:
    return model.named_modules() if isinstance(model, torch.nn.Module) else ()


def _is_observing(module: Any) -> bool:
    if not isinstance(module, FakeQuantize) or isinstance(module, FixedQParamsFakeQuantize):
        return False
    return has_values(module.observer_enabled) and bool(module.observer_enabled)


def beforehand(model: Any) -> str | None:
    """Why there is no use in trying."""
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return (
            f"Can't export the model: it is TorchScript. Export the original, or take {OLD_ROUTE}."
        )
    is_program = isinstance(model, torch.export.ExportedProgram)
    if is_program and (node := markers.unrecorded_branch(model)):
        line = _upstream.source_line(node.meta.get("stack_trace")) or "an unknown line"
        return (
            f"Can't export the program: it has followed a branch on values at {line}, and doesn't "
            "say which way, as after draft_export in torch 2.11. Export the model itself."
        )
    for name, module in _modules(model):
        if _is_observing(module):
            return (
                f"Can't export the model: {_place(name)} is a FakeQuantize whose observer is on, "
                "so each call would change its scale. First call "
                "model.apply(torch.ao.quantization.disable_observer)."
            )
    return None


def _of_modules(model: Any) -> str | None:
    for name, module in _modules(model):
        if re.match(
            r"torch\.ao\.nn(\.intrinsic)?\.quantized\.(?!reference|modules\.func)",
            type(module).__module__,
        ):
            return (
                f"Can't export the model: {_place(name)} is already converted to int8, which "
                "torch.export can't capture. Export it as it was before convert(), with its "
                "FakeQuantize modules, or export the float model and quantize the file with "
                "onnxruntime.quantization."
            )
        if isinstance(module, torch.jit.ScriptModule):
            return (
                f"Can't export the model: {_place(name)} is TorchScript, which torch.export can't "
                f"capture. Put the original module in its place, or take {OLD_ROUTE}."
            )
    return None


def _known_cause(error: BaseException) -> tuple[str, str] | None:
    """With the rewrite that would work."""
    text = str(error)
    if isinstance(error, GuardOnDataDependentSymNode) and re.search(r"expression \(?zuf", text):
        return (
            "Python takes a float out of a tensor, as with float(x) or math.sqrt(x)",
            "Keep it a tensor, and use torch's own functions on it",
        )
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        return (
            "an operator needs to know a size or a number that depends on the data",
            "State what you know of it, as in torch._check(n > 0), or keep the size fixed and use "
            "a mask with torch.where",
        )
    if ".numpy()" in text or "data pointer" in text:
        return (
            "a tensor leaves torch, for NumPy or another library",
            "Write this step with torch's operators, or move it before or after the model",
        )
    if found := re.search(
        r"Found <class '([\w.<>]+)'> in output|Unsupported input type <class '([\w.<>]+)'>", text
    ):
        return (
            f"torch doesn't know which tensors a {found[1] or found[2]} holds",
            "Use a tuple, a list or a dict, or call torch.export.register_dataclass on its class",
        )
    if isinstance(error, UnsupportedOperatorException) or "fake impl" in text.lower():
        return (
            f"an operator doesn't tell the shape of its result ({first_line(error).rstrip('.')})",
            "Give it one with torch.library.register_fake, and a translation in "
            "custom_translation_table",
        )
    return None


def is_eagers(error: BaseException) -> bool:
    """Whether a capture has stopped at something that eager rejects too."""
    cause = root_cause(error)
    is_ordinary = type(cause) in (RuntimeError, IndexError, ValueError, ZeroDivisionError)
    return frames.is_refusal(error) or (is_ordinary and _known_cause(cause) is None)


def of_an_assumption(line: str | None) -> str:
    return (
        f"Can't capture the model at {line or 'an unknown line'}: torch has assumed what can't "
        "hold of a size that depends on the data, such as that it is not broadcast.\n"
        "State that size with torch._check, or expand the tensor yourself."
    )


def explained(model: Any, error: BaseException) -> str | None:
    """None for an error that is not the capture's."""
    if (text := str(root_cause(error))).startswith("Runtime assertion failed"):
        return of_an_assumption(_upstream.source_line(text))
    if not isinstance(error, TorchExportError):
        return None
    if reason := _of_modules(model):
        return reason
    cause = root_cause(error)
    line = frames.last_own_line(cause)
    place = f" at {line.filename}:{line.lineno}" if line else ""
    quoted = f"\n    {printable(line.line)}" if line and line.line else ""
    what, rewrite = _known_cause(cause) or (
        first_line(cause).rstrip("."),
        f"If the model runs in eager on this example, rewrite that step, or take {OLD_ROUTE}",
    )
    return f"Can't capture the model{place}: {what}.{quoted}\n{rewrite}."


@_upstream.required()
def as_the_exporters(
    error: BaseException, options: Mapping[str, Any], *, is_captured: bool
) -> torch.onnx.OnnxExporterError:
    """What torch raises if the capture or the decomposition fails, with its report if asked for."""
    text = _core._STEP_TWO_ERROR_MESSAGE if is_captured else _core._STEP_ONE_ERROR_MESSAGE
    if options.get("report"):
        status = _reporting.ExportStatus(torch_export_non_strict=is_captured)
        status.decomposition = False if is_captured else None
        folder, now = Path(options.get("artifacts_dir", ".")), datetime.datetime.now()
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / _reporting.construct_report_file_name(f"{now:%Y-%m-%d_%H-%M-%S-%f}", status)
        trace = "".join(traceback.format_exception(error))
        _reporting.create_torch_export_error_report(
            path, trace, export_status=status, profile_result=None
        )
        text += f"\nThe report is in {str(path)!r}."
    kind = ConversionError if is_captured else TorchExportError
    return kind(text + _core._summarize_exception_stack(error))
