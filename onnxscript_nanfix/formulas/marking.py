"""The tracer of translations, which trusts the specification and leaves notes for the guards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import cast, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, Tracer, bound_dtypes
from onnxscript_nanfix.graphs.marks import GUARDED_AGAINST, GUARDED_FOR

# In the names of the values that a cure adds.
INSIDE_A_GUARD = "__guard"
_MOVING = set(
    """Cast CastLike Identity Shape Size Reshape Flatten Squeeze Unsqueeze Transpose Concat Slice
    Split SplitToSequence Gather GatherElements""".split()
)


def is_inside_a_guard(name: str | None) -> bool:
    return INSIDE_A_GUARD in (name or "")


def kernel_dtype(schema: onnx.defs.OpSchema, args: Sequence[Any]) -> ir.DataType | None:
    """The dtype that picks a kernel: that of the first operand, but for Where's condition."""
    dtypes = bound_dtypes(schema, args)
    return dtypes.get(schema.inputs[schema.name == "Where"].type_str) if dtypes else None


class MarkingTracer(Tracer):
    """Marks the nodes that are `immune`, and computes bfloat16 in float32."""

    def __init__(self, recorder: Any, *, name: str, **settings: Any) -> None:
        super().__init__(recorder, **settings)
        self._name = name
        # Those that the stock graph has in bfloat16. Few others have a kernel, even on a GPU.
        self.bfloat16_operators: Callable[[], Collection[str]] = frozenset

    def harmless(self, op_type: str) -> set[str]:
        return {symptom for each, symptom in self.immunities if each == op_type}

    def in_float32(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        wide = [widened(each) if isinstance(each, ir.Value) else each for each in args]
        dtype, outputs = kernel_dtype(schema, args), self.emit(schema, wide, kwargs)
        assert dtype is not None
        values = [outputs] if isinstance(outputs, ir.Value) else outputs
        narrow = [cast(each, dtype) if each.dtype == FLOAT else each for each in values]
        return narrow[0] if isinstance(outputs, ir.Value) else narrow

    def substitute(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """What stands in for a node, or None. That is for a subclass to say."""
        return None

    def emit(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name, is_bfloat16 = schema.name, kernel_dtype(schema, args) == ir.DataType.BFLOAT16
        if is_bfloat16 and name not in _MOVING and name not in self.bfloat16_operators():
            return self.in_float32(schema, args, kwargs)
        if (outputs := self.substitute(schema, args, kwargs)) is not None:
            return outputs
        outputs = super().emit(schema, args, kwargs)
        if harmless := self.harmless(name):
            first: Any = outputs if isinstance(outputs, ir.Value) else outputs[0]
            marks = {GUARDED_FOR: self._name, GUARDED_AGAINST: " ".join(sorted(harmless))}
            first.producer().metadata_props.update(marks)
        return outputs
