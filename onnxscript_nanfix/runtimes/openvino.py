"""OpenVINO on the CPU."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxscript_nanfix.runtimes import Loaded, Runtime, as_proto


class OpenVino(Runtime):
    name, package = "OpenVINO", "openvino"

    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded:
        import openvino

        core = openvino.Core()
        # It would compute in bfloat16 where the processor can.
        options = {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = core.compile_model(
            core.read_model(as_proto(model).SerializeToString()), "CPU", options
        )
        return lambda feeds: list(compiled(dict(feeds)).to_tuple())
