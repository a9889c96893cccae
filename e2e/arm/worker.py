"""Runs under the emulator, and answers `emulator.Session`. It has only NumPy and ONNX Runtime."""

import ctypes
import math
import os
import pickle
import sys

import numpy as np
import onnxruntime

_BFLOAT16 = 16
_sessions = {}


def packed(value):
    """An OrtValue as an array and whether it holds the bits of bfloat16, which NumPy lacks."""
    if "bfloat16" not in value.data_type():
        return value.numpy(), False
    memory = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
    return np.frombuffer(memory, np.uint16).reshape(value.shape()).copy(), True


def unpacked(array, is_bfloat16):
    if is_bfloat16:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def load(key, source, level, threads, unused):
    for each in unused:
        del _sessions[each]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(level)
    options.intra_op_num_threads, options.log_severity_level = threads or 1, 4
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    _sessions[key] = session
    ends = session.get_inputs(), session.get_outputs()
    return [[{"name": x.name, "type": x.type, "shape": x.shape} for x in each] for each in ends]


def run(key, names, feeds):
    return _sessions[key].run(names, feeds)


def run_packed(key, names, feeds):
    values = {name: unpacked(*each) for name, each in feeds.items()}
    return [packed(each) for each in _sessions[key].run_with_ort_values(names, values)]


def serve():
    # The runtime prints, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        job, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = None, globals()[job](*arguments)
        except Exception as error:
            answer = type(error).__name__, str(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
