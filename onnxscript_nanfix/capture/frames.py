"""Where in the user's code torch is, while it captures or when it has stopped."""

from __future__ import annotations

import dis
import enum
import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Hashable, Iterator
from typing import Any

from torch._guards import TracingContext
from torch._ops import OpOverload

from onnxscript_nanfix import _upstream
from onnxscript_nanfix._errors import root_cause
from onnxscript_nanfix.capture.calls import packet_name
from onnxscript_nanfix.capture.conditions import COMPARISONS

PACKAGE = __name__.partition(".")[0]
_LIBRARIES = {"torch", "sympy", *sys.stdlib_module_names}
# The parts of torch that eager runs in Python too.
_EAGERS = ("torch.distributions", "torch.nn", "torch.ao", "torch.functional")


# What lies between `if n > 8` and the one who hears it.
_ARITHMETIC = {
    *("torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes"),
    "torch.fx.experimental.recording",
    *(f"{PACKAGE}.capture.{each}" for each in ("patching", "frames", "recording")),
}
_PASSING_ON = ("__torch_function__", "handle_torch_function", "_tensor_min_max")
_MACHINERY = ("torch._", "torch.fx", "torch.utils", "torch.export", "torch.onnx", "sympy")
_COPIES = (
    "copy copy_ slice_scatter select_scatter contiguous flatten reshape view _unsafe_view".split()
)
_DYNAMOS_OWN = ("torch._dynamo.utils", "torch._dynamo.variables.builder")


class Asker(enum.Enum):
    # The model's code as it runs, and the same while Dynamo interprets it.
    PYTHON = enum.auto()
    DYNAMO = enum.auto()
    OPERATOR = enum.auto()


def _module(frame: types.FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def stack() -> Iterator[tuple[types.FrameType, str]]:
    """From the innermost frame out, each with the name of its module."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame, _module(frame)
        frame = frame.f_back


def is_in_library(frame: types.FrameType) -> bool:
    file, is_adapter = frame.f_code.co_filename, frame.f_globals.keys() == {"fn", "__builtins__"}
    is_guard = frame.f_code.co_qualname.startswith("___make_guard_fn")
    is_generated = (
        file.startswith("<eval_with_key>") or is_guard or (file == "<string>" and is_adapter)
    )
    return is_generated or _module(frame).partition(".")[0] in (*_LIBRARIES, PACKAGE)


def asker(*, is_in_step: bool) -> Asker:
    """Who is asking about a size. Outside torch's functions, its modules count as the model."""
    for frame, module in stack():
        is_passing_on = not is_in_step and frame.f_code.co_name in _PASSING_ON
        if module in _ARITHMETIC or (is_passing_on and module.startswith("torch")):
            continue
        if module.startswith("torch._dynamo"):
            # Dynamo interprets the model's Python, and runs each operator in `run_node`.
            target = getattr(frame.f_locals.get("node"), "target", None)
            is_comparison = getattr(target, "__name__", None) in COMPARISONS
            return Asker.DYNAMO if is_comparison or module not in _DYNAMOS_OWN else Asker.OPERATOR
        is_operator = is_in_library(frame) and (is_in_step or module.startswith(_MACHINERY))
        return Asker.OPERATOR if is_operator else Asker.PYTHON
    return Asker.OPERATOR


def is_in_a_copy() -> bool:
    """Whether an operator is running whose result has the same shape and values on every route."""
    calls = (frame for frame, _ in stack() if frame.f_code is OpOverload.__call__.__code__)
    return any(packet_name(frame.f_locals["self"]) in _COPIES for frame in calls)


def is_assuming_a_layout() -> bool:
    """From torch 2.14 on, a view asserts what makes its operand contiguous in the example."""
    return any(frame.f_code.co_name == "_is_contiguous_with_hinted_checks" for frame, _ in stack())


def is_for_the_model() -> bool:
    """Whether the running call is the model's, and not one of torch, an import or a log."""
    for frame, module in stack():
        if module.startswith(("torch.", "importlib", "logging", "_frozen_importlib")):
            return False
        if not is_in_library(frame):
            return True
    return False


def _of_the_model() -> Iterator[types.FrameType]:
    callers = ("torch.export.", f"{PACKAGE}.capture.capturing")
    inner = itertools.takewhile(lambda each: not each[1].startswith(callers), stack())
    return (frame for frame, _ in inner)


def source() -> str | None:
    """The user's file and line."""
    if interpreted := TracingContext.extract_stack():
        return _upstream.source_line("".join(interpreted.format()))
    own = (frame for frame in _of_the_model() if not is_in_library(frame))
    return next((f"{each.f_code.co_filename}:{each.f_lineno}" for each in own), None)


def give_line(node: Any) -> None:
    """To an FX node. torch records only the functions that are named `forward`."""
    if place := source():
        file, line = place.rsplit(":", 1)
        node.stack_trace = (
            f'{node.stack_trace or ""}\nFile "{file}", line {line}, in forward'.strip()
        )


def innermost() -> types.FrameType | None:
    """Of the user's code."""
    return next((each for each in _of_the_model() if not is_in_library(each)), None)


def site() -> Hashable:
    """The model's current instruction and its callers."""
    eagers = (f for f in _of_the_model() if not is_in_library(f) or _module(f).startswith(_EAGERS))
    return tuple((frame.f_code, frame.f_lasti) for frame in eagers)


def is_refusal(error: BaseException) -> bool:
    """Whether a capture stopped at a `raise`, an `assert` or a check that eager has too."""
    if isinstance(error, SystemExit):
        return True
    last = root_cause(error).__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    frame, code = last.tb_frame, last.tb_frame.f_code
    # torch makes up frames for generated code, whose offset may lie past their end.
    is_raised = dis.opmap["RAISE_VARARGS"] in code.co_code[last.tb_lasti : last.tb_lasti + 1]
    is_eagers = not is_in_library(frame) or _module(frame).startswith(_EAGERS)
    return is_raised and (is_eagers or code.co_name == "_check_with")


def last_own_line(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost of the user's lines that an error came through."""
    own = [pair for pair in traceback.walk_tb(error.__traceback__) if not is_in_library(pair[0])]
    return traceback.StackSummary.extract(own[-1:])[0] if own else None
