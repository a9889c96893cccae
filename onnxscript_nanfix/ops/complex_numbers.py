"""Operators on complex tensors. The table never sees these, so only `export()` has them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.capture.complex_nodes import ComplexCall
from onnxscript_nanfix.formulas.basics import cast, ints, size_of, sliced, vector
from onnxscript_nanfix.formulas.complex_numbers import Complex
from onnxscript_nanfix.formulas.signs import is_infinite
from onnxscript_nanfix.formulas.tracing import BOOL, Tensor, op
from onnxscript_nanfix.ops import _binding, reductions, shapes, spectra
from onnxscript_nanfix.ops._declaration import Witness, declare, translates

COMPLEX = declare(
    "complex",
    "Most operators fail on complex tensors, and angle is wrong on the axes. Needs export().",
    Witness("torch.complex(x, y).angle()", {"x": [-1.0, -1.0], "y": [0.0, -0.0]}),
    ulp=16,
    cases=tuple(
        f"torch.view_as_real(torch.{f}(x.double(), y.double()))" for f in ("complex", "polar")
    ),
)

_PARTS = "pkg.onnxscript_nanfix.parts"
# Each of the two parts goes through these by itself.
_LINEAR = set(
    """alias as_strided broadcast_in_dim broadcast_to cat chunk clone col2im concat concatenate
    constant_pad_nd contiguous copy cumsum detach diagonal diagonal_copy diagonal_scatter
    embedding expand expand_as fill flatten flip full full_like gather im2col index
    index_put index_select lift_fresh_copy masked_fill masked_scatter masked_select mean
    mT narrow neg new_full pad permute pixel_shuffle pixel_unshuffle put repeat
    repeat_interleave reshape resolve_conj resolve_neg roll scalar_tensor scatter_add
    select select_scatter slice slice_scatter squeeze stack sum t tile transpose tril triu
    unbind unflatten unfold unfold_backward unsqueeze view view_as view_copy view_of where
    _unsafe_index _unsafe_index_put _unsafe_view""".split()
)
# These make a real tensor, whatever its dtype.
_REAL = set("ones ones_like new_ones zeros zeros_like new_zeros".split())
# These may give a real tensor: they take the dtype that is named, or that of their first operand.
_CONVERTING = set("copy diagonal_scatter fill mean select_scatter slice_scatter".split())
_VALUES = ("value", "fill_value", "s")


@translates(COMPLEX, "complex")
def aten_complex(real: Tensor, imag: Tensor) -> Tensor:
    return _packed(Complex(op.Expand(real, op.Shape(imag)), op.Expand(imag, op.Shape(real))))


@translates(COMPLEX, "polar")
def aten_polar(abs: Tensor, angle: Tensor) -> Tensor:
    return _packed(Complex.polar(abs, angle))


def _packed(z: Complex) -> Tensor:
    pairs = z.pack()
    # The next operator reads the parts. Given no dtype, the exporter adds the last axis.
    pairs.meta[_PARTS], pairs.type = z, None
    return pairs


def _unpacked(pairs: Tensor) -> Complex:
    z = pairs.meta.get(_PARTS) or Complex.unpack(pairs)
    for part in (z.real, z.imag):
        part.dtype, part.shape = pairs.dtype, ir.Shape(pairs.shape[:-1])
    return z


@dataclasses.dataclass(frozen=True)
class _Call:
    # The dtype of the parts, and the translation of the same operator on real tensors.
    dtype: ir.DataType
    on_reals: Callable[..., Any] | None

    def lift(self, operand: Any) -> Complex:
        """Any operand as a complex one of the call's dtype."""
        if isinstance(operand, ir.Value):
            zeros = op.Expand(cast(0, self.dtype), op.Shape(operand))
            zeros.shape = operand.shape
            operand = Complex(operand, zeros)  # type: ignore[arg-type]
        result = Complex(cast(operand.real, self.dtype), cast(operand.imag, self.dtype))
        result.real.shape = result.imag.shape = getattr(operand.real, "shape", ir.Shape([]))
        return result

    def real(self, *args: Any, **kwargs: Any) -> Any:
        assert self.on_reals is not None
        result = _binding.untraced(self.on_reals, *args, **kwargs)
        for value in result if isinstance(result, Sequence) else [result]:
            value.dtype = self.dtype
        return result


