"""Sessions that run on the emulated processor, while torch and the tests stay on this one.

The variable NANFIX_ARM names the folder that `nox -s e2e-arm` fills.
"""

import atexit
import dataclasses
import functools
import itertools
import os
import pickle
import subprocess
import threading
import types
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from e2e.arm import worker
from onnxscript_nanfix.runtimes.onnxruntime import CPU, OnnxRuntime

# QEMU's names for a core without SVE and for one with it.
PROCESSORS = {"neon": "neoverse-n1", "sve": "max,sve256=on,sme=off"}
# ONNX Runtime crashes on the host's own /proc/cpuinfo. This is a Neoverse N1.
_CORE = "processor\t: {}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c\n\n"
_keys, _lock = itertools.count(), threading.Lock()


class _Machine:
    def __init__(self, processor):
        folder = Path(os.environ["NANFIX_ARM"])
        root = folder / "env/aarch64-conda-linux-gnu/sysroot"
        if not (info := root / "proc/cpuinfo").exists():
            info.parent.mkdir(exist_ok=True)
            info.write_text("".join(map(_CORE.format, range(os.cpu_count()))))
        command = ["qemu-aarch64-static", "-L", root, "-cpu", PROCESSORS[processor]]
        command += ["-E", f"LD_LIBRARY_PATH={folder}/env/lib", "-E", f"PYTHONPATH={folder}/site"]
        command += [folder / "env/bin/python", worker.__file__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self._process.communicate)
        # The sessions that it may release.
        self.unused = []

    def ask(self, job, *arguments):
        with _lock:
            try:
                pickle.dump((job.__name__, arguments), self._process.stdin)
                self._process.stdin.flush()
                error, result = pickle.load(self._process.stdout)
            except (EOFError, OSError):
                _machine.cache_clear()
                raise RuntimeError("it crashed the emulated runtime") from None
        if error:
            raise getattr(errors, error, RuntimeError)(result)
        return result


_machine = functools.cache(_Machine)


@dataclasses.dataclass
class _Result:
    """In place of an OrtValue, which would not keep the array alive."""

    array: np.ndarray
    is_bfloat16: bool

    def data_type(self):
        return "tensor(bfloat16)" if self.is_bfloat16 else "another"

    def numpy(self):
        return self.array

    def data_ptr(self):
        return self.array.ctypes.data

    def shape(self):
        return self.array.shape


class Session:
    """What the tests use of an `InferenceSession`."""

    def __init__(self, processor, source, options=None, providers=(CPU,)):
        options = options or onnxruntime.SessionOptions()
        if list(providers) != [CPU] or options.optimized_model_filepath or options.enable_profiling:
            raise NotImplementedError("The emulated runtime only runs models, on the CPU.")
        self._machine, self._key = _machine(processor), next(_keys)
        settings = int(options.graph_optimization_level), options.intra_op_num_threads
        unused = [self._machine.unused.pop() for _ in list(self._machine.unused)]
        source = source if isinstance(source, bytes) else os.path.abspath(source)
        ends = self._machine.ask(worker.load, self._key, source, *settings, unused)
        self._inputs, self._outputs = ([types.SimpleNamespace(**x) for x in each] for each in ends)
        weakref.finalize(self, self._machine.unused.append, self._key)

    def get_inputs(self):
        return self._inputs

    def get_outputs(self):
        return self._outputs

    def get_providers(self):
        return [CPU]

    def disable_fallback(self):
        """There is no other provider."""

    def run(self, names, feeds):
        return self._machine.ask(worker.run, self._key, names, feeds)

    def run_with_ort_values(self, names, values):
        feeds = {name: worker.packed(each) for name, each in values.items()}
        results = self._machine.ask(worker.run_packed, self._key, names, feeds)
        return [_Result(*each) for each in results]


def emulating(processor):
    """A context in which every new session is an emulated one."""
    return mock.patch.object(onnxruntime, "InferenceSession", functools.partial(Session, processor))


@dataclasses.dataclass(frozen=True)
class Emulated(OnnxRuntime):
    processor: str = "neon"

    def load(self, model):
        with emulating(self.processor):
            return super().load(model)
