import functools

import pytest

from e2e import harness
from e2e.runtimes import webgpu_exceptions
from onnxscript_nanfix.runtimes.onnxruntime import WEBGPU


def pytest_collection_modifyitems(config, items):
    if config.getoption("--provider") != "CPUExecutionProvider":
        # These never touch the provider under test.
        items[:] = [
            item
            for item in items
            if "provider" in item.fixturenames and not item.get_closest_marker("upstream")
        ]
    if config.getoption("--provider") == WEBGPU:
        for item in items:
            if reason := webgpu_exceptions.REASONS.get(item.nodeid):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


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
