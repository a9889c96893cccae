"""ONNX Runtime Web on its wasm provider, in one Node process."""

from __future__ import annotations

import atexit
import base64
import dataclasses
import functools
import itertools
import json
import shutil
import subprocess
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime, as_proto

_NEEDS = "ONNX Runtime Web needs Node, and `npm install onnxruntime-web` here or on NODE_PATH."
_keys, _lock = itertools.count(), threading.Lock()
# The sessions that Node may release.
_unused: list[int] = []


@functools.cache
def _node() -> subprocess.Popen[bytes]:
    if (node := shutil.which("node")) is None:
        raise ImportError(_NEEDS)
    pipe, script = subprocess.PIPE, Path(__file__).with_suffix(".cjs")
    process = subprocess.Popen([node, script], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    atexit.register(process.communicate)
    return process


def _ask(kind: str, **job: Any) -> Any:
    with _lock:
        process = _node()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(json.dumps({"kind": kind, **job}).encode() + b"\n")
            process.stdin.flush()
            answer = json.loads(process.stdout.readline())
        except (OSError, ValueError) as error:
            _node.cache_clear()
            raise ImportError(_NEEDS) if kind == "version" else OSError("Node ended.") from error
    if "error" in answer:
        raise ValueError(f"ONNX Runtime Web can't {kind} the model: {answer['error']}")
    return answer["result"]


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


@dataclasses.dataclass(frozen=True)
class Web(Runtime):
    optimize: bool = True
    name = "ONNX Runtime Web"

    @property
    def version(self) -> str:
        return _ask("version")

    def unoptimized(self) -> Web:
        return Web(optimize=False)

    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded:
        key, forget = next(_keys), [_unused.pop() for _ in list(_unused)]
        source = _text(as_proto(model).SerializeToString())
        _ask("load", key=key, model=source, optimize=self.optimize, forget=forget)

        def run(feeds: Feeds) -> list[np.ndarray]:
            given = {name: (x.dtype.name, x.shape, _text(x.tobytes())) for name, x in feeds.items()}
            return [
                np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
                for dtype, shape, data in _ask("run", key=key, feeds=given)
            ]

        weakref.finalize(run, _unused.append, key)
        return run
