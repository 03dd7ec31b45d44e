"""Timing work that several ranks do together."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ringspan.cli.check.job import CheckJob
from ringspan.comm.transport import Transport

Work = Callable[[], Any]


def in_turns(works: Mapping[str, Work], rounds: int, barrier: Work = dist.barrier) -> dict[str, float]:
    """Median seconds until the last rank is done. Taking turns spreads the machine's drift over all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            barrier()
            start = time.perf_counter()
            work()
            barrier()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def warm_seconds(works: Mapping[str, Work], transport: Transport, job: CheckJob) -> dict[str, float]:
    """Time work on the job's devices, after a warm-up that compiles, connects NCCL and builds cuDNN's graphs."""
    token = torch.zeros(1, device=job.device)

    def barrier() -> None:
        transport.all_gather(token).cpu()  # the copy waits for the device

    in_turns(works, 1, barrier)
    rounds = 1 if job.shares_gpus else job.sizes.rounds  # such ranks are slow, and more rounds would tell no more
    return in_turns(works, rounds, barrier)
