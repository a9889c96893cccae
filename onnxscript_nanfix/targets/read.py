"""Faults that were read from the source of kernels that have not been run."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_nanfix.graphs.typing import FLOATS, HALVES

# An operator, a dtype and a symptom.
Symptom = tuple[str, ir.DataType, str]

# Saved targets hold it, so it must not change.
CUDA = "ONNX Runtime's CUDA kernels"
# The files are under onnxruntime/core/providers/cuda.
FAULTS: dict[str, list[Symptom]] = {
    CUDA: [
        # math/topk_impl.cuh pads with a finite value, which goes before an infinity. On long axes
        # it gathers equal elements thread by thread.
        *(("TopK", dtype, symptom) for dtype in FLOATS for symptom in ("inf", "long_ties")),
        # cu_inc/common.cuh has the difference of two comparisons.
        *(("Sign", dtype, "nan") for dtype in FLOATS),
        # math/cumsum_impl.cu adds, and reduction/reduction_ops.cc squares, in the input's dtype.
        *((name, dtype, "finite") for name in ("CumSum", "ReduceSumSquare") for dtype in HALVES),
    ]
}
