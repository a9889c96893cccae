"""Wrappers for the steps of torch that take long on dynamic sizes. None changes a result."""

from __future__ import annotations

from typing import Any

import sympy

from onnxscript_nanfix.capture import staircases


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
