"""A few seeded random programs. Hypothesis shrinks one that fails."""

import hypothesis
import pytest

from e2e.programs.generator import Program, programs
from e2e.programs.judge import judge


@pytest.mark.thorough
@hypothesis.settings(
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(programs())
def test_random_programs(provider, program):
    outcome, reason = judge(program, provider)
    hypothesis.assume(outcome != "not captured")
    assert outcome in ("right", "raises"), reason


FOUND = {
    "a broadcast write into an empty batch": Program(
        ("float64", "float32"),
        False,
        (
            "v0 = x.logical_and(y) if x.shape[1] >= 8 else y == x",
            *("v1 = v0.split(2, 1)[0]", "v2 = y.clone()", "v2[..., ::2] = x[..., :1]"),
        ),
    ),
    "two ways that differ only on one element": Program(
        ("int64", "float16"),
        False,
        (
            *("v0 = y.clamp(-1.5, 2)", "v1 = v0.repeat(2, 1, 1)"),
            "v2 = v1.isfinite() if x.shape[1] > 1 else v1 < x.shape[0]",
        ),
    ),
    "two comparisons that few values tell apart": Program(
        ("float32", "float32"),
        False,
        ("v0 = y != -3", "v1 = x != 0.5 if x.shape[0] == 1 and y.shape[1] > 3 else v0.flip(1)"),
    ),
    "a chunk of int8 that an empty axis changes": Program(
        ("int8", "int16"), True, ("v0 = x[-1:]", "v1 = v0.chunk(2, 0)[0]")
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FOUND)
def test_programs_that_were_found_wrong(provider, name):
    assert judge(FOUND[name], provider) == ("right", None)
