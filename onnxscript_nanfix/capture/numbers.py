"""Python's `len`, `int`, `float`, `list`, `min` and `max`, in forms that leave a number open.

The first four must read a plain number, so a function that calls one gets other code while it is
captured. Its globals stay as they are, since there these names are types too.
"""

from __future__ import annotations

import dis
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnxscript_nanfix.capture import rows
from onnxscript_nanfix.capture.programs import size_in_example


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x)


def _is_scalar(x: Any) -> bool:
    is_traced = isinstance(x, torch._subclasses.FakeTensor)
    return is_traced and not x.is_complex() and all(type(n) is int and n == 1 for n in x.shape)


def _int(*args: Any, **kwargs: Any) -> Any:
    x = args[0] if len(args) == 1 and not kwargs else None
    if _is_scalar(x):
        return x.long().item()  # type: ignore[union-attr]
    return (
        torch.sym_int(x) if isinstance(x, torch.SymInt | torch.SymFloat) else int(*args, **kwargs)
    )


def _float(x: Any = 0.0, /) -> Any:
    if _is_scalar(x):
        return (x if x.is_floating_point() else x.double()).item()
    return torch.sym_float(x) if isinstance(x, torch.SymInt | torch.SymFloat) else float(x)


_OPEN_FORMS: dict[str, Callable[..., Any]] = {
    "len": _length,
    "int": _int,
    "float": _float,
    "list": rows.as_list,
}
NAMES = frozenset(_OPEN_FORMS)


def _is_called(before: dis.Instruction, load: dis.Instruction, after: dis.Instruction) -> bool:
    """Python marks the name that a call begins with, be it that of `int.from_bytes`."""
    is_mapped = (before.opname, before.argval) == (
        "LOAD_GLOBAL",
        "map",
    ) and "NULL" in before.argrepr
    is_whole = after.opname not in ("LOAD_ATTR", "LOAD_METHOD")
    return is_whole and (load.argval == "len" or "NULL" in load.argrepr or is_mapped)


def _loading(constant: int, *, is_callee: bool) -> list[int]:
    load = [dis.EXTENDED_ARG, constant >> 8, dis.opmap["LOAD_CONST"], constant & 255]
    null = [dis.opmap["PUSH_NULL"], 0] * is_callee
    return load + null if sys.version_info >= (3, 13) else null + load


@functools.lru_cache(256)
def with_open_forms(code: types.CodeType, names: frozenset[str]) -> types.CodeType:
    """Each call loads ours as a constant. That is shorter than a global, so no jump moves."""
    constants = [
        with_open_forms(each, names) if isinstance(each, types.CodeType) else each
        for each in code.co_consts
    ]
    words = bytearray(code.co_code)
    listed = list(dis.get_instructions(code))
    for before, load, after in zip(listed, listed[1:], listed[2:], strict=False):
        is_ours = load.opname == "LOAD_GLOBAL" and load.argval in names
        if is_ours and _is_called(before, load, after):
            start = before.offset if before.opname == "EXTENDED_ARG" else load.offset
            new = _loading(len(constants), is_callee="NULL" in load.argrepr)
            constants.append(_OPEN_FORMS[load.argval])
            rest = (after.offset - start - len(new)) // 2
            words[start : after.offset] = new + [dis.opmap["NOP"], 0] * rest
    return code.replace(co_code=bytes(words), co_consts=tuple(constants))


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        yield from _codes_in(each) if isinstance(each, types.CodeType) else ()


def functions_behind(frame: types.FrameType) -> list[types.FunctionType]:
    """Those that have the frame's code, or make it, as a function does for its comprehensions."""
    referrers = gc.get_referrers(frame.f_globals)
    functions = (each for each in referrers if isinstance(each, types.FunctionType))
    return [f for f in functions if any(each is frame.f_code for each in _codes_in(f.__code__))]


def named_by(frame: types.FrameType, names: frozenset[str]) -> frozenset[str]:
    """Which of these builtins a frame would get, if its code has a call to put ours into."""
    own = frozenset(name for name in names if name not in frame.f_globals)
    return (
        own if with_open_forms(frame.f_code, own).co_code != frame.f_code.co_code else frozenset()
    )


def extremum(original: Any, *args: Any, **kwargs: Any) -> Any:
    """torch has `min` and `max` take two sizes, but neither a quotient of sizes nor three."""
    symbols = [each for each in args if isinstance(each, torch.SymInt | torch.SymFloat)]
    if not symbols or len(args) < 2 or len(kwargs) > 2:
        return original(*args, **kwargs)
    # Of a NaN, Python gives whichever comes first.
    are_ordered = all(type(x) is torch.SymInt or size_in_example(x) is not None for x in symbols)
    if not are_ordered or not all(
        isinstance(x, int | float | type(symbols[0]) | torch.SymInt) for x in args
    ):
        return original(*args, **kwargs)
    is_max = kwargs["tensor_callable"] is torch.maximum
    return functools.reduce(torch.sym_max if is_max else torch.sym_min, args)
