"""Where in the user's code a node came from."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_NOT_THE_USERS = (Path(torch.__file__).parent, Path(__file__).parents[1])


def _users(frames: Sequence[tuple[str, Any]]) -> list[str]:
    return [
        f"{file}:{line}"
        for file, line in frames
        if "<eval_with_key>" not in file and not any(map(Path(file).is_relative_to, _NOT_THE_USERS))
    ]


def source_of(node: Node) -> str | None:
    """The innermost line of a `forward` method that is not torch's own."""
    return next(reversed(_users(_FRAME.findall(node.meta.get("stack_trace") or ""))), None)


def module_of(node: Node) -> str:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return str(stack[-1][0]) if stack else ""


class _Calls(torch.overrides.TorchFunctionMode):
    """Collects the lines that call one torch function, below one line of a `forward`."""

    def __init__(self, function: str, below: str) -> None:
        super().__init__()
        self._function, self._below = function, below
        self.lines: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A branch compiles its bodies, and the compiler can't follow a look at the stack.
        if not torch.compiler.is_compiling() and getattr(func, "__name__", None) == self._function:
            frames = [
                (f.f_code.co_filename, line, f.f_code.co_name)
                for f, line in traceback.walk_stack(inspect.currentframe())
            ]
            forwards = _users([frame[:2] for frame in frames if frame[2] == "forward"])
            if forwards[:1] == [self._below]:
                self.lines.append(_users([frame[:2] for frame in frames])[0])
        return func(*args, **(kwargs or {}))


def innermost_source(node: Node, run_eager: Callable[[], object]) -> str | None:
    """Like `source_of`, but inside a helper function too. torch records only `forward` frames."""
    source, called = source_of(node), node.meta.get("torch_fn")
    if source is None or called is None:
        return source
    with _Calls(called[1].rpartition(".")[2], source) as calls:
        run_eager()
    # Each call of the function became one or more nodes, which share its identifier.
    alike = (n.meta.get("torch_fn") for n in node.graph.nodes if source_of(n) == source)
    traced = list(dict.fromkeys(each for each in alike if each and each[1] == called[1]))
    if len(traced) == len(calls.lines):
        return calls.lines[traced.index(called)]
    return calls.lines[0] if len(set(calls.lines)) == 1 else source
