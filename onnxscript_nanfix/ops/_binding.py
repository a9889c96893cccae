"""Turns a translation into an entry of the exporter's table."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import evaluator

from onnxscript_nanfix.capture import torchlib
from onnxscript_nanfix.formulas.marking import MarkingTracer
from onnxscript_nanfix.formulas.tracing import op, tracer

COMPLEX_DTYPES = (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)
ANY_COMPLEX = "complex"


def stock(overload: str) -> Callable[..., Any]:
    """The stock translation of an overload, for the opset being exported."""
    function = torchlib.stock_translation(overload, tracer().opset)
    if function is None:
        raise NotImplementedError(f"The installed torchlib has no translation of {overload}.")
    return function


def retraced(overload: str, *args: Any, **kwargs: Any) -> Any:
    return stock(overload)(*args, **kwargs)


def untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a stock function as the exporter would. One with a loop or a branch can't be traced."""
    with evaluator.default_as(tracer().recorder):
        return function(*args, **kwargs)


def _stock_operators(overload: str, recorder: Any, args: Any, kwargs: Any) -> set[str]:
    """The operators that the stock translation would emit for these arguments."""
    scratch = torchlib.scratch_recorder(recorder)
    with contextlib.suppress(Exception), evaluator.default_as(scratch):
        stock(overload)(*args, **kwargs)
    for node in scratch.nodes:
        node.resize_inputs(0)
    return {node.op_type for node in scratch.nodes}


def bind(
    overload: str, translation: Callable[..., Any], make_tracer: Callable[..., MarkingTracer]
) -> Callable[..., Any]:
    """Wrap a translation, so that it runs under `make_tracer(recorder, opset=opset)`."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        recorder = evaluator.default()
        opset = torchlib.recorder_opset(recorder)
        # Complex tensors bypass the table, but complex numbers and dtypes arrive here.
        if overload != ANY_COMPLEX and any(map(_is_complex, (*args, *kwargs.values()))):
            if function := torchlib.stock_translation(overload, opset):
                return function(*args, **kwargs)
            raise NotImplementedError(f"{overload} with a complex argument is not supported.")

        traced: Any = make_tracer(recorder, opset=opset)
        traced.bfloat16_operators = functools.cache(
            lambda: _stock_operators(overload, recorder, args, kwargs)
        )
        # Stock functions and the exporter's values record through ONNX Script's evaluator.
        with traced.active(), evaluator.default_as(traced):
            result = translation(*args, **kwargs)
            if isinstance(result, Sequence):
                return tuple(map(_fresh, result))
            return _fresh(result)

    entry.__name__ = entry.__qualname__ = overload.replace("::", "_").replace(".", "_")
    return entry


def _is_complex(argument: Any) -> bool:
    return isinstance(argument, complex) or (
        isinstance(argument, ir.DataType) and argument in COMPLEX_DTYPES
    )


def _fresh(result: ir.Value) -> ir.Value:
    # The exporter renames what it is given, which must therefore not be an earlier value.
    return op.Identity(result) if result.name is not None else result
