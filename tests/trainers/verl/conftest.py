import pytest


@pytest.fixture(scope="module")
def ranks():
    from tests.support import ranks

    ranks._context.set_forkserver_preload(["tests.trainers.verl.job", "ringspan.verl"])
    with ranks.Ranks() as pool:
        yield pool
