"""What each runtime gets wrong, as `measure()` found it."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from onnxscript_nanfix.targets import reported, storage
from onnxscript_nanfix.targets.target import Target, including, union

DEFAULT = "onnxruntime"
SHIPPED = (DEFAULT, "cuda", "onnxruntime-web", "webgpu", "openvino", "tvm", "tract")
NAMES = (*SHIPPED, "portable")
FOLDER = storage.FOLDER
TargetLike = str | os.PathLike[str] | Target


@functools.cache
def _named(name: str) -> Target:
    if name == "portable":
        return union(name, [*map(_named, SHIPPED), reported.ELSEWHERE])
    stored = storage.load(FOLDER / f"{name}.json")
    return including(stored, _named("cuda")) if name == DEFAULT else stored


def get_target(target: TargetLike) -> Target:
    if isinstance(target, Target):
        return target
    if target in NAMES:
        return _named(str(target))
    if isinstance(target, os.PathLike) or (
        isinstance(target, str) and (Path(target).suffix == ".json" or os.path.exists(target))
    ):
        return storage.load(Path(target))
    raise ValueError(
        f"Unknown target {target!r}. Valid targets: onnxruntime, portable, "
        f"{', '.join(SHIPPED[1:])}, or the path of one that `measure` saved."
    )
