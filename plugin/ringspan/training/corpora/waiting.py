"""Long work on rank 0 that the other ranks wait for, without waiting long in any one collective."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any, TypeVar

from ringspan.comm.failures import fail_on_all_ranks, gather_objects, rank_and_world

Result = TypeVar("Result")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25  # seconds


def on_rank_zero(work: Callable[[Event], Result]) -> Result:
    """Every rank's call returns what `work` returns on rank 0, or raises a ValueError with the message of its error.

    The work runs in a thread, while all ranks meet a few times a second to ask whether it is done. So the group's
    timeout does not limit the work, and still ends the wait for a rank that has died. `work` must give up soon after
    its event is set, which happens on Ctrl-C or when another rank is gone.
    """
    (rank, world), stop = rank_and_world(), Event()
    if world == 1:
        with fail_on_all_ranks(ValueError):
            return work(stop)
    with ThreadPoolExecutor(1, "ringspan-rank-0") as pool:
        try:
            future: Any = pool.submit(work if rank == 0 else lambda _: None, stop)
            pause = _FIRST_PAUSE
            while not gather_objects(future.done())[0]:
                time.sleep(pause)  # on all ranks, as one that waits in NCCL keeps a core busy
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            stop.set()
    with fail_on_all_ranks(ValueError):
        result = future.result()
    return gather_objects(result)[0]
