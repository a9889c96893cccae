"""The tracer under which `op.X` means what the specification says, whatever the runtime."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import onnx
import onnx_ir as ir

from onnxscript_nanfix.formulas import scalars
from onnxscript_nanfix.formulas.basics import cast, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, Tracer, bound_dtypes, immune, tracer
from onnxscript_nanfix.guards._declaration import choose, possible

# The metadata of a node whose symptoms do no harm: the target's name, and those symptoms.
GUARDED_FOR = "pkg.onnxscript_nanfix.guarded_for"
GUARDED_AGAINST = "pkg.onnxscript_nanfix.guarded_against"
_BFLOAT16 = ir.DataType.BFLOAT16
_MOVING = set(
    """Cast CastLike Identity Shape Size Reshape Flatten Squeeze Unsqueeze Transpose Concat Slice
    Split SplitToSequence Gather GatherElements""".split()
)


class Faults(Protocol):
    @property
    def name(self) -> str: ...

    def symptoms(self, op_type: str, dtype: ir.DataType | None, *, exact: bool) -> set[str]: ...


def kernel_dtype(schema: onnx.defs.OpSchema, args: Sequence[Any]) -> ir.DataType | None:
    """The dtype that picks a kernel: that of the first operand, but for Where's condition."""
    dtypes = bound_dtypes(schema, args)
    return dtypes.get(schema.inputs[schema.name == "Where"].type_str) if dtypes else None


class GuardingTracer(Tracer):
    def __init__(self, recorder: Any, *, opset: int, target: Faults, exact: bool) -> None:
        super().__init__(recorder, opset=opset, exact=exact)
        self.target = target
        # Those that the stock graph has in bfloat16. Few others have a kernel, even on a GPU.
        self.bfloat16_operators: Callable[[], Collection[str]] = frozenset
        # Whether any cure was used, and the operators with a symptom that nothing cures.
        self.cured = False
        self.uncured: dict[str, set[str]] = {}

    def _in_float32(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        wide = [widened(each) if isinstance(each, ir.Value) else each for each in args]
        outputs = self.emit(schema, wide, kwargs)
        values = [outputs] if isinstance(outputs, ir.Value) else outputs
        narrow = [cast(each, _BFLOAT16) if each.dtype == FLOAT else each for each in values]
        return narrow[0] if isinstance(outputs, ir.Value) else narrow

    def emit(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name, dtype = schema.name, kernel_dtype(schema, args)
        if dtype == _BFLOAT16 and name not in _MOVING and name not in self.bfloat16_operators():
            return self._in_float32(schema, args, kwargs)
        harmless = {symptom for op_type, symptom in self.immunities if op_type == name}
        symptoms = self.target.symptoms(name, dtype, exact=self.exact) if dtype else set()
        if symptoms := possible(name, symptoms - harmless, args, kwargs):
            if guard := choose(name, symptoms, dtype, args, kwargs):
                self.cured = True
                with immune(name, " ".join(guard.symptoms)):
                    return guard.cure(*args, **kwargs)
            self.uncured[name] = symptoms

        is_arithmetic = name in ("Add", "Sub", "Mul", "Div") and dtype and dtype.is_floating_point()
        if is_arithmetic and (form := scalars.protected(name, *args)) is not None:
            return form
        outputs = super().emit(schema, args, kwargs)
        if harmless:
            first: Any = outputs if isinstance(outputs, ir.Value) else outputs[0]
            marks = {GUARDED_FOR: self.target.name, GUARDED_AGAINST: " ".join(sorted(harmless))}
            first.producer().metadata_props.update(marks)
        return outputs


def shows(op_type: str, symptom: str, dtype: ir.DataType) -> bool:
    """Whether the target has this symptom, for a cure that has a choice of building blocks."""
    current = tracer()
    assert isinstance(current, GuardingTracer)
    return symptom in current.target.symptoms(op_type, dtype, exact=current.exact)


def can_be_minus_inf(x: ir.Value) -> bool:
    source = x.producer()
    return x.meta.get(can_be_minus_inf.__name__, source is None or source.op_type != "Relu")
