"""The running ring, and hiding its size from settings that are read before there is an Accelerator, or beside one.

Inside `without_cp()`, training arguments and a ParallelismConfig describe the job in which each ring is one process.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ringspan_patches.integrations.patching import Function
from ringspan_patches.integrations.pool import Pool
from ringspan_patches.integrations.ring import Ring

_hidden = False


def current_ring() -> Ring | None:
    """The running ring, or None. It is kept in accelerate's shared state, so a reset of that ends it."""
    return shared_state().get("ring")


def current_ring_or_pool() -> Ring | Pool | None:
    """Whichever puts this job's models on the ring."""
    return current_ring() or shared_state().get("pool")


def shared_state() -> dict[str, Any]:
    """What all Accelerators of this process share. It is empty if accelerate has not been imported."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return getattr(state, "_shared_state", {})


@contextmanager
def without_cp(hidden: bool = True) -> Iterator[None]:
    global _hidden
    before, _hidden = _hidden, hidden
    try:
        yield
    finally:
        _hidden = before


def call_without_cp(plain: Function, *args: Any, **kwargs: Any) -> Any:
    with without_cp():
        return plain(*args, **kwargs)


def cp_is_hidden() -> bool:
    return _hidden


class StateWithoutCp:
    """One of accelerate's states, which counts a ring as one process even where the libraries go by ranks."""

    def __init__(self, state: Any, ring: Ring) -> None:
        self._state, self.num_processes, self.process_index = state, ring.peers.size, ring.peers.rank

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


def cp_enabled(plain: Function, config: Any) -> bool:
    return plain(config) and not _hidden