def _linear(call: _Call, arguments: dict[str, Any], positional: int) -> Any:
    def part(name: str, given: Any, which: str) -> Any:
        if isinstance(given, list | tuple):
            return [part(name, each, which) for each in given]
        if isinstance(given, ir.DataType):
            return call.dtype
        is_data = name in ("self", "other", "src", "values", "tensors", "a", "b", *_VALUES)
        if isinstance(given, Complex) or (is_data and isinstance(given, ir.Value)):
            return getattr(call.lift(given), which)
        is_number = is_data and isinstance(given, int | float | complex)
        return float(getattr(given, which)) if is_number else given

    def run(which: str) -> Any:
        parts = [(name, part(name, given, which)) for name, given in arguments.items()]
        return call.real(*(each for _, each in parts[:positional]), **dict(parts[positional:]))

    real, imag = run("real"), run("imag")
    return list(map(Complex, real, imag)) if isinstance(real, Sequence) else Complex(real, imag)


def _power(call: _Call, base: Any, exponent: Any) -> Complex:
    z, one = call.lift(base), call.lift(1)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, -1, -2, 0.5, -0.5):
        size = abs(exponent)
        result = z.sqrt() if size < 1 else functools.reduce(Complex.__mul__, [z] * int(size))
        return result if exponent > 0 else one / result
    if isinstance(exponent, int | float) and exponent == 0:
        return one.map(lambda part: op.Expand(part, op.Shape(z.real)))
    w = call.lift(exponent)
    result = (z.log() * w).exp()
    # The log of 0 is infinite, which would make the angle NaN.
    vanishes = op.And(_equal(call, z, 0), w.real > 0)
    return result.map(lambda part: op.Where(vanishes, 0, part))


def _sum(sign: Callable[..., Complex], call: _Call, a: Any, b: Any, alpha: Any = 1) -> Complex:
    return sign(call.lift(a), call.lift(b) if alpha == 1 else call.lift(b) * call.lift(alpha))


def _matmul(call: _Call, a: Any, b: Any) -> Complex:
    return call.lift(a).product(op.MatMul, call.lift(b))


