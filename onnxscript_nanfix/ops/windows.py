"""Window functions."""

from __future__ import annotations

import math
from typing import Any

from onnxscript_nanfix.formulas.basics import arange, cast, vector
from onnxscript_nanfix.formulas.tracing import DOUBLE, FLOAT, Tensor, op
from onnxscript_nanfix.ops._declaration import Witness, declare, translates
from onnxscript_nanfix.ops._operands import named_dtype

WINDOWS = declare(
    "windows",
    "hamming_window has ONNX's coefficients and not torch's, and a window of length 1 is not 1.",
    Witness("x * torch.hamming_window(4)", {"x": [1.0, 1.0, 1.0, 1.0]}),
    ulp=16,
    cases=tuple(
        f"x[..., :1] * 0 + torch.{name}_window(6, {how}dtype=x.dtype)"
        for name in ("hann", "hamming", "blackman")
        for how in ("", "False, ", "True, 0.6, ", "False, 0.6, 0.3, ")[
            : 4 if name == "hamming" else 2
        ]
    ),
)


def _cosine_sum(length: Any, periodic: bool, weights: tuple[float, ...], dtype: int) -> Tensor:
    """w[0] - w[1] cos(t) + w[2] cos(2t), as in torch's documentation. A single point is 1."""
    to = named_dtype(dtype, FLOAT)
    wide, count = DOUBLE if to == DOUBLE else FLOAT, vector(length)
    period = cast(count if periodic else count - 1, wide)
    angle = cast(arange(count), wide) * (2 * math.pi) / period
    window = op.Cos(angle) * -weights[1] + weights[0]
    if len(weights) > 2:
        window = window + op.Cos(angle * 2) * weights[2]
    return cast(op.Where(count > 1, window, 1), to)


@translates(WINDOWS, "hann_window", "hann_window.periodic")
def aten_hann_window(
    window_length: Any, periodic: bool = True, dtype: int = -1, **_: Any
) -> Tensor:
    return _cosine_sum(window_length, periodic, (0.5, 0.5), dtype)


@translates(WINDOWS, "hamming_window", "hamming_window.periodic")
@translates(WINDOWS, "hamming_window.periodic_alpha", "hamming_window.periodic_alpha_beta")
def aten_hamming_window(
    window_length: Any,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    dtype: int = -1,
    **_: Any,
) -> Tensor:
    return _cosine_sum(window_length, periodic, (alpha, beta), dtype)


@translates(WINDOWS, "blackman_window", "blackman_window.periodic")
def aten_blackman_window(
    window_length: Any, periodic: bool = True, dtype: int = -1, **_: Any
) -> Tensor:
    return _cosine_sum(window_length, periodic, (0.42, 0.5, 0.08), dtype)
