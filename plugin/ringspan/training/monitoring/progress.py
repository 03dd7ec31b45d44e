"""The progress line of a training run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringspan.comm import timeouts
from ringspan.costs.hardware import peak_flops
from ringspan.files import storage
from ringspan.training.monitoring.meter import Meter
from ringspan.training.monitoring.trackers import print_line, start_trackers


def world_mean(value: Tensor) -> float:
    """Average a number over all ranks. Every rank must call it.

    Args:
        value: A tensor of one element, such as this replica's loss.

    Returns:
        The mean, computed in fp32, and the same on every rank.
    """
    total = value.detach().float().clone()
    timeouts.all_reduce(total, "to average a number")
    return total.item() / dist.get_world_size()


class Progress:
    """A line for each step, with the loss and a `Meter`'s metrics. Every rank makes every call, and rank 0 prints.

    If a tracker or standard output fails, as on a full disk, rank 0 warns once and the training goes on without it.

    Args:
        steps: How many steps the run has in total.
        logs: A folder or URL for the trackers' files. With None, TensorBoard is left out, and W&B always starts anew.
        done: The step that the run resumes after. TensorBoard hides what an earlier run logged beyond it, and W&B
            goes on in that earlier run.
        trackers: Any of "tensorboard" and "wandb".
        project: The W&B project. Without one, it is `WANDB_PROJECT` from the environment, or else "ringspan".
        config: The run's settings, which W&B shows.

    Raises:
        ValueError: A tracker's name is unknown.
        ImportError: On every rank, if rank 0 lacks a tracker's package.
    """

    def __init__(
        self,
        steps: int,
        logs: str | Path | None = None,
        done: int = 0,
        *,
        trackers: Sequence[str] = ("tensorboard",),
        project: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.steps = steps
        names = [trackers] if isinstance(trackers, str) else trackers
        self._trackers = start_trackers(names, None if logs is None else storage.locate(logs), done, project, config)
        self._meter = Meter()

    def step(self, number: int, loss: Tensor, tokens: int, flops_per_token: float = 0, **others: float) -> None:
        """Report a training step. Its time is counted from the previous report.

        Args:
            number: The step's number.
            loss: This replica's loss, as a scalar on the training device.
            tokens: The step's tokens, over all replicas.
            flops_per_token: This replica's FLOPs for the MFU, in place of what the models on the ring count
                themselves. The function that `flops_per_token(model)` returns gives one.
            **others: More numbers for the logs, by name. Rank 0's values are logged.
        """
        mean_loss = world_mean(loss)  # waits for the device, so the whole step is in this reading
        given = world_mean(torch.tensor(flops_per_token, device=loss.device))
        costs = self._meter.read()
        costs = replace(costs, tokens_per_second=tokens / costs.seconds)
        if given:
            rate, peak = given * costs.tokens_per_second / dist.get_world_size(), peak_flops(loss.device)
            costs = replace(costs, tflops=rate / 1e12, mfu=rate / peak if peak else None)
        self._report(number, f"loss {mean_loss:.4f}  {costs}", {"loss": mean_loss} | costs.as_dict() | others)

    def validation(self, number: int, loss: Tensor, **others: float) -> None:
        """Report a validation loss. The time that validation took is not counted towards the next step.

        Args:
            number: The number of the last training step.
            loss: This replica's validation loss, as a scalar on the training device.
            **others: More numbers for the logs, by name. Rank 0's values are logged.
        """
        mean_loss = world_mean(loss)
        self._report(number, f"validation loss {mean_loss:.4f}", {"validation_loss": mean_loss} | others)
        self.restart_clock()

    def restart_clock(self) -> None:
        """Do not count the time since the last report towards the next step, as after loading a model."""
        self._meter.restart()

    def close(self) -> None:
        """Finish the logs, and wait up to a minute for each tracker to do so. Later reports are only printed."""
        while self._trackers:
            self._trackers.pop().close()

    def _report(self, number: int, line: str, scalars: dict[str, float]) -> None:
        if dist.get_rank() == 0:
            print_line(f"step {number}/{self.steps}  {line}")
        for tracker in self._trackers:
            tracker.log({name: float(value) for name, value in scalars.items()}, number)
