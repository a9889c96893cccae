"""All the Python state that a model holds, saved so that each run can start from it.

A deep copy would not do: a hook or a lambda that closes over the model would still reach the
original. So the objects stay who they are, and get their contents back.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import copyreg
import dataclasses
import functools
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from onnxscript_nanfix._errors import printable

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
# Of the standard library's classes, only these hold a user's data and nothing of the process.
_NAMESPACES = ("SimpleNamespace", "Namespace", "UserDict", "UserList")
_MACHINERY = ("torch._", "torch.fx", "torch.export", "sympy")
# The suffixes of the parameters behind `weight_norm`, `spectral_norm` and pruning.
_RAW = ("v", "orig")
_INSTALLED = tuple({sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")})
_OWN = ("torch", __name__.partition(".")[0])
_ABSENT = object()


def _is_followed(thing: Any) -> bool:
    kind = type(thing)
    module = kind.__module__ or ""
    if isinstance(thing, torch.nn.Module) or kind.__name__ in _NAMESPACES:
        return True
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or module.startswith(_MACHINERY))


@dataclasses.dataclass(frozen=True)
class _Globals:
    """Those that one function names."""

    namespace: dict[str, Any]
    names: Sequence[str]


def _is_the_users(thing: types.FunctionType | type | types.ModuleType) -> bool:
    """An installed library's globals and classes are its own affair."""
    name = thing.__name__ if isinstance(thing, types.ModuleType) else str(thing.__module__)
    if isinstance(thing, types.FunctionType):
        file = thing.__code__.co_filename
    else:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
    is_built_in = not file and name in sys.stdlib_module_names
    return not (is_built_in or file.startswith(_INSTALLED) or name.partition(".")[0] in _OWN)


def _own_code(kind: type) -> Iterator[type | types.FunctionType]:
    """The user's classes, and the methods that they have given to a library's."""
    for each in kind.__mro__:
        if _is_the_users(each):
            yield each
        elif not each.__module__.startswith(("torch.", "builtins")):
            methods = (x for x in vars(each).values() if isinstance(x, types.FunctionType))
            yield from filter(_is_the_users, methods)


def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return sum(inner, code.co_names)


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, _Globals):
        return {name: holder.namespace[name] for name in holder.names if name in holder.namespace}
    if isinstance(holder, type):
        # Python keeps notes of its own under the special names.
        return {k: x for k, x in vars(holder).items() if callable(x) or not k.startswith("__")}
    if isinstance(holder, dict):
        return dict(
            holder.items() if type(holder) is collections.OrderedDict else dict.items(holder)
        )
    if isinstance(holder, list | set | collections.deque):
        return dict(enumerate(holder))
    is_cell = isinstance(holder, types.CellType)
    found = {}
    for name in ["cell_contents"] if is_cell else copyreg._slotnames(type(holder)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError, ValueError):
            found[name] = object.__getattribute__(holder, name)
    return found


def _refill(holder: Any, entries: dict[Any, Any]) -> None:
    if isinstance(holder, _Globals):
        holder.namespace.update(entries)
    elif isinstance(holder, dict):
        # A subclass may forbid changes, or attach a meaning to them.
        base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        base.clear(holder)
        for key, value in entries.items():
            base.__setitem__(holder, key, value)
    elif isinstance(holder, list | set | collections.deque):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(entries.values())
    else:
        base = type if isinstance(holder, type) else object
        for name in _entries(holder).keys() - entries.keys():
            base.__delattr__(holder, name)
        for name, value in entries.items():
            base.__setattr__(holder, name, value)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and a == b)


@dataclasses.dataclass(frozen=True)
class _Saved:
    holder: Any
    entries: dict[Any, Any]
    path: str
    has_attributes: bool

    def name(self, key: Any) -> str:
        return f"{self.path}.{key}".lstrip(".") if self.has_attributes else self.path

    def changed_keys(self) -> list[Any]:
        before, now = self.entries, _entries(self.holder)
        keys = {**before, **now}
        return [k for k in keys if not _is_same(before.get(k, _ABSENT), now.get(k, _ABSENT))]


