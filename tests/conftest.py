import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the ranks share the cores
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    """`ranks(world, function, *args)` runs a module-level function on gloo ranks that stay alive.

    They last for one file: torch's caches keep every mesh, and each of its groups keeps a thread polling.
    """
    with Ranks() as pool:
        yield pool


@pytest.fixture
def fresh_ranks():
    """The same on processes of this test's own, for code that patches libraries or kills a rank."""
    with Ranks() as pool:
        yield pool
