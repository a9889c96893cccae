"""The known failures of the stock export match eager."""

import pytest
import torch

from e2e.harness import expressions
from e2e.known_failures import F64, THROUGH_EXPORT, THROUGH_THE_TABLE, WITH_EXACT, t


def cases(table, **options):
    return [pytest.param(source, inputs, options, id=source) for source, *inputs in table]


@pytest.mark.parametrize(
    ("source", "inputs", "options"),
    [
        *cases(THROUGH_THE_TABLE),
        *cases(THROUGH_EXPORT, door="export"),
        *cases(WITH_EXACT, fixes={"exact": True}),
    ],
)
def test_matches_eager(export, source, inputs, options):
    function = expressions([source], " ".join("xyz"[: len(inputs)]))
    export(function, *inputs, **options).check(ulp=4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(F64, marks=pytest.mark.slow)], ids=str
)
def test_distributions(export, dtype):
    def function(rate, count, share):
        distributions = torch.distributions
        beta = distributions.Beta(rate + 1, count + 1, validate_args=False)
        gamma = distributions.Gamma(count + 1, rate + 1, validate_args=False)
        dirichlet = distributions.Dirichlet(count + 1, validate_args=False)
        return (
            distributions.Poisson(rate, validate_args=False).log_prob(count),
            *(each.log_prob(share) for each in (beta, gamma, dirichlet)),
            *(each.entropy() for each in (beta, gamma, dirichlet)),
            torch.mvlgamma(count + 2, 3),
        )

    inputs = t([0, 3, 50], [0, 2, 45], [0.2, 0.3, 0.5], dtype=dtype)
    # Each result is a difference of terms as large as lgamma(97), about 345.
    export(function, *(each.clone() for each in inputs)).check(ulp=4, scale=345)


def test_long_sum_with_exact(export):
    x = t(0.3)
    exported = export(lambda x: x.expand(4_000_000).sum(), x, fixes={"exact": True})
    # Eager's own sum is 5 ULP from this.
    assert exported.run()[0] == (x.double() * 4_000_000).float().item()
