"""Runners, a file for each runtime. A runtime is imported only when a model is loaded."""

from __future__ import annotations

import abc
import importlib.metadata
from collections.abc import Callable, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.files import readable

Feeds = Mapping[str, np.ndarray]
Runner = Callable[[onnx.ModelProto, Feeds], list[np.ndarray]]
Loaded = Callable[[Feeds], list[np.ndarray]]


class Runtime(abc.ABC):
    """A `Runner` that can also load a model once for many runs."""

    name = ""
    # The distribution whose version is the runtime's.
    package: str | None = None

    @property
    def version(self) -> str:
        try:
            return importlib.metadata.version(self.package) if self.package else ""
        except importlib.metadata.PackageNotFoundError:
            raise ImportError(f"{self.name} needs the package {self.package}.") from None

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    @abc.abstractmethod
    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded: ...

    def not_examined(self) -> list[str]:
        """For a report, how it runs by default where that is not how it is run here."""
        return []

    @property
    def can_hang(self) -> bool:
        """Whether the scatters of `hanging.py` may be behind it."""
        return False

    def unoptimized(self) -> Runtime:
        """The same with its own graph optimizer off, where it has a switch for that."""
        return self

    def on_device(self) -> Runtime:
        """The same, but refusing a model that it would run partly on the CPU."""
        return self

    def __call__(self, model: onnx.ModelProto, feeds: Feeds) -> list[np.ndarray]:
        return self.load(model)(feeds)


def as_proto(model: onnx.ModelProto | ir.Model) -> onnx.ModelProto:
    """With all its weights inside."""
    return model if isinstance(model, onnx.ModelProto) else readable.with_weights(model)


def _is_fixed(size: object) -> bool:
    # Paddle writes -1 for a dynamic axis.
    return type(size) is int and size >= 0


def has_shape(shape: tuple[int, ...], value: ir.Value) -> bool:
    if value.shape is None:
        return True
    sizes = zip(value.shape, shape, strict=False)
    return len(shape) == len(value.shape) and not any(_is_fixed(n) and n != m for n, m in sizes)


def misfit(array: np.ndarray, value: ir.Value) -> str | None:
    if not isinstance(value.type, ir.TensorType):
        return None
    if value.type.dtype.numpy() != array.dtype:
        return f"has dtype {array.dtype}, but the ONNX model takes {value.type.dtype.numpy()}"
    if not has_shape(array.shape, value):
        return f"has shape {list(array.shape)}, but the ONNX model takes {value.shape}"
    return None
