"""`op`, with which formulas are written, and the tracer that turns its calls into nodes.

Under a tracer every value has its dtype, so a Python number becomes a constant of its neighbour's
dtype and never passes through float32. ONNX Script's own opsets can't serve: they record through
one evaluator for the whole process, and its graph builder can't record into torch's exporter.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

Number: TypeAlias = bool | int | float

BOOL = ir.DataType.BOOL
INT64 = ir.DataType.INT64
FLOAT = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE
HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

NUMBER = "pkg.onnxscript_nanfix.number"
# On a float32 that stands for a Python float, the same value in float64.
WIDE = "pkg.onnxscript_nanfix.wide"
_MOST_AXES = 64
_FIXED_TYPES = {"tensor(bool)": BOOL, "tensor(int64)": INT64}
_current: contextvars.ContextVar[Tracer] = contextvars.ContextVar("tracer")


@functools.cache
def _schema(op_type: str) -> onnx.defs.OpSchema:
    opsets = range(18, onnx.defs.onnx_opset_version() + 1)
    return onnx.defs.get_schema(op_type, next((n for n in opsets if onnx.defs.has(op_type, n)), 18))


class _Opset:
    """The operators of opset 18, and later ones as they first appeared."""

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: tracer().eval(_schema(op_type), args, kwargs)


op = _Opset()


def _binary(op_type: str, *, reflected: bool = False) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: getattr(op, op_type)(*((b, a) if reflected else (a, b)))


class Tensor(ir.Value):
    """A traced value. Those that torch's exporter makes have the same operators."""

    dtype: ir.DataType
    # Known for the arguments of a translation.
    shape: ir.Shape

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __lt__, __gt__ = _binary("Div"), _binary("Less"), _binary("Greater")
    __le__, __ge__ = _binary("LessOrEqual"), _binary("GreaterOrEqual")

    def __neg__(self) -> Tensor:
        return op.Neg(self)


class Tracer:
    """An ONNX Script evaluator that types values, and has `recorder`, another, make the nodes."""

    def __init__(
        self, recorder: Any, *, opset: int, exact: bool, is_for_cuda: bool = False
    ) -> None:
        self.recorder, self.opset, self.exact = recorder, opset, exact
        self.is_for_cuda = is_for_cuda
        # Pairs of an operator and a symptom that does no harm in the nodes now being made.
        self.immunities: frozenset[tuple[str, str]] = frozenset()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def eval(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name = schema.name
        # Stock functions hand in constants as tensors too.
        args = [op.Constant(value=each) if isinstance(each, ir.Tensor) else each for each in args]
        if name in ("Cast", "CastLike") and (number := number_of(args[0])) is not None:
            to = args[1] if len(args) > 1 else kwargs["to"]
            to = getattr(to, "dtype", None) if name == "CastLike" else ir.DataType(to)
            if to is not None:
                return constant(number, to)
        if name in ("Cast", "CastLike") and isinstance(args[0], ir.Value):
            args = [args[0].meta.get(WIDE, args[0]), *args[1:]]
        dtypes, typed = bound_dtypes(schema, args), list(args)
        for position, (variable, arg) in enumerate(
            zip(variables(schema, args), args, strict=False)
        ):
            if isinstance(arg, Number) and variable in dtypes:
                typed[position] = constant(arg, dtypes[variable])
        return self.emit(schema, typed, kwargs)

    def emit(
        self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        outputs = self.recorder.eval(schema, args, kwargs)
        _set_dtypes(schema, outputs, args, kwargs)
        return outputs

    def eval_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # Traced, not called: as an ONNX function its float attributes would be float32.
        return function.function(*args, **kwargs)


def tracer() -> Tracer:
    """The tracer that the calling formula runs under."""
    return _current.get()


@contextlib.contextmanager
def immune(op_types: str, symptoms: str) -> Iterator[None]:
    """Say that these symptoms of these operators can do no harm here, so they need no guard."""
    current, before = tracer(), tracer().immunities
    current.immunities |= {(each, one) for each in op_types.split() for one in symptoms.split()}
    try:
        yield
    finally:
        current.immunities = before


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
    return value.meta.get(NUMBER) if isinstance(value, ir.Value) else None


def whole_numbers_of(value: Any) -> list[int] | None:
    """The elements of a small constant of integers; None for anything else."""
    if not isinstance(value, ir.Value):
        return list(value) if isinstance(value, Sequence) else None
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.size > _MOST_AXES:
        return None
    return tensor.numpy().ravel().tolist() if tensor.dtype.is_integer() else None


def known_lengths(x: ir.Value) -> list[int | None] | None:
    """With None for an axis that is dynamic, or in place of all if the rank is unknown."""
    if x.shape is None:
        return None
    # Paddle writes -1 for a dynamic axis.
    return [size if isinstance(size, int) and size >= 0 else None for size in x.shape]


def may_be_nan(value: Any) -> bool:
    """Not if it is left out, or is a constant of another value."""
    number = number_of(value)
    return value is not None and (number is None or number != number)


def variables(schema: onnx.defs.OpSchema, args: Sequence[Any]) -> list[str]:
    """The type variable of each input."""
    found = [formal.type_str for formal in schema.inputs]
    return found + found[-1:] * len(args) if schema.max_input > len(found) else found


def bound_dtypes(schema: onnx.defs.OpSchema, args: Sequence[Any]) -> dict[str, ir.DataType]:
    return {
        variable: arg.type.dtype
        for variable, arg in zip(variables(schema, args), args, strict=False)
        if isinstance(arg, ir.Value) and isinstance(arg.type, ir.TensorType)
    }


def _set_dtypes(
    schema: onnx.defs.OpSchema, outputs: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    if schema.name == "Cast":
        outputs.dtype = ir.DataType(args[1] if len(args) > 1 else kwargs["to"])
    elif schema.name == "Constant":
        _describe_constant(outputs, kwargs)
    else:
        allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        dtypes = bound_dtypes(schema, args)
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
            output.meta[NUMBER] = value
    elif isinstance(value, ir.TensorProtocol):
        output.dtype = value.dtype
        if len(value.shape) == 0 and isinstance(number := value.numpy().item(), Number):
            output.meta[NUMBER] = number
