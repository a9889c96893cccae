"""Seeded property tests over shapes, axes and special values, on one dynamic export each."""

import functools

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from e2e.contract import INF, NAN
from e2e.harness import DOORS, Exported, expressions, noise

AXES = (0, 1, -1)
# Each is (calls, tolerance). Small whole numbers and halves keep sums and products exact.
GROUPS = {
    "extrema": (
        [f"x.{name}({axis})" for name in ("amax", "min", "argmax") for axis in AXES]
        + [f"torch.linalg.vector_norm(x, {order}, 1)" for order in ("inf", "-inf")],
        {},
    ),
    "order": (
        [f"x.sort(dim={axis}, stable=True, descending={axis == 1})" for axis in AXES]
        + [f"x.{name}({axis}).values" for name in ("median", "nanmedian") for axis in AXES]
        + ["x.median()", "x.kthvalue(1, 1).values", "torch.isin(x, x[0] * 2)"],
        {},
    ),
    "running": (["x.cummax(1)", "x.cumprod(-1)"], {"ulp": 1}),
    "logcumsumexp": (["x.logcumsumexp(1)"], {"ulp": 4, "scale": 1}),
    "pools": (
        [
            "F.max_pool2d(x, 2, 1, 1)",
            "F.max_pool2d(x.relu(), 3, 2, 1)",
            "F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)",
            "F.adaptive_max_pool2d(x, (2, 3), return_indices=True)",
            "F.avg_pool2d(x, 2, 1, 1, divisor_override=4)",
        ],
        {},
    ),
    "indexing": (
        ["x.diagonal(1, 0, 2)", "x.diagonal(-1, 2, 1)"]
        + [
            f"x.scatter_reduce(1, x.long() * 0, -x, '{how}', include_self=False)"
            for how in ("amax", "amin", "mean")
        ],
        {},
    ),
    "pairs": (
        [
            f"torch.{name}(x, x.flip(-1))"
            for name in ("floor_divide", "remainder", "fmax", "atan2", "hypot")
        ],
        {"ulp": 4},
    ),
}
VALUES = st.sampled_from([NAN, INF, -INF, 0.0, 0.5, -0.5, 1.0, -1.0, 2.0, 3.0, -7.0])
SHAPES = arrays.array_shapes(min_dims=3, max_dims=3, max_side=18)


@functools.cache
def exported(group, provider, door):
    return Exported(
        expressions(GROUPS[group][0]), noise(4, 5, 6), provider=provider, door=door, dynamic=True
    )


@pytest.mark.thorough
@pytest.mark.parametrize("group", GROUPS)
@hypothesis.settings(derandomize=True, deadline=None, max_examples=60, database=None)
@hypothesis.given(x=arrays.arrays(np.float32, SHAPES, elements=VALUES))
def test_matches_eager(provider, group, x):
    for door in DOORS:
        exported(group, provider, door).check(torch.from_numpy(x), **GROUPS[group][1])
