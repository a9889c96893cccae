"""Every patch, with its reason. They are generators, so that a missing name shows in `patched`."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch._decomp import decomposition_table
from torch._export import non_strict_utils, utils
from torch._higher_order_ops.flex_attention import math_attention
from torch._subclasses import FakeTensor, fake_impls
from torch.distributions import distribution
from torch.export import _patches, _trace
from torch.fx.experimental import _config, proxy_tensor, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import attention
from torch.onnx._internal.exporter import _capture_strategies, _flags
from torch.onnx._internal.fx.passes import type_promotion
from torch.utils._sympy.reference import PythonReferenceAnalysis

from onnxscript_nanfix.capture import (
    containing,
    fused,
    gradients,
    hastening,
    inputs,
    kernels,
    leniency,
    numbers,
    ranks,
    recording,
    sequences,
    vision,
)
from onnxscript_nanfix.capture.conditions import COMPARISONS
from onnxscript_nanfix.capture.patching import Attribute, Body, Entries, Patch, Within, Wrap

aten = torch.ops.aten


def as_the_model_sees_an_export() -> Iterator[Patch]:
    # What `is_in_onnx_export()` and `is_exporting()` read.
    yield Entries(vars(_flags), {"_is_onnx_exporting": True})
    # Eager's fused paths have answers of their own, and torch can't capture packed sequences.
    for module, forward in (fused.FORWARDS | sequences.FORWARDS).items():
        yield Wrap(module, "forward", forward)
    # Its own way through `flex_attention` ends in an operator that has no translation.
    if flex := sys.modules.get("torch.nn.attention.flex_attention"):
        yield Wrap(flex, "flex_attention_hop", lambda _, *given: math_attention(*given))
        yield Entries(vars(flex), {"_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True})
    # Nor can it capture torchvision's loops over boxes.
    for function, replacement in vision.replacements().items():
        yield Body(function, replacement)
    # `min` and `max` of a quotient of sizes would be a branch.
    yield Wrap(non_strict_utils, "_tensor_min_max", numbers.extremum)


def for_gradients() -> Iterator[Patch]:
    yield Wrap(_trace, "make_fx", gradients.below_autograd)
    # The backward pass of a fused attention is one operator, without a decomposition.
    yield Within(functools.partial(attention.sdpa_kernel, attention.SDPBackend.MATH))


def for_conversions(functions: Mapping[Any, frozenset[str]]) -> Iterator[Patch]:
    """In each of the user's functions, these builtins would give a plain number."""
    for function, names in functions.items():
        yield Attribute(function, "__code__", numbers.with_open_forms(function.__code__, names))


def in_place_of_torch_export() -> Iterator[Patch]:
    """What `torch.export` itself sets up around a model."""
    yield Within(utils._compiling_state_context)
    yield Within(non_strict_utils._override_builtin_ops)


@contextlib.contextmanager
def _forgetting_kernels(overloads: list[Any]) -> Iterator[None]:
    def forget() -> None:
        for overload in overloads:
            overload._dispatch_cache.clear()

    forget()
    try:
        yield
    finally:
        forget()


def for_operators(*, is_dynamic: bool, squeeze: bool) -> Iterator[Patch]:
    """For the capture and for the decomposition, which both run operators on shapes."""
    # As the exporter has it, so that an axis of 0 or 1 in the example stays dynamic.
    yield Within(functools.partial(_config.patch, backed_size_oblivious=True))  # type: ignore[attr-defined]
    # torch has the ranks of `nll_loss` and `squeeze` wrong.
    yield Entries(decomposition_table, ranks.rules(squeeze=squeeze))
    yield Entries(fake_impls.op_implementations_dict, {aten.bincount.default: ranks.bincount})
    # It writes its assumptions into the graph, and has no node for some of their arithmetic.
    for name, function in leniency.SIZE_ARITHMETIC.items():
        yield Wrap(PythonReferenceAnalysis, name, functools.partial(leniency.as_node, function))
    # Its cache keeps the first kernel that it saw.
    ours = kernels.for_dynamic_axes()
    yield Within(functools.partial(_forgetting_kernels, [aten.gru.input, aten.lstm.input, *ours]))
    # Dynamo keeps what it compiled for `cond` or a loop, and trips over that in the next capture.
    yield Wrap(torch, "compile", leniency.compile_anew)
    if not is_dynamic:
        return
    # It would spend most of its time on proofs that can't succeed, and on layouts that none reads.
    yield Wrap(symbolic_shapes, "_guard_or", hastening.unless_the_example_says_so)
    yield Wrap(proxy_tensor, "_extract_tensor_metadata", hastening.without_layout)
    # Its own kernels would fix an axis.
    yield Within(_patches.register_gru_while_loop_decomposition)
    yield Within(_patches.register_lstm_while_loop_decomposition)
    yield Wrap(_patches, "one_layer_while_loop_gru", kernels.recurrent_layer)
    yield Wrap(_patches, "one_layer_while_loop_lstm", kernels.lstm_layer)
    for overload, kernel in ours.items():
        yield Entries(overload.py_kernels, {kernels.COMPOSITE: kernel})
    # It would take two axes for equal of which the example broadcasts one.
    yield Wrap(fake_impls, "infer_size", ranks.broadcast_as_in_example)


