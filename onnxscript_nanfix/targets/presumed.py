"""Faults that a target is taken to have, since one measurement can't be trusted to show them.

They are worked out from what was measured, and never stored, so targets saved earlier get them too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import ANY_TIES

# An operator, a dtype and a symptom.
Symptom = tuple[str, ir.DataType, str]

# Any other, such as a user's function, may have ONNX Runtime's CPU kernels behind it.
_WITH_OWN_KERNELS = {"OpenVINO", "TVM", "tract", "ONNX Runtime, WebGpuExecutionProvider"}
_MADE_OF_SUMS = ("Einsum", "ReduceLogSumExp", "ReduceSumSquare")
# Where an operator has a symptom, so has its sibling. A Tanh may be fused into a Gelu.
_SIBLINGS = {
    ("Gelu", "pairs"): "Tanh",
    ("LSTM", "nan"): "RNN",
    ("ScatterElements", "nan"): "ScatterND",
}
_IN_ANY_DTYPE = ("empty", *ANY_TIES.split())


def faults(
    runtime: str, measured: Collection[Symptom], drifting: Collection[ir.DataType]
) -> Iterator[Symptom]:
    """Those that follow from the measured ones, and from the kind of runtime.

    Args:
        runtime: The target's runtimes, joined by "; ".
        drifting: The dtypes in which a long ReduceSum loses digits, and can be cured of it.
    """
    for op_type, dtype, symptom in measured:
        if (op_type, symptom) in _SIBLINGS:
            yield _SIBLINGS[op_type, symptom], dtype, symptom
        if dtype == ir.DataType.FLOAT and symptom in _IN_ANY_DTYPE:
            yield from ((op_type, each, symptom) for each in ir.DataType if each.is_integer())
    yield from ((op_type, dtype, "digits") for op_type in _MADE_OF_SUMS for dtype in drifting)
    if runtime and not _WITH_OWN_KERNELS.issuperset(runtime.split("; ")):
        # It shows only in some runs, and only on several threads.
        yield from (("ScatterND", dtype, "race") for dtype in ir.DataType)
        # It shows only on a processor without AVX-512.
        yield "Softmax", ir.DataType.FLOAT, "tail"
