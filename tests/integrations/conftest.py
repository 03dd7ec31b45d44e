import multiprocessing

import pytest

from tests.support.ranks import Ranks

multiprocessing.set_forkserver_preload(["tests.support.preload", "tests.integrations.preload"])


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """`job(world, function, *args)` runs `function(folder, *args)` on new processes, and gives rank 0's result."""

    def run(world, function, *args, folder=None, **kwargs):
        with Ranks() as pool:
            return pool(world, function, folder or tmp_path_factory.mktemp("job"), *args, **kwargs)[0]

    return run


@pytest.fixture(scope="session")
def reference(job):
    """The same, computed once. Without cp, the test functions never call `enable`."""
    results = {}

    def run(*args, **kwargs):
        key = repr((args, kwargs))
        if key not in results:
            results[key] = job(*args, **kwargs)
        return results[key]

    return run


@pytest.fixture(scope="session")
def trl_models(tmp_path_factory):
    from tests.integrations.trl_common import save_models

    save_models(tmp_path_factory.getbasetemp())
