"""Starting ranks, and timing rivals fairly."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing import get_context, start_processes

Result = TypeVar("Result")
Step = Callable[[], Any]


def run_ranks(world: int, function: Callable[..., Result], *args: Any, cuda: bool = False) -> Result:
    """Rank 0's result, which must be small. Each rank has one thread, and with `cuda` one GPU."""
    method = "spawn" if cuda else "fork"  # a fork skips the slow imports, but CUDA does not survive it
    results = get_context(method).SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank, (world, f"{folder}/store", cuda, results, function, args), world, start_method=method)
    return results.get()


def _rank(rank: int, world: int, store: str, cuda: bool, results: Any, function: Any, args: tuple[Any, ...]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    if cuda:
        torch.cuda.set_device(rank)
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", f"file://{store}", rank=rank, world_size=world)
    result = function(*args)
    if rank == 0:
        results.put(result)
    dist.barrier()
    dist.destroy_process_group()


def in_turns(steps: Mapping[str, Step], rounds: int, barrier: Step = dist.barrier) -> dict[str, float]:
    """Median seconds until the last rank is done. Taking turns spreads the machine's drift over all steps."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            barrier()
            start = time.perf_counter()
            step()
            barrier()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def on_rank_0(step: Step) -> Step:
    return step if dist.get_rank() == 0 else lambda: None
