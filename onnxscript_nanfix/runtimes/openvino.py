"""OpenVINO on the CPU."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from onnxscript_nanfix.runtimes import Feeds, Loaded, Runtime, as_proto

_HINT = "INFERENCE_PRECISION_HINT"


class OpenVino(Runtime):
    name, package = "OpenVINO", "openvino"

    def not_examined(self) -> list[str]:
        import openvino

        default = openvino.Core().get_property("CPU", _HINT).get_type_name()
        here = "which is float32 here, but 16 bits on many processors"
        if default != "f32":
            here = f"which is {default} on this processor"
        return [f"OpenVINO's default precision, {here}: it ran with {_HINT}=f32. Set that too."]

    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded:
        import openvino

        core = openvino.Core()
        # The rounding of 16 bits would pass for a fault of the model.
        compiled = core.compile_model(
            core.read_model(as_proto(model).SerializeToString()), "CPU", {_HINT: "f32"}
        )
        are_bfloat16 = [each.get_element_type() == openvino.Type.bf16 for each in compiled.outputs]

        def run(feeds: Feeds) -> list[np.ndarray]:
            # It gives the bits of a bfloat16 as a float16.
            pairs = zip(compiled(dict(feeds)).to_tuple(), are_bfloat16, strict=True)
            return [x.view(ml_dtypes.bfloat16) if is_bfloat16 else x for x, is_bfloat16 in pairs]

        return run
