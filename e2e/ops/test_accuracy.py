"""Every elementwise fix is within its budget: all float16 values, and dense wider samples."""

import numpy as np
import pytest
import torch

from e2e.accuracy.functions import FUNCTIONS
from e2e.accuracy.measure import errors
from e2e.accuracy.others import OTHERS, dtypes_of, worst_error
from e2e.harness import DOORS, expressions


def case(name, dtype):
    # The references for float64 are slow to compute, and float16 is computed in float32.
    return pytest.param(name, dtype, marks=[pytest.mark.thorough] * (dtype != "float32"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "dtype"), [case(name, dtype) for name in FUNCTIONS for dtype in FUNCTIONS[name].dtypes]
)
def test_within_budget(provider, name, dtype):
    fix = FUNCTIONS[name].declaration
    for door in DOORS:
        points, error = errors(
            name, dtype, provider, quick=True, door=door, fixes={"exact": fix.exact}
        )
        worst = error.argmax()
        found = f"{door}: {error[worst]:.1f} ULP at {[each[worst] for each in points]}"
        assert error[worst] <= FUNCTIONS[name].budget(dtype, provider), found


@pytest.mark.parametrize(
    ("call", "low", "true"),
    [("torch.xlogy(1.0, x)", 0.5, np.log), ("torch.special.xlog1py(1.0, x)", -0.5, np.log1p)],
    ids=["xlogy", "xlog1py"],
)
def test_the_logarithm_leaves_room_for_any_factor(export, call, low, true):
    # Sampled pairs rarely put the worst argument beside the worst factor.
    x = torch.cat([torch.linspace(low, low + 1.5, 4_000_000), torch.logspace(-6, 6, 4_000_000)])
    wanted = true(x.double().numpy())
    (actual,) = export(expressions([call]), x).run()
    # Times a factor, a relative error of 2^-24 is up to 1 ULP, and the product rounds by 0.5.
    assert np.all(np.abs(actual - wanted) <= 3.5 * 2.0**-24 * np.abs(wanted))


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "dtype"), [(n, d) for n in OTHERS for d in dtypes_of(n)])
def test_every_other_budget(provider, name, dtype):
    for door in ["export"] if "Needs export()" in OTHERS[name].summary else DOORS:
        assert worst_error(name, dtype, provider, door) <= OTHERS[name].budget_ulp, door
