"""The one place that patches torch. `patches.py` says what, and why."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from onnxscript_nanfix._upstream import required

# torch's exporter keeps its own state in globals too, so exports take turns.
LOCK = threading.RLock()
# They report each operator that refuses a size, and each export's missing packages.
_LOGGERS = """torch._subclasses.fake_tensor torch._export.non_strict_utils torch._guards
    torch.export._trace
    torch.fx.experimental.recording torch.fx.experimental.symbolic_shapes
    torch.onnx._internal.exporter._registration torch.onnx._internal.exporter._core""".split()


@dataclasses.dataclass(frozen=True)
class Wrap:
    """This thread's calls of a function go to `wrapper(original, ...)`."""

    owner: Any
    name: str
    wrapper: Callable[..., Any]

    def install(self, undo: contextlib.ExitStack) -> None:
        original, wrapper = getattr(self.owner, self.name), self.wrapper
        thread = threading.get_ident()

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            # Dynamo, the second way to capture, can't trace the question of the thread.
            if torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        # As it is stored, which for a class method is not what `getattr` gives.
        undo.callback(setattr, self.owner, self.name, vars(self.owner).get(self.name, original))
        setattr(self.owner, self.name, replacement)


@dataclasses.dataclass(frozen=True)
class Attribute:
    """For all threads."""

    owner: Any
    name: str
    value: Any

    def install(self, undo: contextlib.ExitStack) -> None:
        undo.callback(setattr, self.owner, self.name, getattr(self.owner, self.name))
        setattr(self.owner, self.name, self.value)


@dataclasses.dataclass(frozen=True)
class Body:
    """This thread's calls of a Python function go to another, under any name that it has."""

    function: Any
    replacement: Callable[..., Any]

    def install(self, undo: contextlib.ExitStack) -> None:
        given, thread = self.function, threading.get_ident()
        original = types.FunctionType(given.__code__, given.__globals__, argdefs=given.__defaults__)

        def chosen(*args: Any, **kwargs: Any) -> Any:
            is_ours = torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread
            return (self.replacement if is_ours else original)(*args, **kwargs)

        # Only a constant can be reached from code that has another function's globals.
        code = _forward.__code__
        constants = tuple(chosen if each is ... else each for each in code.co_consts)
        Attribute(given, "__code__", code.replace(co_consts=constants)).install(undo)


def _forward(*args: Any, **kwargs: Any) -> Any:
    function: Any = ...
    return function(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Entries:
    """For one of torch's tables, or for the globals of a module."""

    table: MutableMapping[Any, Any]
    entries: Mapping[Any, Any]

    def install(self, undo: contextlib.ExitStack) -> None:
        for key, value in self.entries.items():
            if key in self.table:
                undo.callback(self.table.__setitem__, key, self.table[key])
            else:
                undo.callback(self.table.pop, key)
            self.table[key] = value


@dataclasses.dataclass(frozen=True)
class Within:
    """A context manager that changes torch, and changes it back."""

    context: Callable[[], contextlib.AbstractContextManager[Any]]

    def install(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(self.context())


Patch = Wrap | Attribute | Body | Entries | Within


@contextlib.contextmanager
def patched(*lists: Iterable[Patch]) -> Iterator[None]:
    """All is restored, also if a patch finds nothing to hold."""
    with LOCK, contextlib.ExitStack() as undo:
        with required():
            for patches in lists:
                for patch in patches:
                    patch.install(undo)
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For work on sizes that the user never gave. It takes its turn as an export does."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with LOCK, warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(is_of_another_thread)
            undo.callback(logger.removeFilter, is_of_another_thread)
        yield
