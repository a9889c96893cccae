"""Samples, true values and errors."""

import functools

import numpy as np
import torch

from e2e import contract, harness
from e2e.accuracy.functions import FUNCTIONS, mp

SAMPLES = 6000
# An error at the top of its range turns up about once in 100,000 arguments.
DENSE_SAMPLES = 600_000
# Of the dense float64 samples, those farthest from eager are put to mpmath.
SCREENED = {True: 100, False: 2000}


def _arguments(dtype, seed, samples):
    random = np.random.default_rng(seed)
    if dtype == "float16":
        everything = np.arange(2**16, dtype=np.uint16).view(np.float16)
        return random.permutation(everything) if seed else everything
    info, count = np.finfo(dtype), samples // 6
    magnitudes = [
        np.exp2(random.uniform(np.log2(info.smallest_subnormal), np.log2(info.max) - 1e-3, count)),
        np.exp2(random.uniform(-30, 10, count)),
        random.uniform(0, 1.5, count),
        random.uniform(0, 12, count),
        random.uniform(0, np.log(info.max) + 20, count),
        # Zeros, poles and the borders between branches.
        random.choice([0.5, 1, 1.4616321449683623, 2, 4, 8, np.pi / 2, 3 * np.pi], count)
        * (1 + random.choice([-1, 1], count) * np.exp2(random.uniform(-info.nmant, -2, count))),
    ]
    signed = np.concatenate(magnitudes) * random.choice([-1, 1, 1], 6 * count)
    special = harness.specials(getattr(torch, dtype)).numpy()
    values = np.concatenate([signed.astype(dtype), special])
    return random.permutation(values) if seed else values


def _true_value(function, *point):
    """The true value, or NaN where there is none that is real and finite."""
    try:
        value = function.true(*(mp.mpf(float(each)) for each in point))
    except (ValueError, ZeroDivisionError):
        return np.nan
    if isinstance(value, mp.mpc) or not mp.isfinite(value):
        return np.nan
    # In two parts, so that the true value has more digits than a float64.
    head = float(value)
    return np.longdouble(head) + (float(value - head) if np.isfinite(head) else 0)


def _eager(name, points, dtype):
    args = (torch.from_numpy(each.astype(dtype)) for each in points)
    return contract.arrays(as_callable(name)(*args))[0]


@functools.lru_cache(1)
def _reference(name, dtype, quick):
    function = FUNCTIONS[name]
    points = [_arguments(dtype, seed, SAMPLES) for seed in range(function.arity)]
    # At a zero, an infinity or a NaN, the answer is a convention, and eager's is the one.
    regular = np.all([np.isfinite(each) & (each != 0) for each in points], axis=0)
    if dtype != "float16":
        points = [
            np.concatenate([each, _arguments(dtype, 2 + seed, DENSE_SAMPLES)])
            for seed, each in enumerate(points)
        ]
    true = _eager(name, points, "float64")
    if dtype == "float64" or not quick:
        true = true.astype(np.longdouble)
        for index in np.flatnonzero(regular):
            value = _true_value(function, *(each[index] for each in points))
            if not np.isnan(value):
                true[index] = value
    return points, _eager(name, points, dtype), true


def as_callable(name):
    function = FUNCTIONS[name]
    return harness.expressions([function.call], "x y" if function.arity == 2 else "x")


def errors(name, dtype, provider, *, quick, **options):
    """The arguments, and at each the larger error with the runtime's optimizer off and on.

    The true value is mpmath's. Eager's float64 result stands in for the dense float32 samples, and
    with `quick` for all of float16 and float32. In float64 it screens the dense samples.
    """
    function = FUNCTIONS[name]
    points, eager, true = _reference(name, dtype, quick)
    args = map(torch.from_numpy, points)
    exported = harness.Exported(as_callable(name), *args, provider=provider, **options)
    scale = np.asarray(function.absolute(*points) if function.absolute else 0, dtype)

    results = {level: exported.run(optimizer=level)[0] for level in exported.sessions}

    def error(level):
        actual = results[level]
        assert actual.dtype == eager.dtype
        # An overflow or underflow that eager shares is no error.
        shared = (~np.isfinite(eager) | (eager == 0)) & (contract.ulp_error(actual, eager) == 0)
        return np.where(shared, 0, contract.ulp_error(actual, true, scale))

    found = np.maximum(error("off"), error("on"))
    if dtype == "float64":
        first_dense, true = (
            len(found) - DENSE_SAMPLES - len(harness.specials(torch.float64)),
            true.copy(),
        )
        farthest = first_dense + np.argsort(found[first_dense:])[-SCREENED[quick] :]
        for index in farthest:
            point = [each[index] for each in points]
            is_regular = all(np.isfinite(point)) and all(point)
            if is_regular and not np.isnan(value := _true_value(function, *point)):
                true[index] = value
        # For the other dense samples, the distance from eager is no error of ours.
        found = np.maximum(error("off"), error("on"))
        found[np.setdiff1d(np.arange(first_dense, len(found)), farthest)] = 0
    return points, found
