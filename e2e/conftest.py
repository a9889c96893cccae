import contextlib
import functools

import pytest

from e2e import exceptions, harness
from e2e.arm import emulator
from e2e.capture.files import File
from e2e.cuda import imitation


def pytest_collection_modifyitems(config, items):
    if config.getoption("--provider") != "CPUExecutionProvider":
        # These never touch the provider under test.
        items[:] = [
            item
            for item in items
            if "provider" in item.fixturenames and not item.get_closest_marker("upstream")
        ]
    marks = exceptions.marks(config.getoption("--provider"), config.getoption("--imitated"))
    for item in items:
        if item.nodeid in marks:
            item.add_marker(marks[item.nodeid])


@pytest.fixture(scope="session", autouse=True)
def _fast_exports(request):
    if not request.config.getoption("--unpatched"):
        harness.speed_up_exports()


@pytest.fixture(scope="session", autouse=True)
def _target(request):
    if name := request.config.getoption("--target"):
        harness.TARGETS[request.config.getoption("--provider")] = name


@pytest.fixture(scope="session", autouse=True)
def _processor(request):
    name = request.config.getoption("--arm")
    with contextlib.ExitStack() as stack:
        if name:
            stack.enter_context(emulator.emulating(name))
        if request.config.getoption("--imitated"):
            stack.enter_context(imitation.imitating())
        yield


@pytest.fixture(scope="session")
def provider(request):
    return request.config.getoption("--provider")


@pytest.fixture(scope="session")
def export(provider):
    """`harness.Exported`, on the provider under test."""
    return functools.partial(harness.Exported, provider=provider)


@pytest.fixture(scope="session")
def file(provider):
    """`File`, on the provider under test."""
    return functools.partial(File, provider=provider)
