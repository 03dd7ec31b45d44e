"""What training costs: speed, memory, balance, waits and the slowest rank. See docs/troubleshooting.md."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from operator import truediv
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor

from ringspan.comm import timeouts
from ringspan.comm.host_link import gather_on_host
from ringspan.comm.timeline import Timeline, job_device
from ringspan.comm.transport import as_transport
from ringspan.costs import counting
from ringspan.costs.hardware import peak_flops


@dataclass(frozen=True)
class Costs:
    """The whole job's figures between two readings of a `Meter`. `str()` gives them as one line.

    Attributes:
        seconds: The time between the readings, without pauses.
        tokens_per_second: Tokens in forwards with gradients, without padding, and once for each replica.
        tflops: The arithmetic that the model needed, in TFLOP/s per rank. A recompute does not count.
        mfu: That as a share of the GPU's peak, or None for a device whose peak is not known.
        peak_memory_gib: The most on any rank so far: what torch has allocated on a GPU, or the process on a CPU.
        balance: The ranks' mean arithmetic over the busiest one's, forward by forward. 1 is even.
        wait_share: The share of its time that the average rank waited for transfers, and so for other ranks.
        slowest_rank: The rank that spent the most time on anything but waiting.
        slowdown: That time over the typical other rank's, beyond what more arithmetic explains. 1 is no slower.
        balance_before_pooling: Under dynamic context parallelism, the balance of the ranks' own batches. Else None.
    """

    seconds: float
    tokens_per_second: float
    tflops: float
    mfu: float | None
    peak_memory_gib: float
    balance: float
    wait_share: float
    slowest_rank: int
    slowdown: float
    balance_before_pooling: float | None = None

    def as_dict(self) -> dict[str, float]:
        """Return the figures by name, for a tracker. Those that are unknown are left out."""
        unknown = () if self.tflops else ("tflops", "balance")  # only a transformers decoder's arithmetic is counted
        return {name: value for name, value in asdict(self).items() if value is not None and name not in unknown}

    def __str__(self) -> str:
        mfu = "" if self.mfu is None else f"MFU {self.mfu:.1%}  "
        before = "" if self.balance_before_pooling is None else f" ({self.balance_before_pooling:.0%} before pooling)"
        return (
            f"{self.tokens_per_second:,.0f} tokens/s  {mfu}peak memory {self.peak_memory_gib:.2f} GiB per rank  "
            f"balance {self.balance:.0%}{before}  waiting {self.wait_share:.0%}  "
            f"slowest rank {self.slowest_rank} ({self.slowdown:.2f}x)"
        )


class Meter:
    """Measures all models on a ring from now on, for as long as you hold it. It never waits for the device.

    Args:
        group: A process group of all ranks, over which `read` compares them. By default ringspan makes one.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group, self._timeline = group, Timeline()
        self.restart()
        counting.listeners.add(self)

    def restart(self) -> None:
        """Forget what was measured since the last reading."""
        self._timeline.restart()
        self._since = time.perf_counter()
        self._tokens = 0.0
        self._flops: list[float] = []  # by forward
        self._brought: list[tuple[float, float]] = []  # to each pooled forward, by the mean rank and the busiest

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave a block out of the metrics, such as an evaluation or a save.

        It pauses only this rank's clocks. If one rank has more to do in the block, end the block with a barrier.
        """
        timeline, was_paused = self._timeline, self._timeline.is_paused
        timeline.is_paused = True
        timeline.mark()
        try:
            yield
        finally:
            timeline.is_paused = was_paused
            timeline.mark()

    def read(self) -> Costs:
        """Compare the ranks. Every rank must call it. What a GPU has not finished yet is timed in the next reading.

        Returns:
            The metrics since the last reading, which are the same on every rank.

        Raises:
            RingError: A rank did not arrive.
        """
        self._timeline.mark()
        forwards = self._of_each_rank([len(self._flops)])  # the ranks meet here, so a late one shows in this reading
        self._timeline.mark()
        now, spent = time.perf_counter(), self._timeline.take()
        seconds = max(now - self._since - spent["paused"], 1e-9)
        wait_share = spent["waiting"] / (spent["waiting"] + spent["working"] or 1)
        flops = self._flops if forwards.min() == forwards.max() > 0 else [sum(self._flops)]
        device = job_device()
        mine = [seconds, wait_share, self._tokens, peak_memory(device), peak_flops(device) or 0, *flops]
        before = truediv(*map(sum, zip(*self._brought, strict=True))) if self._brought else None
        self._since, self._tokens, self._flops, self._brought = now, 0.0, [], []
        return replace(compare_ranks(self._of_each_rank(mine)), balance_before_pooling=before)

    def _is_listening(self) -> bool:
        return not self._timeline.is_paused

    def _count_pooling(self, mean: float, most: float) -> None:
        self._brought.append((mean, most))

    def _count_forward(self, tokens: float, flops: float) -> None:
        self._tokens += tokens
        self._flops.append(flops)

    def _of_each_rank(self, numbers: list[float]) -> Tensor:
        mine = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if not dist.is_initialized():  # a script for a ring, started as one plain process
            return mine[None]
        transport = as_transport(timeouts.prompt_group() if self._group is None else self._group)
        return gather_on_host(mine, transport, job_device(), "to report a step")


def compare_ranks(table: Tensor) -> Costs:
    """Work out the job's figures from a table with a row for each rank, as `Meter.read` makes it."""
    seconds, wait_shares, tokens, memory, peaks = table[:, :5].T.tolist()
    flops = table[:, 5:]  # [ranks, forwards]
    work, busy = flops.sum(1).tolist(), [total * (1 - share) for total, share in zip(seconds, wait_shares, strict=True)]
    slowest, rate = busy.index(max(busy)), sum(work) / max(seconds)
    return Costs(
        seconds=max(seconds),
        tokens_per_second=sum(tokens) / max(seconds),
        tflops=rate / len(table) / 1e12,
        mfu=rate / sum(peaks) if rate and all(peaks) else None,
        peak_memory_gib=max(memory) / 2**30,
        balance=sum(work) / len(table) / float(flops.amax(0).sum()) if rate else 1.0,
        wait_share=sum(wait_shares) / len(table),
        slowest_rank=slowest,
        slowdown=max(1.0, _over_the_others(busy, slowest) / max(1.0, _over_the_others(work, slowest))),
    )


def _over_the_others(values: list[float], rank: int) -> float:
    typical = median(values[:rank] + values[rank + 1 :] or values)
    return values[rank] / typical if typical else 1.0


def peak_memory(device: torch.device) -> int:
    """Bytes: what torch has allocated on a GPU, or the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
