"""What each runtime gets wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

_DOUBLE = frozenset({ir.DataType.DOUBLE})
_HALVES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
_FLOATS = _HALVES | _DOUBLE | {ir.DataType.FLOAT}

Faults = Mapping[str, frozenset[ir.DataType]]


@dataclasses.dataclass(frozen=True)
class Target:
    """A runtime, as the ONNX operators and dtypes that must be replaced by a formula on it."""

    name: str
    # Wrong results, or no kernel at all.
    faults: Faults
    # Faults whose cure costs too much to be on without `exact=True`.
    costly_faults: Faults

    def gets_wrong(self, op_type: str, dtype: ir.DataType | None, *, exact: bool) -> bool:
        return dtype in self.faults.get(op_type, ()) or (
            exact and dtype in self.costly_faults.get(op_type, ())
        )


def _each(op_types: str, dtypes: frozenset[ir.DataType]) -> Faults:
    return dict.fromkeys(op_types.split(), dtypes)


_ONNXRUNTIME = Target(
    "onnxruntime",
    faults={
        # A missing bound is taken for the largest finite value.
        **_each("Clip", _FLOATS),
        # A NaN is dropped, depending on its position.
        **_each("ArgMax ArgMin MaxPool ReduceMax ReduceMin ScatterElements", _FLOATS),
        **_each("LogSoftmax", _DOUBLE),
        # Digits are lost in a tail or near a zero.
        **_each("Cos Sigmoid Sin Tanh", _DOUBLE),
        # No kernel, or one assembled from float32 constants.
        **_each("Acos Acosh Asin Asinh Atan Atanh Cosh Erf Sinh Tan", _DOUBLE),
        **_each("Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Softplus", _DOUBLE),
        **_each("ScatterND", _HALVES),
    },
    costly_faults={
        # 0 from about -18 down.
        **_each("Sigmoid", _FLOATS),
        # -0.0 becomes 0.0 in the true branch.
        **_each("Where", _FLOATS),
        # The error grows with the length.
        **_each("CumSum ReduceL1 ReduceL2 ReduceMean ReduceSum", _FLOATS - _DOUBLE),
    },
)

TARGETS = {target.name: target for target in (_ONNXRUNTIME,)}


def get_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"Unknown target {name!r}. Valid targets: {', '.join(TARGETS)}.")
    return TARGETS[name]
