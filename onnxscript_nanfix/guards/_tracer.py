"""The tracer under which `op.X` means what the specification says, whatever the runtime."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import onnx
import onnx_ir as ir

from onnxscript_nanfix.formulas import scalars
from onnxscript_nanfix.formulas.marking import MarkingTracer, kernel_dtype
from onnxscript_nanfix.formulas.tracing import immune, tracer
from onnxscript_nanfix.guards._declaration import choose, possible

# The cure of any operator that has no float16 kernel.
IN_FLOAT32 = "in_float32"


class Faults(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def computes_with_shapes(self) -> bool: ...

    @property
    def is_cuda(self) -> bool: ...

    def symptoms(
        self, op_type: str, dtype: ir.DataType | None, *, exact: bool, seen: bool = False
    ) -> set[str]: ...

    def failed(self, op_type: str, dtype: ir.DataType | None) -> Collection[str]: ...

    def uncured(self, op_type: str, dtype: ir.DataType | None) -> Collection[str]: ...


class GuardingTracer(MarkingTracer):
    """For cures and for the table, whose nodes meet optimizers that are not ours."""

    def __init__(self, recorder: Any, *, opset: int, target: Faults, exact: bool) -> None:
        super().__init__(
            recorder, opset=opset, exact=exact, name=target.name, is_for_cuda=target.is_cuda
        )
        self.target = target
        # By operator, the symptoms that no value can reach.
        self.absent: Mapping[str, set[str]] = {}
        # The operators whose small errors can be seen, so that their costly cures apply.
        self.seen: Collection[str] = ()
        # The operators and names of the cures used, and the symptoms that nothing cures.
        self.cures: list[tuple[str, str]] = []
        self.uncured: dict[str, set[str]] = {}

    def substitute(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name, dtype = schema.name, kernel_dtype(schema, args)
        if dtype is None:
            return None
        symptoms = self.target.symptoms(name, dtype, exact=self.exact, seen=name in self.seen)
        symptoms = symptoms.difference(self.harmless(name), self.absent.get(name, ()))
        if symptoms := possible(name, symptoms, args, kwargs):
            failed = self.target.failed(name, dtype)
            if guard := choose(name, symptoms, dtype, args, kwargs, failed):
                self.cures.append((name, guard.name))
                if left := symptoms.intersection(self.target.uncured(name, dtype)):
                    self.uncured[name] = left
                with immune(name, " ".join(guard.symptoms)):
                    return guard.cure(*args, **kwargs)
            if dtype == ir.DataType.FLOAT16 and "missing" in symptoms and IN_FLOAT32 not in failed:
                self.cures.append((name, IN_FLOAT32))
                return self.in_float32(schema, args, kwargs)
            self.uncured[name] = symptoms
        if name in ("Add", "Sub", "Mul", "Div") and dtype.is_floating_point():
            return scalars.protected(name, *args)
        return None


def shows(op_type: str, symptoms: str, dtype: ir.DataType) -> bool:
    """Whether the target has any of these, for a cure that has a choice of building blocks."""
    current = tracer()
    assert isinstance(current, GuardingTracer)
    known = current.target.symptoms(op_type, dtype, exact=current.exact)
    return not known.isdisjoint(symptoms.split())


def computes_with_shapes() -> bool:
    current = tracer()
    assert isinstance(current, GuardingTracer)
    return current.target.computes_with_shapes


# Sums of values above this don't overflow.
FAR_BELOW = -1e30
# Half of any finite float32 plus this is above 1. Protobuf's JSON can't hold the limit itself.
ABOVE_HALF_THE_LIMIT = 3e38


def can_be_far_below(x: ir.Value) -> bool:
    source = x.producer()
    return x.meta.get(can_be_far_below.__name__, source is None or source.op_type != "Relu")


def is_an_input(x: ir.Value) -> bool:
    """Whether it is an input of the graph, or stands in for one."""
    return x.meta.get(is_an_input.__name__, x.is_graph_input())
