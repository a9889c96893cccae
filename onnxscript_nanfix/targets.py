"""What each runtime gets wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

_DOUBLE = frozenset({ir.DataType.DOUBLE})
_FLOATS = _DOUBLE | {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}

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


_ONNXRUNTIME = Target(
    "onnxruntime",
    faults={
        # A missing bound is taken for the largest finite value.
        "Clip": _FLOATS,
        # A NaN is dropped, depending on its position.
        **dict.fromkeys(("ArgMax", "ArgMin", "ReduceMax", "ReduceMin"), _FLOATS),
    },
    costly_faults={},
)

TARGETS = {target.name: target for target in (_ONNXRUNTIME,)}


def get_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"Unknown target {name!r}. Valid targets: {', '.join(TARGETS)}.")
    return TARGETS[name]
