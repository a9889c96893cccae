import functools

import pytest

from e2e import harness


@pytest.fixture(scope="session", autouse=True)
def _fast_exports(request):
    if not request.config.getoption("--unpatched"):
        harness.speed_up_exports()


@pytest.fixture(scope="session")
def provider(request):
    return request.config.getoption("--provider")


@pytest.fixture(scope="session")
def export(provider):
    """`harness.Exported`, on the provider under test."""
    return functools.partial(harness.Exported, provider=provider)
