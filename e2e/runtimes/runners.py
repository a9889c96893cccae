"""Each runner loads a ModelProto, and gives a function from input arrays to output arrays."""

import functools

import numpy as np
import onnx

from e2e import harness


def onnxruntime(model, provider="CPUExecutionProvider", optimizer="on"):
    return functools.partial(
        harness.run_session, harness.open_session(model.SerializeToString(), provider, optimizer)
    )


def openvino(model):
    import openvino

    core = openvino.Core()
    # It would compute in bfloat16 where the processor can.
    options = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", options)
    return lambda args: list(compiled(list(args)).to_tuple())


def tvm(model):
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    machine = relax.VirtualMachine(tvm.compile(from_onnx(copy), "llvm"), tvm.cpu())

    def run(args):
        results = machine["main"](*map(tvm.runtime.tensor, args))
        results = [results] if hasattr(results, "numpy") else results
        return [np.asarray(each.numpy()) for each in results]

    return run


RUNNERS = {"ONNX Runtime": onnxruntime, "OpenVINO": openvino, "TVM": tvm}
