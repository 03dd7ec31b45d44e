"""The job as it would be without cp.

The ranks of a ring hold the same batch and get the same loss, so together they are one process of
a smaller job. Inside `without_cp()`, accelerate describes that job. Whatever Trainer, TRL or a
subclass then counts, gathers or scales is right by its own formula.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from ringspan.sharded import ShardedTensor, all_plain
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
    """One of accelerate's states, with the size of the smaller job and this rank's place in it."""

    def __init__(self, state: Any, ring: Ring) -> None:
        self._state, self.num_processes, self.process_index = state, ring.peers.size, ring.peers.rank

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


def _hidden_ring() -> Ring | None:
    return current_ring() if _hidden else None


def state_for_seeds(plain: Function) -> Any:
    return StateWithoutCp(plain(), ring) if (ring := _hidden_ring()) else plain()


def cp_enabled(plain: Function, config: Any) -> bool:
    return plain(config) and not _hidden


def parallelism_config(plain: Function, accelerator: Any) -> Any:
    config = plain(accelerator)
    if _hidden_ring():
        config = copy.copy(config)
        config.cp_size = 1
    return config


def num_processes(plain: Function, accelerator: Any) -> int:
    return ring.peers.size if (ring := _hidden_ring()) else plain(accelerator)


def process_index(plain: Function, accelerator: Any) -> int:
    """The data-parallel rank inside `without_cp()`. `is_main_process` still holds on one rank only."""
    return ring.peers.rank if (ring := _hidden_ring()) else plain(accelerator)


def gather(plain: Function, tensor: Any) -> Any:
    from accelerate.utils import recursively_apply

    tensor = recursively_apply(all_plain, tensor) if current_ring() else tensor
    if (ring := _hidden_ring()) is None:
        return plain(tensor)

    def gather_one(x: torch.Tensor) -> torch.Tensor:
        mine = torch.atleast_1d(x.detach()).contiguous()
        return ring.peers.all_gather(mine).flatten(0, 1) if ring.peers.size > 1 else mine.clone()

    return recursively_apply(gather_one, tensor, error_on_other_type=True)


def pad_across_processes(
    plain: Function, accelerator: Any, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
) -> Any:
    from accelerate.utils import recursively_apply

    def pad_one(x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, ShardedTensor) or not -x.ndim <= dim < x.ndim:
            return plain(accelerator, x, dim, pad_index, pad_first)
        # Another replica may hold a plain tensor here, so this stand-in has as many axes.
        outline = x.new_zeros([size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)])
        missing = plain(accelerator, outline, dim).shape[dim] - x.shape[dim]
        sides = (missing, 0) if pad_first else (0, missing)
        return pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + sides, value=pad_index) if missing else x

    if current_ring() is None:
        return plain(accelerator, tensor, dim, pad_index, pad_first)
    return recursively_apply(pad_one, tensor, error_on_other_type=True)


def gather_object(plain: Function, items: Any) -> list[Any]:
    if (ring := _hidden_ring()) is None:
        return plain(items)
    gathered: list[Any] = [None] * ring.peers.size
    dist.all_gather_object(gathered, items, ring.peers.group)
    return [item for part in gathered for item in part]


def reduce(plain: Function, accelerator: Any, tensor: Any, reduction: str = "sum", *args: Any, **kwargs: Any) -> Any:
    from accelerate.utils import recursively_apply

    if (ring := _hidden_ring()) and ring.transport.rank != 0 and reduction not in ("mean", "max"):
        tensor = recursively_apply(torch.zeros_like, tensor)
    return plain(accelerator, tensor, reduction, *args, **kwargs)
