"""ONNX Runtime's CPU kernels, with every value in the dtype that it is declared with.

Left to itself, the CPU provider computes chains of float16 nodes in float32.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxscript_nanfix.graphs.retyping import retype
from onnxscript_nanfix.graphs.typing import HALVES, dtypes_of, flattened, is_control_flow
from onnxscript_nanfix.runtimes import Loaded, Runtime, inner_overflows
from onnxscript_nanfix.runtimes.onnxruntime import OnnxRuntime

# These compute nothing, and have a kernel for every dtype.
_MOVING = set(
    """Cast CastLike BitCast Constant Identity Shape Size Reshape Flatten Squeeze Unsqueeze
    Transpose Concat Slice Gather""".split()
)


def _dtype(node: ir.Node) -> ir.DataType | None:
    dtypes = dtypes_of(node)
    stays = node.op_type in _MOVING or is_control_flow(node) or ir.DataType.DOUBLE in dtypes
    return None if stays or dtypes.isdisjoint(HALVES) else ir.DataType.FLOAT


class Strict(Runtime):
    name = "strict"

    @property
    def version(self) -> str:
        return OnnxRuntime().version

    def __str__(self) -> str:
        return f"strict, on {OnnxRuntime()}"

    def load(self, model: onnx.ModelProto | ir.Model) -> Loaded:
        model = flattened(model)
        inner_overflows.spell_out(model)
        retype(model, _dtype, rounds=True)
        return OnnxRuntime(optimize=False).load(model)
