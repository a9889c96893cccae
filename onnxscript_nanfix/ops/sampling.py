"""Random numbers. They have eager's distribution, and the runtime's own stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_nanfix.formulas.basics import ANY_TIES, cast, ints, vector, widened
from onnxscript_nanfix.formulas.tracing import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT64,
    Number,
    Tensor,
    immune,
    op,
)
from onnxscript_nanfix.ops._binding import stock, untraced
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import named_dtype

RANDOM = declare(
    "random",
    "bernoulli draws with 1 - p, normal repeats a draw, and randint rounds to float32.",
    Witness("x.bernoulli()", {"x": [0.0, 1.0]}),
    ulp=0,
    cases=(
        *("(x > 0).to(x.dtype).bernoulli()", "x.clone().normal_(2, 0)"),
        *("torch.normal(x, 0.0)", "torch.normal(2.0, torch.zeros_like(x))"),
        *("torch.normal(x[0], torch.zeros_like(y))", "torch.normal(2.0, 0.0, x.shape)"),
        *("torch.randint(1, x.shape)", "torch.randint(2**30 + 1, 2**30 + 2, x.shape)"),
        *("torch.randint_like(x, 1)", "torch.randint_like(x, 3, 4)"),
    ),
)
# A float32 draw has 24 bits. With this many values, none is likelier than another by over 0.4%.
_MOST_IN_ONE_DRAW = 2**16


def _shape(size: Sequence[Any]) -> Tensor:
    return op.Concat(*map(vector, size), axis=0) if size else ints()


def _uniform(shape: Tensor) -> Tensor:
    drawn = op.RandomUniformLike(op.Expand(cast(0, FLOAT), shape))
    drawn.dtype = FLOAT
    return drawn


@translates(RANDOM, "bernoulli")
def aten_bernoulli(self: Tensor, generator: Any = None) -> Tensor:
    # ONNX's function for Bernoulli compares the wrong way round, and runtimes follow it.
    return cast(_uniform(op.Shape(self)) < cast(self, FLOAT), self.dtype)


def _normal(mean: Tensor | Number, std: Tensor | Number, shape: Tensor, dtype: Any) -> Tensor:
    """Scaled afterwards, since a `scale` of 0 aborts ONNX Runtime."""
    wide = DOUBLE if dtype == DOUBLE else FLOAT
    drawn = op.RandomNormalLike(op.Expand(cast(0, wide), shape))
    drawn.dtype = wide
    return cast(drawn * cast(std, wide) + cast(mean, wide), dtype)


@translates(RANDOM, "normal_functional")
def aten_normal_functional(
    self: Tensor, mean: Number = 0.0, std: Number = 1.0, generator: Any = None
) -> Tensor:
    return _normal(mean, std, op.Shape(self), self.dtype)


@translates(RANDOM, "normal.float_float")
def aten_normal_float_float(
    mean: Number, std: Number, size: Sequence[Any], dtype: int = -1, **_: Any
) -> Tensor:
    return _normal(mean, std, _shape(size), named_dtype(dtype, FLOAT))


@translates(RANDOM, "normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def aten_normal(mean: Any, std: Any = 1.0, generator: Any = None) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, ir.Value) and each.dtype != INT64]
    spread = op.Expand(widened(tensors[0]), op.Shape(tensors[-1]))
    return _normal(mean, std, op.Shape(spread), tensors[0].dtype)


def _few(count: int, shape: Tensor) -> Tensor:
    """Below a count that one draw can serve."""
    # The product can round up to the count itself.
    return cast(op.Min(op.Floor(_uniform(shape) * count), count - 1), INT64)


def _below(count: Tensor | int, shape: Tensor) -> Tensor:
    if isinstance(count, int) and count <= _MOST_IN_ONE_DRAW:
        return _few(count, shape)
    bits = _few(2**15, shape)
    for _ in range(3):
        bits = bits * 2**16 + _few(2**16, shape)
    # Eager raises on an empty range. A remainder by 0 can end the process.
    return op.Mod(bits, op.Max(cast(count, INT64), 1))


def _between(low: Any, high: Any, shape: Tensor, dtype: ir.DataType) -> Tensor:
    count = high - low
    if isinstance(count, int) and count >= 2**63:
        # The count itself is beyond int64.
        half = _below(count // 2, shape)
        return cast(half + low + half + _few(2, shape), dtype)
    return cast(_below(count, shape) + low, dtype)


@translates(RANDOM, "randint")
def aten_randint(high: Any, size: Sequence[Any], dtype: int = -1, **_: Any) -> Tensor:
    return aten_randint_low(0, high, size, dtype)


@translates(RANDOM, "randint.low")
def aten_randint_low(low: Any, high: Any, size: Sequence[Any], dtype: int = -1, **_: Any) -> Tensor:
    return _between(low, high, _shape(size), named_dtype(dtype, INT64))


@translates(RANDOM, "randint_like")
def aten_randint_like(self: Tensor, high: Any, dtype: int = -1, **_: Any) -> Tensor:
    return aten_randint_like_low_dtype(self, 0, high, dtype)


@translates(RANDOM, "randint_like.low_dtype")
def aten_randint_like_low_dtype(
    self: Tensor, low: Any, high: Any, dtype: int = -1, **_: Any
) -> Tensor:
    return _between(low, high, op.Shape(self), named_dtype(dtype, self.dtype))


DROPOUT = declare(
    "dropout",
    "ONNX Runtime's optimizer deletes a dropout that is meant to be active.",
    Witness("F.dropout(x.repeat(64), 0.5).min()", {"x": [1.0]}),
    ulp=0,
    cases=(
        *("torch.native_dropout(x.abs(), 1.0, True)[0]", "torch.native_dropout(x, 0.5, False)[0]"),
        "torch.native_dropout(x, 0.0, True)[1].bool()",
    ),
)


def dropped(x: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    """The result of an active dropout, and which elements it has kept."""
    if ratio == 1:
        # Dropout takes no such ratio.
        return x * 0, op.Expand(cast(False, BOOL), op.Shape(x))
    scaled, kept = op.Dropout(x, cast(ratio, FLOAT), True)
    scaled.dtype, kept.dtype = x.dtype, BOOL
    # The product changes nothing, but an optimizer deletes a Dropout whose mask is not read.
    return scaled * cast(kept, x.dtype), kept


@translates(DROPOUT, "native_dropout")
def aten_native_dropout(input: Tensor, p: float, train: bool | None = True) -> Sequence[Tensor]:
    if train is False or p == 0:
        return input, op.Expand(cast(True, BOOL), op.Shape(input))
    return dropped(input, p)


MULTINOMIAL = declare(
    "multinomial",
    "multinomial draws with replacement, also when it is asked not to, which is its default.",
    Witness("x.repeat(4).multinomial(12).sort().values", {"x": [1.0, 2.0, 3.0]}),
    ulp=0,
    cases=("(x[0].abs() + 1).multinomial(x.shape[-1]).sort().values",),
)


@translates(MULTINOMIAL, "multinomial")
def aten_multinomial(
    self: Tensor, num_samples: Any, replacement: bool = False, generator: Any = None
) -> Tensor:
    if replacement or (isinstance(num_samples, int) and num_samples == 1):
        return untraced(stock("aten::multinomial"), self, num_samples, replacement)
    # The largest weights, each over an exponential draw (Efraimidis and Spirakis, 2006).
    weights = cast(self, FLOAT)
    uniform = op.RandomUniformLike(weights)
    uniform.dtype = FLOAT
    waits = -op.Log(op.Clip(uniform, float(FLOAT.tiny), 1 - float(FLOAT.eps)))
    with immune("TopK", ANY_TIES):
        return op.TopK(weights / waits, vector(num_samples), axis=-1)[1]
