"""What each runtime gets wrong. e2e/runtimes proves each entry on the runtimes themselves."""

from __future__ import annotations

import dataclasses
import functools

import onnx_ir as ir

_HALVES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
_DOUBLE = frozenset({ir.DataType.DOUBLE})
_FLOATS = _HALVES | _DOUBLE | {ir.DataType.FLOAT}


@dataclasses.dataclass(frozen=True)
class Fault:
    """One way in which a runtime fails on one ONNX operator."""

    op_type: str
    # One of those that `guards._declaration.guard` lists.
    symptom: str
    dtypes: frozenset[ir.DataType]
    # Whether the cure costs too much to be on without `exact=True`.
    costly: bool = False


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    faults: tuple[Fault, ...]

    @functools.cached_property
    def _by_op_type(self) -> dict[str, list[Fault]]:
        found: dict[str, list[Fault]] = {}
        for fault in self.faults:
            found.setdefault(fault.op_type, []).append(fault)
        return found

    def symptoms(self, op_type: str, dtype: ir.DataType | None, *, exact: bool = False) -> set[str]:
        """Those in one dtype, or for None those in any."""
        faults = (f for f in self._by_op_type.get(op_type, ()) if exact or not f.costly)
        return {f.symptom for f in faults if dtype is None or dtype in f.dtypes}


def _faults(
    op_types: str, symptom: str, dtypes: frozenset[ir.DataType] = _FLOATS, *, costly: bool = False
) -> tuple[Fault, ...]:
    return tuple(Fault(op_type, symptom, dtypes, costly) for op_type in op_types.split())


# The CPU provider of version 1.32. Earlier ones also misplace a NaN in TopK.
_ONNXRUNTIME = (
    *_faults("ArgMax ArgMin GlobalMaxPool MaxPool ReduceMax ReduceMin ScatterElements", "nan"),
    *_faults("GRU LSTM", "nan", _FLOATS - _DOUBLE),
    *_faults("LogSoftmax", "nan", _DOUBLE),
    *_faults("Sign", "nan", _HALVES),
    *_faults("Clip GlobalMaxPool MaxPool", "inf"),
    *_faults("ThresholdedRelu", "digits", _HALVES),
    *_faults("Cos Sigmoid Sin Tanh", "digits", _DOUBLE),
    *_faults(
        "Acos Acosh Asin Asinh Atan Atanh Cosh Erf Gelu Mish Sinh Softplus Tan", "missing", _DOUBLE
    ),
    *_faults(
        "Elu GlobalMaxPool HardSigmoid HardSwish LeakyRelu PRelu ThresholdedRelu",
        "missing",
        _DOUBLE,
    ),
    *_faults("ScatterElements ScatterND", "missing", _HALVES),
    *_faults("Sigmoid Where", "digits", costly=True),
    *_faults(
        "CumSum ReduceL1 ReduceL2 ReduceMean ReduceSum", "digits", _FLOATS - _DOUBLE, costly=True
    ),
)

# Measured on OpenVINO and TVM in float32, and assumed of every float.
_OTHERS = (
    *_faults("Clip Elu Exp HardSigmoid Max Min Mul Relu Sign ThresholdedRelu", "nan"),
    *_faults("LogSoftmax ReduceLogSumExp Softmax TopK", "nan"),
    *_faults("ArgMax ArgMin IsInf ReduceMax ReduceMin", "inf"),
    # Not in every version of every runtime.
    *_faults("IsNaN", "missing"),
)

TARGETS = {
    "onnxruntime": Target("onnxruntime", _ONNXRUNTIME),
    "portable": Target("portable", _ONNXRUNTIME + _OTHERS),
}


def get_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"Unknown target {name!r}. Valid targets: {', '.join(TARGETS)}.")
    return TARGETS[name]


def symptoms_behind_old_mark(name: str | None, op_type: str) -> set[str]:
    """What a node is guarded against if it is marked with a target's name alone."""
    return TARGETS[name].symptoms(op_type, None, exact=True) if name in TARGETS else set()
