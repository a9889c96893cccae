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
