"""xlogy, threshold, sign and clamp on every special value."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from e2e.contract import FLOATS, INF, NAN
from e2e.harness import expressions, specials

XLOGY = [
    "torch.xlogy(x, y)",
    "torch.xlogy(0.0, y)",
    "torch.xlogy(2, y)",
    "torch.xlogy(x, 0.0)",
    "torch.xlogy(x, nan)",
    "torch.xlogy(x, 0.3)",
    "torch.special.xlogy(x, y)",
    "torch.special.xlogy(0, y)",
    "torch.special.xlogy(x, 3)",
    "x.clone().xlogy_(x)",
]
SELECTION = [
    "F.threshold(x, 0.1, 0.3)",
    "F.threshold(x, 0.3, -inf)",
    "F.threshold(x, 1, nan)",
    "torch.sign(x)",
    "torch.sgn(x)",
    "x.clamp(min=0.1)",
    "x.clamp(max=0.1)",
    "x.clamp(-1, 2)",
    "x.clamp(2, -1)",
    "x.clamp(-inf, inf)",
    "x.clamp(-1.0, nan)",
    "x.clamp(nan, 1.0)",
    "x.clip(max=3)",
    "x.clamp_min(0.3)",
    "x.clamp_max(0.3)",
    "x.clamp_max(nan)",
    "x.clamp(min=y)",
    "x.clamp(max=y)",
    "x.clamp(y, y.flip(0))",
    "x.clamp_min(y)",
    "x.clamp_max(y)",
    "x.clamp_min(y[0])",
    "x.clamp_max(y[3])",
    "x.clamp(torch.tensor(nan), torch.tensor(1.0))",
    "x.clamp(torch.tensor(0.5), torch.tensor(nan))",
    "F.hardtanh(x, -0.1, 0.3)",
    "F.relu6(x)",
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("sources", "ulp"), [(XLOGY, 4), (SELECTION, 0)], ids=["xlogy", "select"])
def test_every_pair_of_special_values(export, dtype, sources, ulp):
    values = specials(dtype)
    export(expressions(sources, "x y"), values[:, None].clone(), values).check(ulp=ulp)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_thresholded_relu_selects(export, dtype):
    x = torch.tensor([NAN, -INF, -2, 0, 0.5, 1, 2, INF], dtype=dtype)
    exported = export(lambda x: F.threshold(x, 1.0, 0.0), x)
    expected = np.array([NAN, 0, 0, 0, 0, 0, 2, INF], x.numpy().dtype)
    np.testing.assert_array_equal(exported.run()[0], expected, strict=True)
    assert "Where" in exported.op_types
    assert "Mul" not in exported.op_types


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_lone_nan_bound_gives_nan(export, dtype):
    # Not against eager, which in torch 2.11 ignores the bound in this one form of clamp.
    exported = export(expressions(["x.clamp(min=nan)", "x.clamp(max=nan)"]), specials(dtype))
    for level in ("off", "on"):
        assert np.isnan(exported.run(optimizer=level)).all()


def test_mixed_dtypes(export):
    sources = [
        *("torch.xlogy(i, x)", "torch.xlogy(x, i)", "torch.xlogy(i, i)", "torch.xlogy(i > 0, d)"),
        *("torch.xlogy(x, d)", "torch.xlogy(i, 2.5)", "i.clamp(min=0.5)", "i.clamp(x, d)"),
        *("x.clamp(min=i)", "F.threshold(i, 1, 7)", "F.threshold(i, -0.5, 2.5)", "(i > 0).sign()"),
        *("F.hardtanh(i, -1, 2)", "i.to(torch.uint8).clamp(1, 2)", "i.int().clamp_max(2.5)"),
    ]
    x = torch.tensor([NAN, 0, 0.5, INF, 2])
    inputs = (torch.tensor([0, -2, 1, 3, 0]), x, x.double().flip(0))
    export(expressions(sources, "i x d"), *inputs).check(ulp=4)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exact_keeps_the_sign_of_zero(export, dtype):
    sources = [f"x.{name}()" for name in ("log1p", "expm1", "sin", "tan", "atan", "sinh", "erfinv")]
    sources += [
        "F.elu(x)",
        "F.selu(x)",
        "torch.special.xlog1py(2.0, x)",
        "x + 0.0",
        "x // 2",
        "x.div(2, rounding_mode='trunc')",
        "x.clamp(max=1)",
    ]
    sources += ["torch.where(x < 1, x, 1.0)", "x.masked_fill(x < 1, -0.0)", "x.copysign(-x)"]
    x = torch.tensor([-0.0, 0.0, -0.5, 0.5], dtype=dtype)
    export(expressions(sources), x, fixes={"exact": True}).check(ulp=4, signed_zeros=True)


@pytest.mark.thorough
def test_zeta_and_polygamma_at_infinity(export):
    calls = ["torch.polygamma(1, y)", "torch.polygamma(2, y)", "torch.special.zeta(x, y)"]
    x, y = torch.tensor([[2, 1e20, 1e20, torch.inf, 1e6], [torch.inf, 3, 0.5, 1, 3]])
    export(expressions(calls, "x y"), x, y).check(ulp=16)
