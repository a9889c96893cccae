"""The dtypes that an operator takes and gives, also for ONNX Runtime's own operators."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir


@dataclasses.dataclass(frozen=True)
class Signature:
    # The type variable of each of a node's inputs and outputs.
    inputs: list[str]
    outputs: list[str]
    # By variable, types such as "tensor(float)".
    allowed: Mapping[str, Sequence[str]]
    is_standard: bool

    def allows(self, variable: str, dtype: ir.DataType) -> bool:
        return f"tensor({dtype.name.lower()})" in self.allowed.get(variable, ())

    def only_dtype(self, variable: str) -> ir.DataType | None:
        types = self.allowed.get(variable, [variable])
        is_one = len(types) == 1 and types[0].startswith("tensor(")
        return ir.DataType[types[0].removeprefix("tensor(")[:-1].upper()] if is_one else None


@functools.cache
def _of_onnx_runtime() -> dict[tuple[str, str], Any]:
    with contextlib.suppress(ImportError):
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

        return {(each.domain, each.name): each for each in get_all_operator_schema()}
    return {}


def signature(node: ir.Node, opsets: Mapping[str, int]) -> Signature | None:
    counts = len(node.inputs), len(node.outputs)
    return _signature(node.op_type, node.domain, opsets.get(node.domain, 0), *counts)


@functools.lru_cache(1024)
def _signature(
    op_type: str, domain: str, opset: int, inputs: int, outputs: int
) -> Signature | None:
    schema: Any
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        schema = _of_onnx_runtime().get((domain, op_type))
    if schema is None:
        return None
    is_standard = isinstance(schema, onnx.defs.OpSchema)

    def variables(formals: Sequence[Any], count: int) -> list[str]:
        names = [each.type_str if is_standard else each.typeStr for each in formals]
        # The last may be variadic.
        return (names + names[-1:] * count)[:count]

    return Signature(
        variables(schema.inputs, inputs),
        variables(schema.outputs, outputs),
        {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints},
        is_standard,
    )