class Snapshot:
    """Of containers, helper objects, closures, arrays, generators, the user's globals and classes.

    Tensors are only listed, by their names: `eager.preserving` looks after their contents.
    """

    def __init__(self, model: Any) -> None:
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self._saved: list[_Saved] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._rewinds: list[Callable[[], Any]] = []
        pending, seen = collections.deque([("", model)]), set()
        while pending:
            path, thing = pending.popleft()
            if type(thing) not in _PLAIN and id(thing) not in seen:
                seen.add(id(thing))
                pending += self._visit(path, thing)

    def _save(
        self, path: str, holder: Any, *, has_attributes: bool = False
    ) -> Iterator[tuple[str, Any]]:
        self._saved.append(saved := _Saved(holder, _entries(holder), path, has_attributes))
        for key, value in saved.entries.items():
            if type(value) not in _PLAIN:
                yield saved.name(key), value

    def _save_globals(self, own: dict[str, Any], names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """Also those of the user's other modules, which a function names as `utils.CACHE`."""
        modules = (x for x in map(own.get, names) if isinstance(x, types.ModuleType))
        for namespace in (own, *map(vars, filter(_is_the_users, modules))):
            yield from self._save("", _Globals(namespace, names), has_attributes=True)

    def _visit(self, path: str, thing: Any) -> Iterator[tuple[str, Any]]:
        """Saves what it can of an object, and gives those that this one leads to."""
        if isinstance(thing, torch.Tensor):
            self.tensors.append((path, thing))
        elif isinstance(thing, np.ndarray):
            if thing.flags.writeable and not isinstance(thing, np.memmap):
                self._arrays.append((path, thing, thing.copy()))
        elif rewind := _rewinder(thing):
            self._rewinds.append(rewind)
        elif isinstance(thing, types.MethodType):
            yield from ((path, thing.__self__), (path, thing.__func__))
        elif isinstance(thing, staticmethod | classmethod):
            yield path, thing.__func__
        elif isinstance(thing, property):
            yield path, thing.fget
        elif isinstance(thing, functools._lru_cache_wrapper):
            self._rewinds.append(functools.partial(_forget, thing, thing.cache_info().misses))
            yield path, thing.__wrapped__
        elif isinstance(thing, functools.partial):
            yield from ((path, each) for each in (thing.func, thing.args, thing.keywords))
        elif isinstance(thing, types.FunctionType):
            yield from zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
            yield path, thing.__defaults__
            if _is_the_users(thing):
                yield from self._save_globals(thing.__globals__, _names(thing.__code__))
        elif isinstance(thing, type):
            yield from ((path, each) for each in _own_code(thing))
            if _is_the_users(thing):
                yield from self._save(thing.__name__, thing, has_attributes=True)
        elif isinstance(thing, tuple | frozenset):
            yield from ((path, each) for each in thing)
        elif isinstance(thing, dict | list | set | collections.deque | types.CellType):
            is_of_a_module = path.endswith(("_modules", "_buffers", "_parameters"))
            owner = path.rpartition(".")[0] if is_of_a_module else path
            yield from self._save(owner, thing, has_attributes=is_of_a_module)
        elif _is_followed(thing):
            yield path, type(thing)
            if copyreg._slotnames(type(thing)):  # type: ignore[attr-defined]
                yield from self._save(path, thing, has_attributes=True)
            if isinstance(attributes := getattr(thing, "__dict__", None), dict):
                yield from self._save(path, attributes, has_attributes=True)
                _lend_iterators(attributes, self._saved[-1].entries)

    def changes(self) -> list[str]:
        """The names of what is no longer as it was, such as "scheduler.step"."""
        found = [
            saved.name(key)
            for saved in self._saved
            for key in saved.changed_keys()
            if not _is_derived(saved.entries, key)
        ]
        found += [path for path, now, before in self._arrays if now.tobytes() != before.tobytes()]
        return [printable(name) for name in dict.fromkeys(found)]

    def restore(self) -> None:
        for saved in self._saved:
            if saved.changed_keys():
                _refill(saved.holder, saved.entries)
        for _, array, before in self._arrays:
            np.copyto(array, before)
        for rewind in self._rewinds:
            rewind()


def _rewinder(thing: Any) -> Callable[[], Any] | None:
    """For a generator of random numbers, what takes it back to where it is now."""
    if isinstance(thing, np.random.Generator):
        source = thing.bit_generator
        return functools.partial(source.__setattr__, "state", source.state)
    if isinstance(thing, torch.Generator | np.random.RandomState):
        return functools.partial(thing.set_state, thing.get_state())  # type: ignore[arg-type]
    if type(thing) is random.Random:
        return functools.partial(thing.setstate, thing.getstate())
    return None


def _forget(cached: Any, misses: int) -> None:
    """A run's entries may have no values, and `lru_cache` can't drop them alone."""
    if cached.cache_info().misses != misses:
        cached.cache_clear()


def _lend_iterators(attributes: dict[str, Any], entries: dict[str, Any]) -> None:
    """An iterator can't be wound back, so the run gets a copy, if it has one."""
    for name, value in entries.items():
        if type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator):
            with contextlib.suppress(TypeError):
                attributes[name] = copy.copy(value)


def _is_derived(attributes: dict[Any, Any], name: Any) -> bool:
    """torch's own modules set these anew from their weights, on each call."""
    is_reparametrized = any(f"{name}_{part}" in attributes.get("_parameters", ()) for part in _RAW)
    return is_reparametrized or str(name).startswith("_flat_weight")


@contextlib.contextmanager
def restoring(model: Any) -> Iterator[Snapshot]:
    snapshot = Snapshot(model)
    try:
        yield snapshot
    finally:
        snapshot.restore()
