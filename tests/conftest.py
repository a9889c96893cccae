import pytest

from e2e import harness


@pytest.fixture(scope="session", autouse=True)
def _fast_exports():
    # Some witnesses in `nox -s e2e`, and the commands' processes, meet torch as users have it.
    harness.speed_up_exports()
