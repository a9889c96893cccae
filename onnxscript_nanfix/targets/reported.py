"""Faults that no shipped measurement vouches for."""

from __future__ import annotations

from onnxscript_nanfix.graphs.typing import FLOATS
from onnxscript_nanfix.targets.target import Fault, Target


def _reported(**symptoms: str) -> Target:
    faults = {(op, d): Fault(frozenset([each])) for op, each in symptoms.items() for d in FLOATS}
    return Target("reported", faults=faults)


# OpenVINO's comparisons are true on NaN only with AVX-512, which the measuring machine may lack.
WITH_AVX_512 = _reported(Greater="nan", GreaterOrEqual="nan")
# IsNaN is not in every version of every runtime.
ELSEWHERE = _reported(IsNaN="missing")

# What version 0.1.0 guarded the nodes against that it marked with a target's name alone.
_OLD_DEFAULT = {
    "nan": """ArgMax ArgMin GlobalMaxPool LogSoftmax MaxPool ReduceMax ReduceMin ScatterElements
        Sign""",
    "inf": "Clip GlobalMaxPool MaxPool",
    "digits": """Cos CumSum ReduceL1 ReduceL2 ReduceMean ReduceSum Sigmoid Sin Tanh ThresholdedRelu
        Where""",
}
_OLD_PORTABLE = {
    "nan": """Clip Elu Exp HardSigmoid Max Min Mul Relu Sign ThresholdedRelu LogSoftmax
        ReduceLogSumExp Softmax TopK""",
    # Its "nan" of Softmax and TopK took in the infinities.
    "inf": "ArgMax ArgMin IsInf ReduceMax ReduceMin Softmax TopK",
    "zero": "Mul",
}
_OLD = {"onnxruntime": [_OLD_DEFAULT], "portable": [_OLD_DEFAULT, _OLD_PORTABLE]}


def symptoms_behind_old_mark(name: str | None, op_type: str) -> set[str]:
    lists = (each for table in _OLD.get(name or "", ()) for each in table.items())
    return {symptom for symptom, op_types in lists if op_type in op_types.split()}
