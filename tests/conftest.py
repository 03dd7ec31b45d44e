import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the ranks share the cores
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import pytest

from tests import simulated
from tests.support import devices  # neither imports torch, which must come after the simulated device


def pytest_addoption(parser):
    parser.addoption("--device", choices=devices.NAMES, default="cpu", help="for the tests in tests/device")


def pytest_configure(config):
    try:
        devices.choose(config.getoption("device"))
    except simulated.Unavailable as cause:
        if os.environ.get("CI"):
            raise pytest.UsageError(f"CI must not skip the simulated device, but {cause}.") from None
        pytest.exit(f"SKIPPED tests/device, and so every CUDA branch. There is no simulated device: {cause}.", 0)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    """On the CPU, the other folders cover what tests/device does. The other devices run only tests that take one."""

    def belongs(item):
        if item.get_closest_marker("simulated_only"):
            return devices.chosen() == "simulated"
        return devices.chosen() == "cpu" or "device" in item.fixturenames

    items[:] = filter(belongs, items)
    for item in items:
        if devices.chosen() == "cpu" and item.path.parent.name == "device":
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def device():
    """The `torch.device` of this run. On the simulated one, a race fails the test."""
    yield devices.current()
    assert not simulated.take_races()


@pytest.fixture(autouse=True)
def _halve_small_blocks(monkeypatch):
    """So that tiny rings in this process cover what long ones do. Worker processes keep the real limit."""
    monkeypatch.setattr("ringspan.schedule.pacing.FEWEST_HALVED", 0)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A running S3 server. Ranks reach it after `tests.support.s3.connect`."""
    from tests.support.s3 import Server

    server, before = Server(tmp_path_factory.mktemp("s3")), dict(os.environ)
    server.start()
    yield server
    server.kill()
    for name in [*server.environment, "RINGSPAN_CACHE"]:
        os.environ.update({name: before[name]}) if name in before else os.environ.pop(name, None)


def _ranks():
    from tests.support.ranks import Ranks

    with Ranks() as pool:
        yield pool


@pytest.fixture(scope="module")
def ranks():
    """`ranks(world, function, *args)` runs a module-level function on ranks that stay alive.

    They last for one file: torch's caches keep every mesh, and each of its groups keeps a thread polling.
    """
    yield from _ranks()


@pytest.fixture
def fresh_ranks():
    """The same on processes of this test's own, for code that patches libraries or kills a rank."""
    yield from _ranks()
