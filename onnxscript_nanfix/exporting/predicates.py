"""Conditions as ONNX nodes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from onnxscript_nanfix.capture.conditions import Condition, Point, variable

BOOL, DOUBLE = ir.DataType.BOOL, ir.DataType.DOUBLE
INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
# By the name of sympy's or torch's class. Each list of operands is folded from the left.
_FOLDED = {"Add": "Add", "Mul": "Mul", "And": "And", "Or": "Or"}
_COMPARED = {"Equality": "Equal", "StrictLessThan": "Less", "StrictGreaterThan": "Greater"}
_NEGATED = {"Unequality": "Equal", "GreaterThan": "Less", "LessThan": "Greater"}
_ROUNDED = {
    **dict.fromkeys(("FloorToInt", "floor"), "Floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "Ceil"),
    "RoundToInt": "Round",
}


class Predicates:
    """Writes expressions in int64 and float64, as Python computes them.

    Args:
        sizes: For each variable, an input and its axis, or None if the input is the number.
    """

    def __init__(self, sizes: Mapping[str, tuple[ir.Value, int | None]]) -> None:
        self._sizes = sizes
        self.nodes: list[ir.Node] = []
        self.write = functools.cache(self._write)

    def op(self, op_type: str, dtype: Any, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        self.nodes.append(node := ir.node(op_type, inputs, attributes))
        node.outputs[0].dtype = dtype
        if op_type != "Shape":
            node.outputs[0].shape = ir.Shape([])
        return node.outputs[0]

    def _number(self, value: Any, dtype: ir.DataType = INT64) -> ir.Value:
        return self.op("Constant", dtype, value=ir.tensor(np.array(value, dtype.numpy())))

    def _cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return x if x.dtype == dtype else self.op("Cast", dtype, x, to=dtype)

    def _size(self, name: str) -> ir.Value:
        value, axis = self._sizes[name]
        if axis is None:
            return value
        # tract and TVM keep a shape symbolic until it is cast, and tract then misjudges `==`.
        # OpenVINO would round a float.
        sizes = self._cast(self.op("Shape", INT64, value), INT32)
        sizes.shape = None
        return self._cast(self.op("Gather", INT32, sizes, self._number(axis)), INT64)

    def _divisor(self, x: ir.Value) -> ir.Value:
        """A division of integers by 0 may end the process. The model never gets that far."""
        if (tensor := ir.convenience.get_const_tensor(x)) is not None and tensor.numpy():
            # A test of a constant would be placed on a GPU, and draw all that follows there.
            return x
        is_zero = self.op("Equal", BOOL, x, self._number(0))
        return self.op("Add", INT64, x, self._cast(is_zero, INT64))

    def _floor_divide(self, a: ir.Value, b: ir.Value) -> ir.Value:
        divisor = self._divisor(b)
        whole = self.op("Sub", INT64, a, self.op("Mod", INT64, a, divisor))
        return self.op("Div", INT64, whole, divisor)

    def _extreme(self, comparison: str) -> Callable[[ir.Value, ir.Value], ir.Value]:
        return lambda a, b: self.op("Where", a.dtype, self.op(comparison, BOOL, a, b), a, b)

    def _write(self, expression: Any) -> ir.Value:
        if expression.is_Symbol:
            return self._size(expression.name)
        if expression in (sympy.true, sympy.false):
            return self._number(bool(expression), BOOL)
        if expression.is_Integer:
            return self._number(int(expression))
        if expression.is_Number:
            return self._number(float(expression), DOUBLE)
        if expression.is_Pow and expression.is_integer and expression.exp.is_Integer:
            return self._apply("Mul", [self.write(expression.base)] * int(expression.exp), True)
        operands = [self.write(each) for each in expression.args]
        if any(each.dtype == DOUBLE for each in operands):
            operands = [
                each if each.dtype == BOOL else self._cast(each, DOUBLE) for each in operands
            ]
        return self._apply(type(expression).__name__, operands, bool(expression.is_integer))

    def _apply(self, name: str, operands: list[ir.Value], is_integer: bool) -> ir.Value:
        first, last = operands[0], operands[-1]
        if name in _FOLDED:
            return functools.reduce(
                functools.partial(self.op, _FOLDED[name], first.dtype), operands
            )
        if name in _COMPARED:
            return self.op(_COMPARED[name], BOOL, *operands)
        if name in _NEGATED:
            return self.op("Not", BOOL, self.op(_NEGATED[name], BOOL, *operands))
        if name in ("Not", "Abs"):
            return self.op(name, first.dtype, first)
        if name in ("Max", "Min"):
            return functools.reduce(self._extreme("Greater" if name == "Max" else "Less"), operands)
        if name in ("FloorDiv", "CleanDiv") and first.dtype == INT64:
            return self._floor_divide(first, last)
        if name in ("Mod", "PythonMod") and first.dtype == INT64:
            return self.op("Mod", INT64, first, self._divisor(last))
        if name == "Identity":
            return first
        if name == "Where":
            return self.op("Where", last.dtype, *operands)
        result = self._in_floats(name, [self._cast(each, DOUBLE) for each in operands])
        if is_integer and "Pow" in name:
            result = self.op("Round", DOUBLE, result)
        return self._cast(result, INT64) if is_integer else result

    def _in_floats(self, name: str, operands: list[ir.Value]) -> ir.Value:
        if name in ("ToFloat", "TruncToInt"):
            return operands[0]
        if name == "TruncToFloat":
            return self._cast(self._cast(operands[0], INT64), DOUBLE)
        if name in _ROUNDED:
            return self.op(_ROUNDED[name], DOUBLE, *operands)
        if name in ("IntTrueDiv", "FloatTrueDiv"):
            return self.op("Div", DOUBLE, *operands)
        if name in ("Pow", "PowByNatural", "FloatPow"):
            return self.op("Pow", DOUBLE, *operands)
        if name in ("OpaqueUnaryFn_sqrt", "OpaqueUnaryFn_log", "OpaqueUnaryFn_exp"):
            return self.op(name.rpartition("_")[2].title(), DOUBLE, *operands)
        raise NotImplementedError(name)


@functools.lru_cache(4096)
def _can_write(expression: sympy.Basic) -> bool:
    stand_in = ir.val("size", INT64, [])
    try:
        Predicates({each.name: (stand_in, None) for each in expression.free_symbols}).write(
            expression
        )
    except NotImplementedError:
        return False
    return True


def writable(condition: Condition, point: Point) -> list[Condition]:
    """A condition that ONNX can't compute holds for the sizes that it was met at."""
    if condition.decision or _can_write(condition.expression):
        return [condition]
    fixed = (sympy.Eq(variable(name), point[name]) for name in sorted(condition.names))
    return [dataclasses.replace(condition, expression=each, is_number=True) for each in fixed]
