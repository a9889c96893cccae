"""Every elementwise fix is within its budget: all float16 values, and dense wider samples."""

import pytest

from e2e.accuracy.functions import FUNCTIONS
from e2e.accuracy.measure import errors


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name in FUNCTIONS for dtype in FUNCTIONS[name].dtypes]
)
def test_within_budget(provider, name, dtype):
    fix = FUNCTIONS[name].declaration
    points, error = errors(name, dtype, provider, quick=True, fixes={"exact": fix.exact})
    worst = error.argmax()
    budget = FUNCTIONS[name].budget(dtype)
    assert error[worst] <= budget, f"{error[worst]:.1f} ULP at {[each[worst] for each in points]}"
