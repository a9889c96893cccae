"""Export one random program with dynamic axes, and compare it with eager at each shape."""

import contextlib
import io
import warnings

import torch

from e2e import contract, harness
from e2e.programs.generator import SHAPES
from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.exporting.refusals import Refusal

OUTCOMES = ("right", "raises", "wrong", "refused", "no model", "not captured")
AXES = (({0: "rows", 1: "columns"},) * 2,)


def _difference(expected, outputs):
    actual = contract.arrays(outputs)
    if len(actual) != len(expected):
        return f"{len(actual)} outputs, not {len(expected)}"
    pairs = enumerate(zip(actual, expected, strict=True))
    return next((f"v{i}: {d}" for i, pair in pairs if (d := contract.difference(*pair))), None)


def _is_of_the_capture(error):
    return "step 1/3" in str(error)


def _stock_captures(model, example):
    try:
        harness.export_program(model, example, "stock", dynamic_shapes=AXES)
    except torch.onnx.OnnxExporterError as error:
        return not _is_of_the_capture(error)
    return True


def _judge(program, provider):
    model, example = harness.Function(program.function()), program.inputs(SHAPES[0])
    try:
        fixes = harness.fixes_for(provider)
        exported = harness.export_program(model, example, "export", fixes, dynamic_shapes=AXES)
    except torch.onnx.OnnxExporterError as error:
        if _is_of_the_capture(error) and not _stock_captures(model, example):
            return "not captured", first_line(root_cause(error))
        if isinstance(error, Refusal):
            return "refused", str(error)
        return "no model", first_line(root_cause(error))
    try:
        serialized = exported.model_proto.SerializeToString()
        sessions = [harness.open_session(serialized, provider, level) for level in ("off", "on")]
    except Exception as error:
        return "no model", first_line(error)
    outcome = "right", None
    for inputs in map(program.inputs, program.shapes()):
        expected, shape = contract.arrays(model(*inputs)), list(inputs[0].shape)
        for session in sessions:
            try:
                problem = _difference(expected, harness.run_session(session, inputs))
            except Exception as error:
                problem = first_line(error)
                if harness.is_size_check(error):
                    outcome, problem = ("raises", f"at {shape}, {problem}"), None
            if problem:
                return "wrong", f"at {shape}, {problem}"
    return outcome


def judge(program, provider="CPUExecutionProvider"):
    """One of `OUTCOMES`, and the reason. A file "raises" if it stops at its own check of sizes."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        return _judge(program, provider)
