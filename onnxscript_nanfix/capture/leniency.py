"""Wrappers for the steps of torch that stop at a program which is in order."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

# torch writes its assumptions about sizes into the graph, and these of its handlers take no node.
SIZE_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "int_truediv": operator.truediv,
    "floor_to_int": math.floor,
    "round_to_int": round,
    "round_decimal": round,
}


def promote_if_possible(original: Any, interpreter: Any, node: torch.fx.Node, rule: Any) -> Any:
    """Where torch's type promotion leaves no overload that fits, leave the node as it was."""
    before = node.target, node.args, node.kwargs, node.meta.get("val")
    try:
        return original(interpreter, node, rule)
    except (RuntimeError, AssertionError):
        node.target, node.args, node.kwargs, node.meta["val"] = before
        return node


def with_plain_flag(original: Any, *args: Any, **kwargs: Any) -> Any:
    """`n > 1 and causal` gives a symbol where it is false, and torch's parser takes none."""
    if isinstance(kwargs.get("is_causal"), torch.SymBool):
        kwargs["is_causal"] = bool(kwargs["is_causal"])
    return original(*args, **kwargs)


def as_node(function: Callable[..., Any], original: Any, *args: Any) -> Any:
    """One of `SIZE_ARITHMETIC`, as a call in the graph that its operands are from."""
    proxies = [each for each in args if isinstance(each, torch.fx.Proxy)]
    if not proxies:
        return original(*args)
    operands = tuple(each for each in args if not isinstance(each, torch.dtype))
    return proxies[0].tracer.create_proxy("call_function", function, operands, {})


def listed_by_rows(_: Any, x: torch.Tensor) -> Any:
    return [row.tolist() for row in x] if x.ndim else x.item()


def compile_anew(original: Any, function: Any = None, *args: Any, **kwargs: Any) -> Any:
    if str(getattr(function, "__module__", None)).startswith("torch._higher_order_ops"):
        torch._dynamo.reset_code(function.__code__)
    return original(function, *args, **kwargs)
