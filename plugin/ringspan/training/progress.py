"""The progress line of a training run."""

import resource
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from ringspan.training.flops import peak_flops


def world_mean(value: Tensor) -> float:
    """Average a number over all ranks. Every rank must call it.

    Args:
        value: A tensor of one element, such as this replica's loss.

    Returns:
        The mean, computed in fp32, and the same on every rank.
    """
    total = value.detach().float().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def peak_memory(device: torch.device) -> int:
    """Bytes: what torch has allocated on a GPU, or the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Progress:
    """A line for each step, with the loss, speed and memory. Every rank makes every call, and rank 0 prints.

    Args:
        steps: How many steps the whole run has.
        logs: A folder for TensorBoard logs, or None for no logs.
        done: The step that the run resumes after. What an earlier run logged beyond it is hidden.

    Raises:
        ImportError: On rank 0, if `logs` is given and the tensorboard package is missing.
    """

    def __init__(self, steps: int, logs: str | Path | None = None, done: int = 0) -> None:
        self.steps, self._writer = steps, None
        if logs is not None and dist.get_rank() == 0:
            from torch.utils.tensorboard import SummaryWriter  # an optional package

            self._writer = SummaryWriter(str(logs), purge_step=done + 1)
        self._since = time.perf_counter()

    def step(self, number: int, loss: Tensor, tokens: int, flops_per_token: float = 0, **others: float) -> None:
        """Report a training step. Its time is counted from the previous report.

        Args:
            number: The step's number.
            loss: This replica's loss, as a scalar on the training device.
            tokens: The step's tokens, over all replicas.
            flops_per_token: This replica's figure, from the function that `flops_per_token(model)` returns.
                With it, and on a GPU whose peak is known, the line shows the MFU.
            **others: More numbers for the TensorBoard logs, by name.
        """
        mean_loss = world_mean(loss)  # waits for the device, so the clock is right
        peak = torch.tensor(peak_memory(loss.device), device=loss.device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        work = world_mean(torch.tensor(flops_per_token, device=loss.device))
        now = time.perf_counter()
        rate, self._since, memory = tokens / (now - self._since), now, peak.item() / 2**30
        line = f"loss {mean_loss:.4f}  {rate:,.0f} tokens/s  "
        if work and (ceiling := peak_flops(loss.device)):
            others["mfu"] = work * rate / (ceiling * dist.get_world_size())
            line += f"MFU {others['mfu']:.1%}  "
        line += f"peak memory {memory:.2f} GiB per rank"
        self._report(number, line, {"loss": mean_loss, "tokens_per_second": rate, "peak_memory_gib": memory} | others)

    def validation(self, number: int, loss: Tensor) -> None:
        """Report a validation loss. The time that validation took is not counted towards the next step.

        Args:
            number: The number of the last training step.
            loss: This replica's validation loss, as a scalar on the training device.
        """
        mean_loss = world_mean(loss)
        self._report(number, f"validation loss {mean_loss:.4f}", {"validation_loss": mean_loss})
        self._since = time.perf_counter()

    def _report(self, number: int, line: str, scalars: dict[str, float]) -> None:
        if dist.get_rank() == 0:
            print(f"step {number}/{self.steps}  {line}", flush=True)
        if self._writer:
            for name, value in scalars.items():
                self._writer.add_scalar(name, value, number)
            self._writer.flush()  # the next step may be the one that is killed