def _addmm(call: _Call, self: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Complex:
    product = _matmul(call, a, b) * call.lift(alpha)
    return product + call.lift(self) * call.lift(beta) if beta else product


def _einsum(call: _Call, equation: str, tensors: Sequence[Any], path: Any = None) -> Complex:
    """The sum over every choice of a part from each operand."""

    def terms(chosen: list[Tensor]) -> Complex:
        z = call.lift(tensors[len(chosen)])
        if len(chosen) == len(tensors) - 1:
            return z.map(lambda part: call.real(equation, [*chosen, part]))
        return terms([*chosen, z.real]) + terms([*chosen, z.imag]).turned(1)

    return terms([])


def _norm(call: _Call, z: Complex, *args: Any, dtype: Any = None) -> Tensor:
    size = call.lift(z).abs()
    size.shape = z.real.shape
    return reductions.aten_linalg_vector_norm(size, *args)


def _equal(call: _Call, a: Any, b: Any) -> Tensor:
    a, b = call.lift(a), call.lift(b)
    return op.And(op.Equal(a.real, b.real), op.Equal(a.imag, b.imag))


def _convert(call: _Call, x: Any, dtype: Any = -1, **_: Any) -> Any:
    if dtype in (-1, None) or ir.DataType(dtype) in _binding.COMPLEX_DTYPES:
        return call.lift(x)
    return op.Not(_equal(call, x, 0)) if dtype == BOOL else op.Cast(x.real, to=dtype)


def _on_converted(call: _Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    dtype = kwargs.get("dtype") or args[0].dtype

    def converted(z: Complex) -> Tensor:
        x = _convert(call, z, dtype)
        x.dtype, x.shape = dtype, z.real.shape
        return x

    assert call.on_reals is not None
    reals = [converted(each) if isinstance(each, Complex) else each for each in args]
    return _binding.untraced(call.on_reals, *reals, **kwargs)


def _split(call: _Call, z: Complex, sizes: Sequence[Any], dim: int = 0) -> list[Complex]:
    ends = [ints(0)]
    for size in sizes:
        ends.append(ends[-1] + vector(size))
    return [
        z.map(functools.partial(sliced, axis=dim, start=a, end=b))
        for a, b in itertools.pairwise(ends)
    ]


def _split_evenly(call: _Call, z: Complex, size: Any, dim: int = 0) -> list[Complex]:
    if isinstance(size, Sequence):
        return _split(call, z, size, dim)
    length = z.real.shape[dim]
    if not (isinstance(length, int) and isinstance(size, int)):
        raise NotImplementedError("A split of a dynamic axis needs the fix `shapes`.")
    count = math.ceil(length / size) if length else 1
    return list(map(Complex, *(shapes.pieces(part, dim, size, count) for part in (z.real, z.imag))))


def _pairs(z: Complex) -> Tensor:
    pairs = z.pack()
    pairs.shape = ir.Shape([*z.real.shape, 2])
    return pairs


def _unary(method: Callable[[Complex], Any]) -> Callable[..., Any]:
    return lambda call, z: method(call.lift(z))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": functools.partial(_sum, Complex.__add__),
    "sub": functools.partial(_sum, Complex.__sub__),
    "mul": lambda call, a, b: call.lift(a) * call.lift(b),
    "div": lambda call, a, b, rounding_mode=None: call.lift(a) / call.lift(b),
    "reciprocal": lambda call, z: call.lift(1) / z,
    "rsqrt": lambda call, z: call.lift(1) / z.sqrt(),
    "pow": _power,
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul"), _matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _addmm),
    "einsum": _einsum,
    "split_with_sizes": _split,
    **dict.fromkeys(("split", "unsafe_split"), _split_evenly),
    "addcmul": lambda call, z, a, b, value=1: (
        call.lift(z) + call.lift(value) * call.lift(a) * call.lift(b)
    ),
    "linalg_vector_norm": _norm,
    "eq": _equal,
    "ne": lambda call, a, b: op.Not(_equal(call, a, b)),
    **dict.fromkeys(("_to_copy", "convert_element_type"), _convert),
    **dict.fromkeys(
        ("conj", "_conj", "conj_physical", "_conj_physical"), _unary(Complex.conjugate)
    ),
    **{name: _unary(getattr(Complex, name)) for name in "abs angle exp log sqrt sinh cosh".split()},
    "sgn": _unary(Complex.sign),
    "sin": _unary(lambda z: z.turned(1).sinh().turned(-1)),
    "cos": _unary(lambda z: z.turned(1).cosh()),
    "log2": _unary(lambda z: z.log().map(lambda part: part / math.log(2))),
    "log10": _unary(lambda z: z.log().map(lambda part: part / math.log(10))),
    "isnan": _unary(lambda z: op.Or(op.IsNaN(z.real), op.IsNaN(z.imag))),
    "isinf": _unary(lambda z: op.Or(is_infinite(z.real), is_infinite(z.imag))),
    "isfinite": _unary(lambda z: op.And(op.Abs(z.real) < math.inf, op.Abs(z.imag) < math.inf)),
    "real": _unary(lambda z: z.real),
    "imag": _unary(lambda z: z.imag),
    "sym_size": lambda call, z, dim: op.Squeeze(size_of(z.real, dim)),
    "_fft_c2c": lambda call, z, *how: Complex.unpack(spectra.fft_c2c(_pairs(z), *how)),
    "_fft_c2r": lambda call, z, *how: spectra.fft_c2r(_pairs(z), *how),
}
_SYNONYMS = {"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div"}


def translation(described: ComplexCall) -> Callable[..., Any] | None:
    """None if we have none."""
    name, on_reals = _SYNONYMS.get(described.name, described.name), described.on_reals
    if name not in _FORMULAS and (on_reals is None or name not in _LINEAR | _REAL):
        return None
    call = _Call(described.dtype, on_reals)

    def translate(*given: Any, **keywords: Any) -> Any:
        args, kwargs = described.map_complex(_unpacked, given, keywords)
        result: Any
        if name in (*_REAL, "full_like", "new_full") and not described.gives_complex:
            assert on_reals is not None
            result = _binding.untraced(on_reals, args[0].real, *args[1:], **kwargs)
        elif name in _CONVERTING and not described.gives_complex:
            result = _on_converted(call, args, kwargs)
        elif name in _FORMULAS:
            result = _FORMULAS[name](call, *args, **kwargs)
        else:
            named = dict(zip(described.argument_names, args, strict=False)) | kwargs
            result = _linear(call, named, len(args))
            result = call.lift(result.real) if name in _REAL else result
        if isinstance(result, list):
            return list(map(_packed, result))
        return _packed(result) if isinstance(result, Complex) else result

    return translate
