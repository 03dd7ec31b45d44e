"""Starting ranks, and timing rivals fairly."""

import os
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing import get_context, start_processes

from ringspan.cli.check.clock import in_turns

__all__ = ["Step", "in_turns", "join_world", "on_rank_0", "run_ranks"]

Result = TypeVar("Result")
Step = Callable[[], Any]


def run_ranks(world: int, function: Callable[..., Result], *args: Any) -> Result:
    """Rank 0's result, which must be small. Each rank has one thread.

    Ranks are forked to skip the slow imports, but from a server: a thread of this process may hold one of MKL's locks.
    """
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, "ringspan_patches.parallel.parallelize"])
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank, (world, f"{folder}/store", results, function, args), world, start_method="forkserver")
    return results.get()


def _rank(rank: int, world: int, store: str, results: Any, function: Any, args: tuple[Any, ...]) -> None:
    join_world(rank, world, store)
    result = function(*args)
    if rank == 0:
        results.put(result)
    dist.barrier()
    dist.destroy_process_group()


def join_world(rank: int, world: int, store: str) -> None:
    """Over loopback, with one thread. `store` is the path of a file that does not exist yet."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)


def on_rank_0(step: Step) -> Step:
    return step if dist.get_rank() == 0 else lambda: None
