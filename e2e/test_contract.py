"""The comparison that all e2e tests rest on can fail."""

import numpy as np
import pytest

from e2e.contract import INF, NAN, difference

LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(NAN, 0), (0, NAN), (INF, -INF), (LARGEST, INF), (INF, NAN), (0, 1e-30), (1 + 6e-7, 1)],
)
def test_values_that_differ(actual, expected):
    assert difference(np.float32([actual]), np.float32([expected]), ulp=4)


def test_values_that_agree():
    actual, expected = np.float32([[NAN, INF, -0.0, 1 + 4e-7], [NAN, INF, 0, 1]])
    assert difference(actual, expected, ulp=4) is None
    assert difference(actual, expected, ulp=4, signed_zeros=True)


def test_dtype_shape_and_integers():
    assert "dtype" in difference(np.float32([1]), np.float16([1]))
    assert "shape" in difference(np.float32([1]), np.float32(1))
    assert difference(np.int64([1]), np.int64([2]), ulp=4)
