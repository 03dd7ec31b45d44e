"""Ranks end when their launcher dies. Otherwise they would keep their GPUs, and write beside the job's next start."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

_POLL = 0.25  # seconds


def end_with_parent(is_alive: Callable[[], bool]) -> None:
    """Exit this process at once when `is_alive` turns false. Checkpoints survive that."""

    def watch() -> None:
        while is_alive():
            time.sleep(_POLL)
        with suppress(OSError):  # nobody may be reading any more
            os.write(2, b"ringspan: the launcher has died, so this rank ends too.\n")
        os._exit(1)

    threading.Thread(target=watch, name="ringspan launcher watch", daemon=True).start()


@cache
def end_with_torchrun() -> None:
    """Exit when torchrun dies, if it is the parent. Any other may leave on purpose, as a shell after `nohup`."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launcher = os.getppid()
        end_with_parent(lambda: os.getppid() == launcher)
