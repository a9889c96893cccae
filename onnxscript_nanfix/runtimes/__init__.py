"""Runners, a file for each runtime. A runtime is imported only when a model is loaded."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping

import numpy as np
import onnx

Feeds = Mapping[str, np.ndarray]
Runner = Callable[[onnx.ModelProto, Feeds], list[np.ndarray]]
Loaded = Callable[[Feeds], list[np.ndarray]]


class Runtime(abc.ABC):
    """A `Runner` that can also load a model once for many runs."""

    @abc.abstractmethod
    def load(self, model: onnx.ModelProto) -> Loaded: ...

    def __call__(self, model: onnx.ModelProto, feeds: Feeds) -> list[np.ndarray]:
        return self.load(model)(feeds)