def for_speed() -> Iterator[Patch]:
    """For a whole export. Other threads get the same results with them."""
    yield Within(hastening.collecting_rarely)
    yield Attribute(sympy.Basic, "free_symbols", hastening.FREE_SYMBOLS)
    yield Attribute(sympy.Expr, "is_number", hastening.IS_NUMBER)
    yield Entries(vars(sympy.core.relational), hastening.COMPARISONS)


def for_questions(listener: recording.Listener) -> Iterator[Patch]:
    """What is asked of sizes and values goes to a listener."""
    yield Wrap(SymNode, "__init__", hastening.with_short_form)
    for name in recording.QUESTIONS:
        yield Wrap(SymNode, name, listener.question)
    yield Wrap(SymNode, "expect_true", listener.assertion)
    # sympy settles some comparisons unasked, by taking every size for positive.
    for name, exact in COMPARISONS.items():
        yield Wrap(SymNode, name, functools.partial(listener.comparison, exact))
    # `n > 1 and causal` gives a symbol where it is false, and torch's parser takes none.
    yield Wrap(torch.nn.functional, "scaled_dot_product_attention", leniency.with_plain_flag)
    # In place of a branch, a newer torch leaves an assertion here.
    if hasattr(distribution, validator := "_all_true_or_runtime_assert"):
        yield Wrap(distribution, validator, lambda _, valid, _message: bool(valid.all()))


def for_guards(recorder: recording.Recorder) -> Iterator[Patch]:
    # Afterwards torch has merged its guards, and lost their lines.
    yield Wrap(ShapeEnv, "_log_guard", recorder.guard)
    # It would read one axis in place of another that it may be broadcast to.
    yield Wrap(ShapeEnv, "_maybe_guard_rel", recorder.substitution)


def for_arguments() -> Iterator[Patch]:
    # One of torch's steps wants the shapes of `**kwargs` under that name, and another by keyword.
    # From torch 2.14 on, they all bind the arguments through one function.
    if hasattr(torch.export.dynamic_shapes, binder := "_combine_args_from_signature"):
        yield Wrap(torch.export.dynamic_shapes, binder, lambda _, *call: inputs.bound_to(*call))
    else:
        for module in (torch.export.dynamic_shapes, non_strict_utils, _trace):
            yield Wrap(module, "_combine_args", lambda _, *call: inputs.bound(*call))


def for_tracing(on_module: Callable[..., Any], on_function: Callable[..., Any]) -> Iterator[Patch]:
    # To see the model's call begin and end, with torch's stand-ins in place.
    yield Wrap(torch.nn.Module, "_call_impl", on_module)
    # To see each of torch's functions that it calls, and to replace some.
    yield Wrap(non_strict_utils._NonStrictTorchFunctionHandler, "_override", on_function)
    # A newer torch asks for its length inside an operator, where that can get no answer.
    yield Wrap(FakeTensor, "tolist", leniency.listed_by_rows)
    # torch misses an assignment to a submodule's buffer, and mixes up two that swap values.
    yield Wrap(_trace, "register_buffer_assignment_hook", _removed_at_once)


def _removed_at_once(original: Any, *args: Any) -> Any:
    """After a capture that fails, torch 2.11 would leave it on every module of the process."""
    hook = original(*args)
    hook.remove()
    return hook


def for_dynamo() -> Iterator[Patch]:
    # As the exporter has it.
    yield Within(_capture_strategies._patch_dynamo_unsupported_functions)


def for_type_promotion() -> Iterator[Patch]:
    # It stops at programs that are in order.
    promotion = type_promotion._TypePromotionInterpreter
    yield Wrap(promotion, "_maybe_promote_node", leniency.promote_if_possible)
    yield Wrap(promotion, "run_node", hastening.as_recorded)


def without_effects(*, is_taken: bool) -> Iterator[Patch]:
    """For the model's code. On the example's own branch it may need the files that it writes."""
    # It would write over a file, with tensors that may have no values.
    yield Wrap(torch, "save", containing.nothing)
    if is_taken:
        return
    # It would write over a file, or delete one.
    for owner in (builtins, io):
        yield Wrap(owner, "open", containing.open_without_writing)
    for name in ("remove", "unlink", "rename", "replace", "rmdir", "system"):
        yield Wrap(os, name, containing.unless_the_models)
    # It would end the process, with nothing to catch.
    for name in ("_exit", "abort", "kill"):
        yield Wrap(os, name, containing.exit_by_raising)
