"""The tracer under which `op.X` means what the specification says, whatever the runtime."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import onnx
import onnx_ir as ir

from onnxscript_nanfix.formulas import scalars
from onnxscript_nanfix.formulas.basics import cast, widened
from onnxscript_nanfix.formulas.tracing import FLOAT, HALVES, Tracer, bound_dtypes, immune, tracer
from onnxscript_nanfix.guards._declaration import choose, possible

# The metadata of a node whose symptoms do no harm: the target's name, and those symptoms.
GUARDED_FOR = "pkg.onnxscript_nanfix.guarded_for"
GUARDED_AGAINST = "pkg.onnxscript_nanfix.guarded_against"
# The cure of any operator that has no float16 kernel.
IN_FLOAT32 = "in_float32"
_FLOAT16, _BFLOAT16 = HALVES
_MOVING = set(
    """Cast CastLike Identity Shape Size Reshape Flatten Squeeze Unsqueeze Transpose Concat Slice
    Split SplitToSequence Gather GatherElements""".split()
)


class Faults(Protocol):
    @property
    def name(self) -> str: ...

    def symptoms(self, op_type: str, dtype: ir.DataType | None, *, exact: bool) -> set[str]: ...

    def failed(self, op_type: str, dtype: ir.DataType | None) -> Collection[str]: ...

    def uncured(self, op_type: str, dtype: ir.DataType | None) -> Collection[str]: ...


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
        # By operator, the symptoms that no value can reach.
        self.absent: Mapping[str, set[str]] = {}
        # The operators and names of the cures used, and the symptoms that nothing cures.
        self.cures: list[tuple[str, str]] = []
        self.uncured: dict[str, set[str]] = {}

    def _in_float32(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        wide = [widened(each) if isinstance(each, ir.Value) else each for each in args]
        dtype, outputs = kernel_dtype(schema, args), self.emit(schema, wide, kwargs)
        assert dtype is not None
        values = [outputs] if isinstance(outputs, ir.Value) else outputs
        narrow = [cast(each, dtype) if each.dtype == FLOAT else each for each in values]
        return narrow[0] if isinstance(outputs, ir.Value) else narrow

    def emit(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name, dtype = schema.name, kernel_dtype(schema, args)
        if dtype == _BFLOAT16 and name not in _MOVING and name not in self.bfloat16_operators():
            return self._in_float32(schema, args, kwargs)
        harmless = {symptom for op_type, symptom in self.immunities if op_type == name}
        symptoms = self.target.symptoms(name, dtype, exact=self.exact) if dtype else set()
        symptoms = symptoms.difference(harmless, self.absent.get(name, ()))
        if symptoms := possible(name, symptoms, args, kwargs):
            failed = self.target.failed(name, dtype)
            if guard := choose(name, symptoms, dtype, args, kwargs, failed):
                self.cures.append((name, guard.name))
                if left := symptoms.intersection(self.target.uncured(name, dtype)):
                    self.uncured[name] = left
                with immune(name, " ".join(guard.symptoms)):
                    return guard.cure(*args, **kwargs)
            if dtype == _FLOAT16 and "missing" in symptoms and IN_FLOAT32 not in failed:
                self.cures.append((name, IN_FLOAT32))
                return self._in_float32(schema, args, kwargs)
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


def shows(op_type: str, symptoms: str, dtype: ir.DataType) -> bool:
    """Whether the target has any of these, for a cure that has a choice of building blocks."""
    current = tracer()
    assert isinstance(current, GuardingTracer)
    known = current.target.symptoms(op_type, dtype, exact=current.exact)
    return not known.isdisjoint(symptoms.split())


def can_be_negative(x: ir.Value) -> bool:
    source = x.producer()
    return x.meta.get(can_be_negative.__name__, source is None or source.op_type != "Relu")
