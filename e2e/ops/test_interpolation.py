"""Linear interpolation reads the neighbours that eager reads, which an infinity shows."""

import pytest

from e2e.contract import INF
from e2e.harness import expressions, noise

SIZES = ("size=8", "size=5", *(f"scale_factor={scale}" for scale in (1.0, 1.01, 0.3, 2.7)))


@pytest.mark.thorough
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_an_infinity_at_every_position(export, dynamic):
    calls = [
        f"F.interpolate(x, {size}, mode='linear', align_corners={corners})"
        for size in SIZES
        for corners in (False, True)
    ]
    x = noise(2, 8, 8)
    x[0].fill_diagonal_(INF)
    export(expressions(calls), x, dynamic=dynamic).check(ulp=16, scale=1)
