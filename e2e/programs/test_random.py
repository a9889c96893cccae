"""A few seeded random programs. Hypothesis shrinks one that fails."""

import hypothesis
import pytest

from e2e.programs.generator import programs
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
