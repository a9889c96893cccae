"""Wrappers for the steps of torch that take long on dynamic sizes. None changes a result."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from sympy.core import relational
from torch.onnx._internal.fx.passes import type_promotion

from onnxscript_nanfix.capture import staircases

_REMEMBERED = 2**16
# sympy works these out anew each time, and torch asks them of the same few sizes for every node.
_SYMBOLS_IN = functools.lru_cache(_REMEMBERED)(vars(sympy.Basic)["free_symbols"].fget)
_IS_NUMBER = functools.lru_cache(_REMEMBERED)(vars(sympy.Expr)["is_number"].fget)
FREE_SYMBOLS = property(lambda expression: set(_SYMBOLS_IN(expression)))
IS_NUMBER = property(_IS_NUMBER)
COMPARISONS = {
    name: functools.lru_cache(_REMEMBERED, typed=True)(getattr(relational, name))
    for name in ("is_ge", "is_eq")
}


def with_short_form(original: Any, node: Any, expression: Any, *args: Any, **kwargs: Any) -> None:
    """Of each symbolic number, as it is made."""
    if isinstance(expression, sympy.Basic):
        expression = staircases.shortened(expression)
    original(node, expression, *args, **kwargs)


def unless_the_example_says_so(original: Any, question: Any, default: bool) -> bool:
    """torch gives the default unless it proves the opposite, which the example may rule out."""
    if getattr(getattr(question, "node", None), "hint", None) is default:
        return default
    return bool(original(question, default))


def without_layout(original: Any, tensor: Any, include_contiguity: bool = False) -> Any:
    """For a node's metadata, of which only shapes and dtypes are read."""
    return original(tensor, False)


def as_recorded(original: Any, interpreter: Any, node: torch.fx.Node) -> Any:
    """Type promotion would run every node again, where attention's result has other strides."""
    rule = type_promotion.get_type_promotion_rule(node, interpreter.type_promotion_table)
    if node.op != "call_function" or "val" not in node.meta:
        return original(interpreter, node)
    if rule is not None:
        with interpreter._set_current_node(node):
            interpreter._maybe_promote_node(node, rule)
    return node.meta["val"]


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """A full collection of garbage walks all of torch, and an export would cause dozens."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 100_000), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
