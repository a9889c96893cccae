"""Complex arithmetic on pairs of real tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnxscript_nanfix.formulas import signs, trigonometry
from onnxscript_nanfix.formulas.basics import INF, cast, ints
from onnxscript_nanfix.formulas.tracing import Tensor, op


@dataclasses.dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @classmethod
    def unpack(cls, pairs: Tensor) -> Complex:
        """From ONNX's form, which has the two parts along a last axis."""
        return cls(op.Gather(pairs, 0, axis=-1), op.Gather(pairs, 1, axis=-1))

    @classmethod
    def polar(cls, size: Tensor, angle: Tensor) -> Complex:
        return cls(size * op.Cos(angle), size * op.Sin(angle))

    def pack(self) -> Tensor:
        return op.Concat(
            *(op.Unsqueeze(part, ints(-1)) for part in (self.real, self.imag)), axis=-1
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return self.product(op.Mul, other)

    def product(self, times: Callable[[Tensor, Tensor], Tensor], other: Complex) -> Complex:
        """Under any product that is linear in both operands."""
        (a, b), (c, d) = (self.real, self.imag), (other.real, other.imag)
        return Complex(op.Sub(times(a, c), times(b, d)), op.Add(times(a, d), times(b, c)))

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's method (1962), which squares nothing and so doesn't overflow."""
        (a, b), (c, d) = (self.real, self.imag), (other.real, other.imag)
        is_steep = op.Abs(c) < op.Abs(d)
        larger, smaller = op.Where(is_steep, d, c), op.Where(is_steep, c, d)
        is_zero = op.Equal(larger, 0)
        ratio = op.Where(is_zero, 0, smaller / larger)
        size = op.Where(is_zero, 0, larger + smaller * ratio)
        real = op.Where(is_steep, a * ratio + b, a + b * ratio)
        return Complex(real / size, op.Where(is_steep, b * ratio - a, b - a * ratio) / size)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def abs(self) -> Tensor:
        return trigonometry.hypot(self.real, self.imag)

    def angle(self) -> Tensor:
        return trigonometry.atan2(self.imag, self.real)

    def exp(self) -> Complex:
        z = Complex.polar(op.Exp(self.real), self.imag)
        # An infinite size stays infinite at an angle that is not finite, as in C's cexp.
        is_unbounded = op.And(op.Equal(self.real, INF), op.IsNaN(z.real))
        # On the real axis, also where the size overflows.
        return Complex(
            op.Where(is_unbounded, INF, z.real), op.Where(op.Equal(self.imag, 0), self.imag, z.imag)
        )

    def log(self) -> Complex:
        return Complex(op.Log(self.abs()), self.angle())

    def sqrt(self) -> Complex:
        """The larger part without cancellation, and the smaller from it."""
        larger = op.Sqrt(self.abs() * 0.5 + op.Abs(self.real) * 0.5)
        smaller = op.Where(op.Equal(larger, 0), 0, op.Abs(self.imag) * 0.5 / larger)
        is_left = self.real < 0
        imag = signs.with_sign_of(op.Where(is_left, larger, smaller), self.imag)
        return Complex(op.Where(is_left, smaller, larger), imag)

    def sign(self) -> Complex:
        size = self.abs()
        return self.map(lambda part: part / (size + cast(op.Equal(size, 0), size.dtype)))

    def sinh(self) -> Complex:
        x, y = self.real, self.imag
        return Complex(op.Sinh(x) * op.Cos(y), op.Cosh(x) * op.Sin(y))

    def cosh(self) -> Complex:
        x, y = self.real, self.imag
        return Complex(op.Cosh(x) * op.Cos(y), op.Sinh(x) * op.Sin(y))

    def turned(self, quarters: int) -> Complex:
        """Times i for 1, and times -i for -1."""
        return Complex(-self.imag, self.real) if quarters > 0 else Complex(self.imag, -self.real)
