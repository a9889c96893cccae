"""An ONNX Script evaluator under which `op.X` means what the specification says.

It stands between a formula and whatever records the nodes, and does three things:

- Every value gets its dtype, so a Python number becomes a constant of its neighbour's dtype and
  never passes through float32.
- An operator that the target gets wrong is replaced by the formula registered for it.
- A constant that an optimizer would mistake for 0 or 1 is kept from it.

A stock torchlib function that runs under it gains all three.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript
from onnxscript import evaluator

from onnxscript_nanfix.targets import Target

# ONNX Script's annotations describe script mode. A traced value is an `ir.Value` with operators.
op: Any = onnxscript.opset18
Tensor: TypeAlias = Any
Number: TypeAlias = bool | int | float

BOOL = ir.DataType.BOOL
INT64 = ir.DataType.INT64
FLOAT = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE
HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_Formula = TypeVar("_Formula", bound=Callable[..., Any])
# Marks a node inside its own replacement, so that a repair doesn't replace it again.
GUARDED_FOR = "pkg.onnxscript_nanfix.guarded_for"
_NUMBER = "pkg.onnxscript_nanfix.number"
_FIXED_TYPES = {"tensor(bool)": BOOL, "tensor(int64)": INT64}
_replacements: dict[str, Callable[..., Any]] = {}
_always_replaced: set[str] = set()


def replaces(op_type: str, *, always: bool = False) -> Callable[[_Formula], _Formula]:
    """Register a formula that stands in for an operator on the targets that get it wrong.

    It takes the operator's inputs and attributes. Inside it, the operator itself is the bare node.
    With `always`, it stands in on every target, for floating-point operands.
    """

    def register(formula: _Formula) -> _Formula:
        _replacements[op_type] = formula
        if always:
            _always_replaced.add(op_type)
        return formula

    return register


class Tracer:
    """Passes operators on to `recorder`, an evaluator that turns them into nodes."""

    def __init__(self, recorder: Any, *, opset: int, target: Target, exact: bool) -> None:
        self.recorder = recorder
        self.opset = opset
        self.target = target
        self.exact = exact
        self._bare: frozenset[str] = frozenset()

    @contextlib.contextmanager
    def bare(self, *op_types: str) -> Iterator[None]:
        """Emit these operators as they are, where a formula knows that their faults can't arise."""
        before = self._bare
        self._bare = before.union(op_types)
        try:
            yield
        finally:
            self._bare = before

    def eval(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name = schema.name
        if name in ("Cast", "CastLike") and (number := number_of(args[0])) is not None:
            to = args[1] if len(args) > 1 else kwargs["to"]
            to = getattr(to, "dtype", None) if name == "CastLike" else ir.DataType(to)
            if to is not None:
                return constant(number, to)

        args, dtypes = _type_numbers(schema, args)
        # The dtype that picks a kernel is that of the first operand, but for Where's condition.
        dtype = dtypes.get("T", dtypes.get("T1"))
        if name not in self._bare and self._must_replace(name, dtype):
            with self.bare(name):
                return _replacements[name](*args, **kwargs)

        outputs = self.recorder.eval(schema, args, kwargs)
        _set_dtypes(schema, outputs, dtypes, args, kwargs)
        if name in self._bare and name not in _always_replaced:
            first: Tensor = outputs if isinstance(outputs, ir.Value) else outputs[0]
            first.producer().metadata_props[GUARDED_FOR] = self.target.name
        return outputs

    def eval_function(
        self, function: onnxscript.OnnxFunction, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        # Traced, not called: as an ONNX function its float attributes would be float32.
        return function.function(*args, **kwargs)

    def _must_replace(self, op_type: str, dtype: ir.DataType | None) -> bool:
        if op_type in _always_replaced:
            return dtype is not None and dtype.is_floating_point()
        return bool(self.target.symptoms(op_type, dtype, exact=self.exact))

    def shows(self, op_type: str, symptom: str, x: Tensor) -> bool:
        """Whether the target has this symptom in this operator, for x's dtype."""
        return symptom in self.target.symptoms(op_type, x.dtype, exact=self.exact)


def tracer() -> Tracer:
    """The tracer that the calling formula runs under."""
    current: Any = evaluator.default()
    if not isinstance(current, Tracer):
        raise RuntimeError("A formula was called outside a Tracer.")
    return current


def constant(value: Any, dtype: ir.DataType) -> Tensor:
    """A constant of the given dtype from a number or an array, converted as torch would."""
    array = np.asarray(value)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype in HALVES:
            array = array.astype(np.float32)
        result = op.Constant(value=ir.tensor(array.astype(dtype.numpy()), dtype=dtype))
    result.shape = ir.Shape(array.shape)
    return result


def number_of(value: Any) -> Number | None:
    """The value of a Python number or of a 0-d constant; None for anything else."""
    if isinstance(value, Number):
        return value
    return value.meta.get(_NUMBER) if isinstance(value, ir.Value) else None


def _type_numbers(
    schema: onnx.defs.OpSchema, args: Sequence[Any]
) -> tuple[list[Any], dict[str, ir.DataType]]:
    """Bind the schema's type variables, and turn Python numbers into constants of those types."""
    variables = [formal.type_str for formal in schema.inputs]
    if variables and schema.max_input > len(variables):
        variables += variables[-1:] * len(args)
    dtypes = {
        variable: arg.type.dtype
        for variable, arg in zip(variables, args, strict=False)
        if isinstance(arg, ir.Value) and isinstance(arg.type, ir.TensorType)
    }
    typed = list(args)
    for position, (variable, arg) in enumerate(zip(variables, args, strict=False)):
        if isinstance(arg, Number) and variable in dtypes:
            typed[position] = constant(arg, dtypes[variable])
    return typed, dtypes


def _set_dtypes(
    schema: onnx.defs.OpSchema,
    outputs: Any,
    dtypes: Mapping[str, ir.DataType],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    if schema.name == "Cast":
        outputs.dtype = ir.DataType(args[1] if len(args) > 1 else kwargs["to"])
    elif schema.name == "Constant":
        _describe_constant(outputs, kwargs)
    else:
        allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        values = [outputs] if isinstance(outputs, ir.Value) else outputs
        for position, value in enumerate(values):
            variable = schema.outputs[min(position, len(schema.outputs) - 1)].type_str
            choices = allowed.get(variable, [variable])
            fixed = _FIXED_TYPES.get(choices[0]) if len(choices) == 1 else None
            if (dtype := dtypes.get(variable, fixed)) is not None:
                value.dtype = dtype


def _describe_constant(output: ir.Value, attributes: Mapping[str, Any]) -> None:
    ((kind, value),) = ((key, value) for key, value in attributes.items() if value is not None)
    if kind.startswith(("value_float", "value_int")):
        output.dtype = FLOAT if kind.startswith("value_float") else INT64
        if isinstance(value, Number):
            output.meta[_NUMBER] = value
    elif isinstance(value, ir.TensorProtocol):
        output.dtype = value.dtype
        if len(value.shape) == 0 and isinstance(number := value.numpy().item(), Number):
            output.meta[_NUMBER] = number
