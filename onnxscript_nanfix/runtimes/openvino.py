"""OpenVINO on the CPU."""

from __future__ import annotations

import onnx

from onnxscript_nanfix.runtimes import Loaded, Runtime


class OpenVino(Runtime):
    def load(self, model: onnx.ModelProto) -> Loaded:
        import openvino

        core = openvino.Core()
        # It would compute in bfloat16 where the processor can.
        options = {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", options)
        return lambda feeds: list(compiled(dict(feeds)).to_tuple())
