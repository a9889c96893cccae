"""The dtypes for which ONNX Runtime's CPU provider has a kernel.

`python -m e2e.kernel_table` writes the table from the runtime's own registry.
"""

from __future__ import annotations

import functools
import importlib.resources
import json

import onnx_ir as ir


@functools.cache
def _table() -> dict[str, dict[str, str]]:
    """By operator and by the opset from which it holds, the dtypes of the first operand."""
    return json.loads(importlib.resources.files(__package__).joinpath("kernels.json").read_bytes())


@functools.cache
def exists(op_type: str, dtype: ir.DataType, opset: int) -> bool:
    """True also where nothing is known."""
    versions = [names for first, names in _table().get(op_type, {}).items() if int(first) <= opset]
    names = versions[-1].split() if versions else [dtype.name.lower()]
    # It runs a float16 node on the float32 kernel.
    return dtype.name.lower() in names or (dtype == ir.DataType.FLOAT16 and "float" in names)


def is_listed(op_type: str) -> bool:
    return op_type in _table()


# Operators that ONNX Runtime knows in the standard domain, and ONNX doesn't.
OWN_OPERATORS = frozenset(
    """Affine Crop DisentangledAttention_TRT DynamicSlice EfficientNMS_TRT ImageScaler
    MultilevelCropAndResize_TRT ParametricSoftplus PyramidROIAlign_TRT Scale ScaledTanh
    SimplifiedLayerNormalization""".split()
)

# From opset 22 on, ONNX Runtime 1.32 runs the first of these on the CPU and not on CUDA, and loads
# the random ones on no CPU.
LOST_WITH_OPSET_22 = frozenset(
    """Elu EyeLike GlobalLpPool InstanceNormalization MaxPool Selu ThresholdedRelu
    Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike""".split()
)
