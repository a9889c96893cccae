"""Export one random program with dynamic axes, and compare it with eager at each shape."""

import contextlib
import copy
import io
import warnings

import torch

from e2e import contract, harness
from onnxscript_nanfix._errors import first_line, root_cause
from onnxscript_nanfix.exporting.refusals import Refusal

OUTCOMES = ("right", "raises", "wrong", "changed", "refused", "no model", "not captured")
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


def _contents(model, example):
    tensors = [*model.state_dict().values(), *example]
    return [x.numpy().tobytes() for x in tensors], copy.deepcopy(vars(model.helper))


def _called(session, inputs, state):
    """The model's own outputs. `state` has what the last call has left, and gets the new."""
    names = [each.name for each in session.get_outputs()]
    feeds = harness.feeds(session, inputs) | state
    outputs = list(zip(names, session.run(None, feeds), strict=True))
    state |= {name.removesuffix(".next"): x for name, x in outputs if name.endswith(".next")}
    return [x for name, x in outputs if not name.endswith(".next")]


def _judge(program, provider):
    model, example = program.model(), program.example()
    before = _contents(model, example)
    try:
        fixes = harness.fixes_for(provider)
        exported = harness.export_program(model, example, "export", fixes, dynamic_shapes=AXES)
    except torch.onnx.OnnxExporterError as error:
        if _is_of_the_capture(error) and not _stock_captures(model, example):
            return "not captured", first_line(root_cause(error))
        if isinstance(error, Refusal):
            return "refused", str(error)
        return "no model", first_line(root_cause(error))
    if _contents(model, example) != before:
        return "changed", "the model or the example is not what it was"
    try:
        serialized = exported.model_proto.SerializeToString()
        sessions = [harness.open_session(serialized, provider, level) for level in ("off", "on")]
    except Exception as error:
        return "no model", first_line(error)
    outcome, states = ("right", None), [{} for _ in sessions]
    for inputs in map(program.inputs, program.shapes()):
        # A file can't carry the helper, so each of its calls is the first for that.
        model.reset_helper()
        earlier, shape = copy.deepcopy(model), list(inputs[0].shape)
        expected = [x.copy() for x in contract.arrays(model(*inputs))]
        for session, state in zip(sessions, states, strict=True):
            try:
                problem = _difference(expected, _called(session, inputs, state))
            except Exception as error:
                problem = first_line(error)
                if harness.is_size_check(error):
                    outcome, problem, model = ("raises", f"at {shape}, {problem}"), None, earlier
            if problem:
                return "wrong", f"at {shape}, {problem}"
    return outcome


def judge(program, provider="CPUExecutionProvider"):
    """One of `OUTCOMES`, and the reason. A file "raises" if it stops at its own check of sizes."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        return _judge(program, provider)
