"""Rewrites by which a runtime's own optimizer changes an answer, each with a graph that shows it.

`passes/shields.py` holds them off, unless `measure()` has seen the target's runtime get one right.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx
import onnx.parser


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite:
    # Saved targets hold it, so it must not change.
    name: str
    # Pairs of a graph from `x` to `y`, in ONNX's text form, and an input.
    witnesses: tuple[tuple[str, np.ndarray], ...]

    def models(self) -> list[tuple[onnx.ModelProto, np.ndarray]]:
        def parsed(body: str, x: np.ndarray) -> onnx.ModelProto:
            kind = f"{'double' if x.dtype == np.float64 else 'float'}{list(x.shape)}"
            head = '<ir_version: 9, opset_import: ["": 19]>'
            return onnx.parser.parse_model(f"{head} g({kind} x) => ({kind} y) {{ {body} }}")

        return [(parsed(body, x), x) for body, x in self.witnesses]


def _constant(name: str, kind: str, values: str) -> str:
    return f"{name} = Constant<value = {kind} {{{values}}}>() "


def _norm(keepdims: int, scale: str) -> str:
    mean = f"ReduceMean<keepdims = {keepdims}>"
    return (
        _constant("last", "int64[1]", "-1")
        + _constant("two", "float", "2")
        + _constant("eps", "float", "1e-5")
        + _constant("w", scale, "2, 3, 5")
        + _constant("b", scale, "1, 0, 4")
        + f"""m = {mean}(x, last)  c = Sub(x, m)  p = Pow(c, two)  v = {mean}(p, last)
        e = Add(v, eps)  s = Sqrt(e)  n = Div(c, s)  t = Mul(n, w)  y = Add(t, b)"""
    )


_SQUARE = np.array([[1, 2, 7], [4, 0, -3], [9, 8, 2]], np.float32)

# It compares a float64 constant with 0 or 1 in float32, and deletes the node.
NEAR_IDENTITY = Rewrite(
    "near_identity",
    ((_constant("c", "double", "1e-60") + "a = Abs(x)  b = Add(a, c)  y = Abs(b)", np.zeros(2)),),
)
# It applies a scale after a MatMul, and in float32.
SCALED_PRODUCT = Rewrite(
    "scaled_product",
    ((_constant("c", "float", "1e-20") + "a = Mul(x, c)  y = MatMul(a, x)", _SQUARE * 1e20),),
)
# It folds a factor into a convolution's weights, which overflow.
SCALED_WEIGHTS = Rewrite(
    "scaled_weights",
    (
        (
            _constant("w", "float[1, 1, 1]", "1e30")
            + _constant("c", "float", "1e20")
            + "a = Conv(x, w)  y = Mul(a, c)",
            np.full((1, 1, 2), 1e-30, np.float32),
        ),
    ),
)
# It takes anything of the right outline for a layer norm.
FALSE_NORM = Rewrite(
    "false_norm", ((_norm(0, "float[3]"), _SQUARE), (_norm(1, "float[3, 1]"), _SQUARE))
)
# It merges two pairs of quantize and dequantize into one, which rounds once.
TWO_ROUNDINGS = Rewrite(
    "two_roundings",
    (
        (
            _constant("a", "float", "4")
            + _constant("b", "float", "0.125")
            + _constant("z", "int8", "0")
            + """n = Neg(x)  q = QuantizeLinear(n, a, z)  d = DequantizeLinear(q, a, z)
            r = QuantizeLinear(d, b, z)  e = DequantizeLinear(r, b, z)  y = Neg(e)""",
            _SQUARE,
        ),
    ),
)
# It moves a Transpose past a cubic Resize, whose kernel can't shrink a channels-last image.
TRANSPOSED_RESIZE = Rewrite(
    "transposed_resize",
    (
        (
            _constant("sizes", "int64[4]", "1, 3, 2, 2")
            + _constant("twice", "int64[4]", "1, 2, 2, 1")
            + """a = Transpose<perm = [0, 3, 1, 2]>(x)  r = Resize<mode = "cubic">(a, , , sizes)
            b = Transpose<perm = [0, 2, 3, 1]>(r)  y = Tile(b, twice)""",
            np.arange(48, dtype=np.float32).reshape(1, 4, 4, 3),
        ),
    ),
)
REWRITES = (
    NEAR_IDENTITY,
    SCALED_PRODUCT,
    SCALED_WEIGHTS,
    FALSE_NORM,
    TWO_ROUNDINGS,
    TRANSPOSED_RESIZE,
)
