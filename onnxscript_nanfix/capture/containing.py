"""Keep a model's code from changing the process or its files."""

from __future__ import annotations

import contextlib
import functools
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from onnxscript_nanfix.capture import frames


def _attribute(owner: Any, name: str) -> tuple[Any, Any]:
    return functools.partial(getattr, owner, name), functools.partial(owner.__setattr__, name)


# How to read each of torch's settings, and how to set it.
_SETTINGS: list[tuple[Any, Any]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, torch.set_default_device),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp),
    (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp),
    _attribute(torch.backends.mkldnn, "enabled"),
    *(_attribute(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
]


def _settings() -> Iterator[tuple[Any, Any, Any]]:
    for read, write in _SETTINGS:
        # torch refuses to tell the precision of products once it is set for each backend.
        with contextlib.suppress(RuntimeError):
            yield read, write, read()


@contextlib.contextmanager
def preserving_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=list(devices)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def preserving_settings() -> Iterator[None]:
    before = list(_settings())
    try:
        yield
    finally:
        for read, write, value in before:
            if read() != value:
                write(value)


def nothing(_original: Any, *_args: Any, **_kwargs: Any) -> None:
    """In place of a function that is called only for its effect."""


def unless_the_models(original: Any, *args: Any, **kwargs: Any) -> Any:
    return None if frames.is_for_the_model() else original(*args, **kwargs)


def open_without_writing(
    original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    if set(mode) & set("wax+") and not isinstance(file, int) and frames.is_for_the_model():
        file, mode = os.devnull, mode.replace("x", "w")
    return original(file, mode, *args, **kwargs)


def exit_by_raising(_original: Any, *_args: Any) -> None:
    raise SystemExit("the model ends the process")
