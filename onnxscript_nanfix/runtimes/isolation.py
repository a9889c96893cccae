"""Running a built-in runtime in a process of its own, which a crash may end.

Not `multiprocessing`: a spawned worker would run the user's script again, and a forked one would
inherit the runtime's threads and locks.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence

import numpy as np
import onnx

from onnxscript_nanfix._errors import first_line
from onnxscript_nanfix.runtimes import Feeds, Runtime

_SECONDS_PER_MODEL = 120
Results = list[list[np.ndarray]]


def run_all(runtime: Runtime, model: onnx.ModelProto, inputs: Sequence[Feeds]) -> Results:
    return list(map(runtime.load(model), inputs))


class Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run_all(self, runtime: Runtime, model: onnx.ModelProto, inputs: Sequence[Feeds]) -> Results:
        """Raises RuntimeError for any failure, a crash or a hang included."""
        if self._process is None:
            start = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as m; m.serve()"
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                [sys.executable, "-c", start], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
            )
        assert self._process.stdin and self._process.stdout
        watchdog = threading.Timer(_SECONDS_PER_MODEL, self._process.kill)
        watchdog.start()
        try:
            pickle.dump((runtime, model.SerializeToString(), inputs), self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            raise RuntimeError("it crashed its process") from None
        finally:
            watchdog.cancel()
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(OSError):
                process.communicate()


def serve() -> None:
    # Runtimes print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        runtime, model, inputs = pickle.load(sys.stdin.buffer)
        answer: Results | str
        try:
            answer = run_all(runtime, onnx.load_from_string(model), inputs)
        except Exception as error:
            answer = first_line(error)
        pickle.dump(answer, answers)
        answers.flush()
