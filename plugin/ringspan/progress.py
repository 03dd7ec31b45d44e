"""The progress line of a training run."""

import resource
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor


def world_mean(value: Tensor) -> float:
    total = value.detach().float().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def peak_memory(device: torch.device) -> int:
    """Bytes: what torch has allocated on a GPU, or the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Progress:
    """Every rank calls `step`, and rank 0 prints."""

    def __init__(self, steps: int) -> None:
        self.steps, self._since = steps, time.perf_counter()

    def step(self, number: int, loss: Tensor, tokens: int) -> None:
        """`loss` is this replica's; `tokens` counts the step's tokens over all replicas."""
        mean_loss = world_mean(loss)  # waits for the device, so the clock is right
        peak = torch.tensor(peak_memory(loss.device), device=loss.device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        now = time.perf_counter()
        rate, self._since = tokens / (now - self._since), now
        if dist.get_rank() == 0:
            print(
                f"step {number}/{self.steps}  loss {mean_loss:.4f}  {rate:,.0f} tokens/s  "
                f"peak memory {peak.item() / 2**30:.2f} GiB per rank",
                flush=True,
            )
